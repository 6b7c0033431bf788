"""16-bit tables learn from steps that are smaller than their spacing."""

import numpy as np
import pytest

import keras_sparse_opt as kso
from helpers import array, stepper, table

pytestmark = pytest.mark.shared_out


def after_steps(dtype, start, change, steps, seed=0):
    variable = table(np.full((8, 250), start), dtype)
    step = stepper(kso.SGD(1.0, seed=seed), [variable])
    gradient = kso.RowGradient(np.arange(8), np.full((8, 250), -change, "float32"))
    for _ in range(steps):
        step([gradient])
    return array(variable)


@pytest.mark.parametrize(
    ("dtype", "start", "change"),
    [
        ("bfloat16", 1.0, -(2.0**-10)),
        ("bfloat16", -1.0, -(2.0**-10)),
        ("float16", 1.0, 2.0**-13),
        ("float16", 0.0, 2.0**-27),  # below the smallest subnormal
    ],
)
def test_small_steps_add_up_on_average(dtype, start, change, path):
    moved = (after_steps(dtype, start, change, 100) - start) / change
    # Each element is a sum of 100 draws with a deviation of 2.7 at most, so the mean has 0.6.
    assert moved.mean() == pytest.approx(100, abs=2)
    assert 10 < moved.std() < 35
    assert abs(np.corrcoef(moved)[np.triu_indices(8, 1)]).max() < 0.25


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_each_weight_goes_to_a_neighbour_on_the_grid(dtype, path):
    """Powers of two and the floats beside them, where the spacing changes."""
    powers = (2.0 ** np.arange(-30, 15)).astype("float32")
    values = np.stack([powers, np.nextafter(powers, 0), np.nextafter(powers, np.inf), 1.3 * powers])
    values = np.concatenate([values, -values])
    variable = table(np.zeros(values.shape), dtype)
    stepper(kso.SGD(1.0), [variable])([kso.RowGradient(np.arange(8), -values)])
    bits, finest = {"float16": (10, 2.0**-24), "bfloat16": (7, 0)}[dtype]
    spacing = np.maximum(2.0 ** (np.frexp(values)[1] - 1 - bits), finest)
    assert (np.abs(array(variable) - values) < spacing).all()


def test_the_noise_depends_on_the_seed_and_not_on_the_path(force):
    results = []
    for path, seed in [("portable", 0), ("native", 0), ("fused", 0), ("fused", 1)]:
        force(path)
        results.append(after_steps("bfloat16", 1.0, 2.0**-9, 3, seed))
    assert [(result == results[0]).all() for result in results] == [True, True, True, False]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_value_on_the_grid_stays(dtype, path):
    values = [[0.0, 1.0, -2.0, 0.375, 2.0**-20, -57344.0, np.inf, np.nan]]
    variable = table(values, dtype)
    step = stepper(kso.SGD(1.0), [variable])
    for _ in range(20):
        step([kso.RowGradient(np.array([0]), np.zeros((1, 8), "float32"))])
    np.testing.assert_array_equal(array(variable), values)
