import numpy as np
import pytest
from transformers import AutoTokenizer

from earlyfill.predictors.logits import LogitsPredictor
from tests.support.models import REAL_MODEL

# What a made-up model expects after each text.
EXPECTS = {
    "How big is the": {" universe": 0.8, " university": 0.1, " un": 0.01},
    "How big is the universe": {"?": 0.5, "<|im_end|>": 0.1, " now": 0.4},
    "How big is": {" a": 0.1, " an": 0.45, " any": 0.45},
}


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

    return lambda text, guess: forecaster.endings(tokenizer.encode(text), probe, guess)


@pytest.mark.parametrize(
    ("text", "guess", "expected"),
    [
        ("How big is the universe", False, {"": 0.35}),
        ("How big is the universe", True, {"": 0.35, "?": 0.5}),
        ("How big is the unive", True, {"rse": 0.35 * 8 / 9, "rse?": 0.5 * 8 / 9}),
        ("How big is the unive", False, {}),
        ("How big is a", True, {}),  # half a word, with no clear completion: not worth a pass
    ],
)
async def test_endings(forecast, text, guess, expected):
    assert dict(await forecast(text, guess)) == pytest.approx(expected, abs=1e-4)
