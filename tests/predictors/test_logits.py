import numpy as np
import pytest
from transformers import AutoTokenizer

from earlyfill import Ending
from earlyfill.predictors.fitted import ENDINGS
from earlyfill.predictors.logits import LogitsPredictor
from tests.support.models import REAL_MODEL

# What a made-up model expects after each text.
EXPECTS = {
    "How big is the": {" universe": 0.8, " university": 0.1, " un": 0.01},
    "How big is the universe": {"?": 0.5, "<|im_end|>": 0.1, " now": 0.4},
    "How big is the university": {" of": 0.999, "?": 0.001},
    "How big is": {" a": 0.1, " an": 0.45, " any": 0.45},
}
EVEN = dict.fromkeys(ENDINGS, 0.05)


@pytest.fixture(scope="module")
def forecast():
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    forecaster = LogitsPredictor(tokenizer, {tokenizer.eos_token_id}, len(tokenizer))

    async def probe(tokens):
        logits = np.full(len(tokenizer), -50, np.float32)
        for text, chance in EXPECTS[tokenizer.decode(tokens)].items():
            (token,) = tokenizer.encode(text)
            logits[token] = np.log(chance)
        return logits

    async def endings(text, guess=True, fitted=EVEN):
        after = [Ending(*each) for each in fitted.items()]
        return dict(await forecaster.endings(tokenizer.encode(text), probe, lambda _: after, guess))

    return endings


async def test_the_model_tells_whether_and_how_a_sentence_ends(forecast):
    ending, open = [await forecast(f"How big is the {word}") for word in ("universe", "university")]
    assert max(ending, key=ending.get) == "?"
    assert sum(ending.values()) > 0.5 > 5 * sum(open.values())


async def test_a_typists_habit_counts_beside_the_model(forecast):
    text = "How big is the universe"
    seldom_marks = await forecast(text, fitted=dict.fromkeys(ENDINGS, 0.002) | {"": 0.5})
    assert max(seldom_marks, key=seldom_marks.get) == ""


async def test_a_word_is_completed_only_if_that_is_wanted_and_clear(forecast):
    whole = await forecast("How big is the universe")
    expected = {f"rse{mark}": chance * 8 / 9 for mark, chance in whole.items()}
    assert await forecast("How big is the unive") == pytest.approx(expected, abs=1e-4)
    assert await forecast("How big is the unive", guess=False) == {}
    assert await forecast("How big is a") == {}
