"""The policy on a fake clock, against a backend that only records what it is asked."""

import asyncio
import math

import pytest

from benchmarks.clock import run_on_fake_clock
from earlyfill import Settings
from earlyfill.backends.interface import Backend, BackendInfo, Session, SessionState
from earlyfill.errors import EarlyfillError
from earlyfill.metrics import Metrics
from earlyfill.predictors.interface import Ending
from earlyfill.speculation.planner import PACE_SECONDS, PACE_UPDATES
from earlyfill.speculation.speculator import Speculator

PASS_SECONDS = 0.01
CHARS_PER_PASS = 4


class RecordingBackend(Session, Backend):
    info = BackendInfo("recording", 1000, "passes", math.inf)
    load, pass_seconds = 0, PASS_SECONDS

    def __init__(self, forecasts):
        self.forecasts, self.metrics, self.texts = forecasts, Metrics(), {}
        self.drafting_passes = 0
        self.prefills = []
        self.drafted = {}  # text: characters
        self.draft_began = {}  # text: time

    def open(self, owner, report):
        return self

    @property
    def state(self):
        return SessionState(self.load, passes=self.drafting_passes, pass_seconds=self.pass_seconds)

    async def prefill(self, request, until, pay):
        await asyncio.sleep(0.005)
        if request.messages[-1].text == "too long.":
            raise EarlyfillError("too_long", "")
        self.prefills.append((request.messages[-1].text, until))

    async def predictor(self, request, typing):
        return self.forecasts.get(typing.text, [])

    async def generate(self, request, control):
        self.texts[control] = request.last_text
        self.draft_began.setdefault(request.last_text, asyncio.get_running_loop().time())
        await asyncio.wait([control.submitted])

    async def advance(self, control, chars, passes):
        await asyncio.sleep(0)
        for _ in range(passes):
            if self.drafted.get(text := self.texts[control], 0) >= chars:
                break
            await asyncio.sleep(PASS_SECONDS)
            self.drafted[text] = self.drafted.get(text, 0) + CHARS_PER_PASS
            self.drafting_passes += 1


def type_out(
    boxes, gap, budget=0, forecasts=None, guess=True, stop_after=3600, load=0, load_stays=True
):
    async def run():
        backend = RecordingBackend(forecasts or {})
        backend.load = load
        settings = Settings(draft_budget=budget, guess_endings=guess)
        box = Speculator(settings, backend=backend).box()
        for text in boxes:
            await asyncio.sleep(gap)
            backend.last_key = asyncio.get_running_loop().time()
            box.update(text)
        if not load_stays:
            asyncio.get_running_loop().call_later(1, setattr, backend, "load", 0)
        await asyncio.sleep(stop_after)
        box.hold("")
        await asyncio.sleep(3600)
        return backend

    return run_on_fake_clock(run())


def keys(text):
    return [text[:length] for length in range(1, len(text) + 1)]


def test_a_flood_of_keys_is_coalesced_but_still_followed():
    prefills = type_out([f"{i}." for i in range(1000)], gap=0.001).prefills
    assert 4 <= len(prefills) <= PACE_UPDATES * (1 + 1 / PACE_SECONDS)
    assert prefills[-1] == ("999.", "turn")


def test_a_word_in_progress_waits_for_a_pause():
    assert type_out(keys("why"), gap=0.2).prefills == [
        ("w", "words"),
        ("wh", "words"),
        ("why", "words"),
        ("why", "text"),
    ]


def test_a_refused_text_does_not_end_it():
    assert type_out(["too long.", "short."], gap=1).prefills == [("short.", "turn")]


def test_a_question_mark_is_drafted_at_once_and_nothing_before_it():
    backend = type_out(keys("is it so?"), gap=0.16, budget=1)
    assert backend.draft_began == {"is it so?": pytest.approx(backend.last_key)}


def test_the_model_can_call_a_message_finished_without_punctuation():
    backend = type_out(keys("is it so"), 0.16, 1, {"is it so": [Ending("", 0.2)]}, stop_after=0.3)
    assert backend.drafted.keys() == {"is it so"}
    assert backend.drafted["is it so"] >= 60


def test_the_pause_that_counts_depends_on_the_typist():
    def pause(gap):
        backend = type_out(keys("the quick brown fox"), gap, budget=1)
        return backend.draft_began["the quick brown fox"] - backend.last_key

    assert pause(0.2) > 1.5 * pause(0.1)
    assert pause(0.1) > 0.2


@pytest.mark.parametrize(
    ("guess", "pass_seconds", "drafted"),
    [(True, 0.04, {"the universe"}), (False, 0.04, set()), (True, 0.001, set())],
)
def test_a_likely_ending_is_drafted_before_it_is_typed_if_the_engine_is_slow(
    guess, pass_seconds, drafted, monkeypatch
):
    monkeypatch.setattr(RecordingBackend, "pass_seconds", pass_seconds)
    forecasts = {"the univers": [Ending("e", 0.5), Ending("e?", 0.01)]}
    backend = type_out(keys("the univers"), 0.16, 1, forecasts, guess, stop_after=0.2)
    assert backend.drafted.keys() == drafted


def test_an_edit_or_a_stop_ends_the_draft():
    backend = type_out(["why?", "why? not"], gap=0.055, budget=1, stop_after=0.1)
    assert backend.drafted == {"why?": 5 * CHARS_PER_PASS}
    assert type_out(["why?"], 0, budget=1, stop_after=0.035).drafting_passes == 3


@pytest.mark.parametrize("budget", [0, 0.25, 1, 3])
def test_the_budget_holds_even_if_every_key_looks_final(budget):
    spent = type_out(keys("?" * 100), gap=1, budget=budget).drafting_passes
    assert spent == int(budget * (32 + 100))


def test_doubtful_drafts_leave_a_reserve_for_the_real_end():
    boxes = keys("a" * 60)
    forecasts = {box: [Ending("", 0.1)] for box in boxes}
    backend = type_out([*boxes, "a" * 60 + "?"], 0.2, 1, forecasts, stop_after=0.3)
    assert backend.drafted["a" * 60 + "?"] >= 60


@pytest.mark.parametrize("text", ["why?", "why", "why ", " "])
def test_an_abandoned_box_costs_nothing_more(text):
    soon, late = (type_out([text], 0, budget=100, stop_after=wait) for wait in (5, 3600))
    assert (soon.drafting_passes, soon.prefills) == (late.drafting_passes, late.prefills)


@pytest.mark.parametrize("ending", ["?", ""])
def test_on_a_crowded_engine_most_keys_cost_nothing_and_a_draft_is_one_pass(ending):
    text = "what is the tallest building in the whole wide world" + ending
    backend = type_out(keys(text), 0.16, budget=1, load=0.9)
    assert len(backend.prefills) == 2
    assert backend.drafted == {text: CHARS_PER_PASS}


def test_a_draft_goes_on_once_the_load_has_eased():
    assert type_out(["why?"], 0, budget=1, load=0.9, load_stays=False).drafted["why?"] >= 60
