import numpy as np

from earlyfill.backends.local.kernels.vectors import WIDTH, exp, kernel, load, store


@kernel
def exp_in_place(values):
    for at in range(0, len(values), WIDTH):
        store(values, at, exp(load(values, at)))


def test_exp_is_as_precise_as_float32():
    values = np.linspace(-80, 80, 1000 * WIDTH, dtype=np.float32)
    expected = np.exp(values.astype(np.float64))
    exp_in_place(values)
    np.testing.assert_allclose(values, expected, rtol=2e-7)


def test_exp_of_a_masked_score_is_exactly_zero():
    values = np.resize(np.float32([-np.inf, -88, -1e30]), WIDTH)
    exp_in_place(values)
    assert not values.any()
