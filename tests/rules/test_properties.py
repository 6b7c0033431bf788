"""Seeded random runs. Ids are drawn with replacement, so repeats and idle rows both occur."""

import os
from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_sparse_opt as kso
from catalog import ASKED_FOR, VARIANTS, make
from helpers import BACKEND, array, assert_close, stepper, table
from oracle import Oracle

# Each example is a new compilation on the other backends.
examples = settings(max_examples=150 if BACKEND == "torch" else 12)
paths = st.sampled_from(["auto", "portable", "native", "fused"])
options = st.fixed_dictionaries(
    {"lazy": st.booleans()},
    optional={"weight_decay": st.just(0.25), "clipvalue": st.just(0.5)},
)


@st.composite
def runs(draw):
    size = draw(st.integers(1, 40))
    shape = (size, *draw(st.lists(st.integers(1, 12), max_size=2)))
    count = draw(st.integers(0, 30))
    ids = st.lists(st.integers(0, size - 1), min_size=count, max_size=count)
    steps = np.array(
        draw(st.lists(ids, min_size=1, max_size=4)), draw(st.sampled_from(["int32", "int64"]))
    )
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    values = random.normal(size=(*steps.shape, *shape[1:])).astype("float32")
    return random.uniform(-1, 1, shape), steps, values


def run(optimizer, path, weights, steps, values):
    with mock.patch.dict(os.environ, KERAS_SPARSE_OPT_PATH=path):
        variable = table(weights)
        step = stepper(optimizer, [variable])
        for gradient in zip(steps, values, strict=True):
            step([kso.RowGradient(*gradient)])
    return variable


@examples
@given(st.sampled_from(list(VARIANTS)), options, paths, runs())
def test_any_run_matches_numpy(variant, options, path, drawn):
    optimizer = make(variant, **options)
    variable = run(optimizer, path, *drawn)
    oracle = Oracle(*ASKED_FOR[optimizer], drawn[0].astype("float32"))
    for gradient in zip(*drawn[1:], strict=True):
        oracle.step(*gradient)
    assert_close(variable, oracle.w, 1e-4)


@examples
@given(st.sampled_from(list(VARIANTS)), paths, runs())
def test_unused_rows_stay_bit_for_bit(variant, path, drawn):
    weights, steps, _ = drawn
    after = array(run(make(variant, lazy=True, weight_decay=0.25), path, *drawn))
    unused = np.setdiff1d(np.arange(len(weights)), steps)
    np.testing.assert_array_equal(after[unused], weights.astype("float32")[unused])
