import pytest

from earlyfill.backends.http.pieces import PieceSizer

TEXT = "word " * 8000


def pieces(seconds_for, text=TEXT):
    sizer, start, taken = PieceSizer(0.3), 0, []
    while start < len(text):
        chars = sizer.end_of_next(text, start) - start
        sizer.record(chars, seconds := seconds_for(chars))
        start += chars
        taken.append((chars, seconds))
    return taken


@pytest.mark.parametrize("chars_a_second", [500, 2000, 20_000])
def test_a_piece_takes_about_a_third_of_a_second(chars_a_second):
    taken = pieces(lambda chars: 0.02 + chars / chars_a_second)
    assert all(0.25 < seconds < 0.35 for _, seconds in taken[4:-1])


@pytest.mark.parametrize("overhead", [0.09, 0.15, 0.4])
def test_pieces_stay_large_where_a_small_one_is_slower(overhead):
    taken = pieces(lambda chars: chars / 110 if chars < 280 else overhead + chars / 1200)
    assert len([chars for chars, _ in taken if chars < 280]) == 1


def test_one_slow_piece_does_not_keep_pieces_large_when_the_engine_slows_down():
    speeds = iter([1200, 1200, 500, 1200, *[400] * 1000])
    assert pieces(lambda chars: chars / next(speeds))[-2][1] < 0.35


def test_a_piece_ends_before_a_space():
    assert TEXT[PieceSizer(0.3).end_of_next(TEXT, 3)] == " "
