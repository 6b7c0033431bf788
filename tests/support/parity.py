"""A short run of any optimizer beside the oracle."""

import numpy as np

import keras_sparse_opt as kso
from catalog import ASKED_FOR, CORE
from helpers import BACKEND, array, assert_close, lines, stepper, table
from oracle import Oracle

# Widths of 1, of two vectors and a tail, and of one vector in two axes.
SHAPES = [(7,), (7, 19), (7, 2, 4)]
# Row 6 is never used, and row 0 idles between the first step and the last.
IDS = np.array([[0, 1, 1, 2, 1], [3, 3, 3, 3, 3], [5, 4, 3, 2, 1], [0, 5, 0, 2, 4]], "int32")


def caught_up(optimizer, variable, h):
    """The state as the dense rule would have it: an idle row's missed decay applied."""
    state = {name: array(value) for name, value in optimizer.state_of(variable).items()}
    state.pop("last_charged", None)
    if (last_step := state.pop("last_step", None)) is None:
        return state
    decay = getattr(h, "rho", None) or h.beta
    missed = np.where(last_step < 0, 0, h.t - last_step)  # a frozen row misses nothing
    return {name: (value.T * decay**missed).T for name, value in state.items()}


def check_against_oracle(optimizer, path, shapes, dtype="float32", tolerance=3e-5, xla=False):
    random = np.random.default_rng(0)
    variables = [table(random.uniform(-1, 1, shape), dtype) for shape in shapes]
    step = stepper(optimizer, variables, xla)
    # The maths is the same without a graph, and tracing one takes ten times as long.
    if BACKEND == "tensorflow" and not xla and type(optimizer).__name__ not in CORE:
        step = optimizer.apply
    oracles = [Oracle(*ASKED_FOR[optimizer], array(v)) for v in variables]
    value_type = "float64" if dtype == "float64" else "float32"
    for ids in IDS:
        values = [random.normal(size=(len(ids), *s[1:])).astype(value_type) for s in shapes]
        step([kso.RowGradient(ids, value) for value in values])
        for variable, oracle, value in zip(variables, oracles, values, strict=True):
            oracle.step(ids, value)
            if dtype in ("float16", "bfloat16"):  # one spacing of the grid at most
                spacing = 2.0 ** (-7 if dtype == "bfloat16" else -10)
                np.testing.assert_allclose(array(variable), oracle.w, spacing, 1e-5)
                oracle.w = array(variable)
    for variable, oracle in zip(variables, oracles, strict=True):
        assert_close(variable, oracle.w, tolerance)
        state = caught_up(optimizer, variable, oracle.h)
        assert state.keys() == oracle.state.keys()
        for name, value in state.items():
            assert_close(value, oracle.state[name], tolerance)
            assert optimizer.state_of(variable)[name].dtype == value_type
    assert {line.path for line in lines(optimizer)} == {path}
