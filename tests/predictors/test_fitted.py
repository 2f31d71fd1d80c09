import pytest

from earlyfill import Message, Request, Typing
from earlyfill.predictors.features import Context
from earlyfill.predictors.fitted import default_predictor
from earlyfill.predictors.interface import Rhythm


def endings(text, *own_messages, by_words=False):
    turns = [(Message("user", each), Message("assistant", "I see.")) for each in own_messages]
    request = Request((*(each for turn in turns for each in turn), Message("user", text)))
    return dict(
        default_predictor().endings(
            Context.of(request.messages[:-1]), Typing(text, 0, by_words=by_words)
        )
    )


def likeliest(*arguments):
    chances = endings(*arguments)
    return max(chances, key=chances.get)


def test_a_question_and_a_statement_get_their_own_marks():
    assert likeliest("Where did you buy that bicycle") == "?"
    assert likeliest("I bought it at the market yesterday") == "."


def test_a_sentence_that_cannot_end_here_is_not_guessed():
    assert sum((endings("Where did you buy the")).values()) < 0.01


def test_the_rest_of_a_word_is_guessed():
    assert likeliest("What did you do last weeken") == "d?"


def test_this_typists_earlier_messages_tell_how_they_close_one():
    text, earlier = "I bought it at the market", ["I have a new bicycle", "It is a red one"] * 2
    assert likeliest(text, *earlier) == ""
    assert likeliest(text, *(f"{each}." for each in earlier)) == "."


@pytest.mark.parametrize(
    "text",
    [
        "空はなぜ青いの？",
        "天空是蓝色的。",
        "لماذا السماء زرقاء؟",
        "आसमान नीला है।",
        "Wo ist der Bahnhof?",
    ],
)
def test_other_languages_are_drafted_at_their_own_marks_and_nothing_is_guessed(text):
    assert (endings(text))[""] >= 0.4
    assert (endings(text[:-1])).keys() == {""}


def test_the_space_that_a_phone_adds_after_a_word_is_no_sign_of_more_to_come():
    rhythm, text = Rhythm(), ""
    for at, word in enumerate(["how ", "are ", "you ", "today "]):
        text += word
        rhythm.key(at, len(word))
    assert rhythm.typing(text).by_words
    assert (endings(text, by_words=True))[""] > 10 * (endings(text))[""]


@pytest.mark.parametrize(
    "text", ["a", "'", "_", "İ", "²", "\n.", "🙂", "x" * 10**5, "a. " * 10**4, "it's", "A’"]
)
@pytest.mark.parametrize("by_words", [False, True])
def test_any_text_gets_chances(text, by_words):
    chances = endings(text, text, "", by_words=by_words)
    assert 0 <= min(chances.values(), default=0) <= sum(chances.values()) <= 1
