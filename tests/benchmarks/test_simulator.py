import pytest

from benchmarks.dataset import dialogue_of, split
from benchmarks.simulator import Oracle, SimulatedEngine, simulate
from earlyfill import Settings
from earlyfill.bench.traces import Trace, generate_traces

TRACES = generate_traces(40)


def service(predictor=None, traces=TRACES, **settings):
    return simulate(traces, SimulatedEngine(0.6, 0.02), Settings(**settings), predictor)


def test_without_drafts_the_wait_is_the_engines():
    outcome = service(mode="off")
    assert (outcome.first_text.p50, outcome.first_line.p50) == pytest.approx((600, 820))
    assert outcome.extra_requests == 0


def test_knowing_the_last_key_saves_just_the_time_after_it():
    (trace,) = traces = TRACES[:1]
    left = 600 - (trace.submit_ms - trace.events[-1].ms)
    assert service(Oracle(0), traces).first_text.p50 == pytest.approx(left)
    assert service(Oracle(), traces).first_text.p50 < left / 2


def test_a_higher_cap_buys_a_shorter_wait_and_is_kept():
    outcomes = {cap: service(draft_requests=cap) for cap in (0, 1, 4)}
    assert all(each.extra_requests <= cap for cap, each in outcomes.items())
    waits = [each.first_text.p50 for each in outcomes.values()]
    assert waits[0] > waits[1] > waits[2]


def test_people_who_click_get_their_reply_for_fewer_requests():
    clicks = [each.model_copy(update={"submit_ms": each.submit_ms + 1500}) for each in TRACES]
    outcome = service(traces=clicks, draft_requests=1)
    assert outcome.first_text.p90 == 0


def test_a_server_whose_users_click_stops_drafting_at_once_for_each_sentence():
    text = "Why is that so? How come? Is it true? What then? Who said it? Where was it? Is it far?"
    events, ms = [], 0
    for at, key in enumerate(text):
        events.append((ms, at, 0, key))
        ms += 400 if key == "?" else 150
    trace = Trace(id="a", events=events, submit_ms=ms + 1400, text=text)
    outcome = service(traces=[trace] * 60)
    assert (outcome.first_text.p90, outcome.extra_requests < 1) == (0, True)


def test_no_dialogue_is_both_fitted_and_held_out(tmp_path):
    traces = [x.model_copy(update={"history": [f"{at % 30}", "Hi"]}) for at, x in enumerate(TRACES)]
    (tmp_path / "chat.jsonl").write_text("\n".join(each.model_dump_json() for each in traces))
    fitting, held_out = (set(map(dialogue_of, part)) for part in split(tmp_path, "chat"))
    assert (len(fitting), len(held_out), fitting & held_out) == (12, 18, set())
