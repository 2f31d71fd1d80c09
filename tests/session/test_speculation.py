import asyncio

from earlyfill.errors import EarlyfillError
from earlyfill.prompt.chat import build_chat
from earlyfill.session.speculation import PACE_SECONDS, Speculation
from tests.support.clock import run_on_fake_clock


class RecordingSlot:
    def __init__(self):
        self.prefills = []

    async def prefill(self, chat, *, mid_word):
        if chat[-1].content == "too long.":
            raise EarlyfillError("too_long", "")
        self.prefills.append((chat[-1].content, mid_word))


def prefills_after(boxes, gap, stop=False):
    async def type_out():
        slot = RecordingSlot()
        speculation = Speculation(slot, build_chat(None, [], boxes[0]))
        for box in boxes[1:]:
            await asyncio.sleep(gap)
            speculation.edit(build_chat(None, [], box))
        if stop:
            speculation.stop()
        await asyncio.sleep(3600)
        return slot.prefills

    return run_on_fake_clock(type_out())


def test_a_flood_of_keys_is_coalesced_and_the_newest_text_wins():
    prefills = prefills_after([f"{i}." for i in range(1000)], gap=0.001)
    assert 5 <= len(prefills) <= 2 + 1 / PACE_SECONDS
    assert prefills[-1] == ("999.", False)


def test_a_word_in_progress_waits_for_a_pause_and_then_the_box_costs_nothing():
    assert prefills_after(["w", "wh", "why"], gap=0.2) == [
        ("w", True),
        ("wh", True),
        ("why", True),
        ("why", False),
    ]


def test_nothing_is_prefilled_after_a_stop():
    assert prefills_after(["a.", "b."], gap=0.01, stop=True) == [("a.", False)]


def test_a_refused_text_does_not_end_it():
    assert prefills_after(["too long.", "short."], gap=1) == [("short.", False)]
