from earlyfill.engine.calibration import pass_sizes


def test_a_gpu_gets_large_passes_and_many_guesses():
    sizes = pass_sizes(lambda rows: 0.01 + rows / 25_000, 4096, can_guess=True)
    assert (sizes.reply, sizes.speculative, sizes.guessing) == (256, 256, 16)
    assert sizes.guesses_are_cheap


def test_a_slow_processor_gets_short_passes_and_only_likely_guesses():
    sizes = pass_sizes(lambda rows: 0.02 + rows * 0.015, 4096, can_guess=True)
    assert (sizes.reply, sizes.speculative, sizes.guessing) == (32, 16, 4)
    assert not sizes.guesses_are_cheap


def test_a_short_context_is_never_overrun_and_checkpoints_rule_out_guesses():
    asked = []
    assert pass_sizes(lambda rows: asked.append(rows) or 0.01, 20, can_guess=False).guessing == 0
    assert max(asked) <= 20
