"""`reset_rows`: some rows go on as if they had never been used, and the others as before."""

import importlib

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_sparse_opt as kso
from catalog import ASKED_FOR, VARIANTS, make, multi
from helpers import (
    BACKEND,
    array,
    assert_close,
    assert_same,
    assert_same_weights,
    bag_model,
    lines,
    snapshot,
    stepper,
    table,
)
from oracle import Oracle
from twins import X, attached, is_pending, steps, twins

pytestmark = pytest.mark.shared_out

peak_bytes = importlib.import_module(f"on_{BACKEND}.allocations").peak_bytes

OPTIMIZERS = {
    **{
        variant: lambda variant=variant: make(variant)
        for variant in (VARIANTS if BACKEND == "torch" else ["RowwiseAdam"])
    },
    "counters": lambda: make("RMSprop", lazy=False, table_l2=0.1, frozen_rows=[3]),
    "halfway through an accumulation": lambda: make("Adagrad", gradient_accumulation_steps=2),
    "averages": lambda: make("Ftrl", use_ema=True),
    "wrapped": lambda: kso.LossScaleOptimizer(multi(make("Adagrad")), 2.0),
    "stock, wrapped": lambda: multi(keras.optimizers.Adagrad(0.1, 0.25)),
}


def per_row(optimizer):
    return [variable for variable in optimizer.variables if variable.shape[:1] == (7,)]


@pytest.mark.parametrize("case", OPTIMIZERS)
def test_the_rows_hold_what_an_unused_row_does(case):
    variable, optimizer = table(np.ones((7, 2))), OPTIMIZERS[case]()
    step = stepper(optimizer, [variable])
    fresh = snapshot(*per_row(optimizer))
    for _ in range(3):
        step([kso.RowGradient(np.arange(5), np.full((5, 2), 0.5, "float32"))])
    weights, before = array(variable), snapshot(*per_row(optimizer))
    optimizer.reset_rows(variable, [4, 1, 3, 1])
    assert_close(variable, weights, 0)
    for state, first, old in zip(per_row(optimizer), fresh, before, strict=True):
        old[[1, 3, 4]] = (weights if state.name.endswith("average") else first)[[1, 3, 4]]
        assert_close(state, old, 0)


@pytest.mark.only("torch")
@settings(max_examples=40)
@given(
    variant=st.sampled_from(list(VARIANTS)),
    lazy=st.booleans(),
    calls=st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 6), max_size=4)), max_size=8),
)
def test_any_order_of_steps_and_resets_matches_numpy(variant, lazy, calls):
    random = np.random.default_rng(0)
    variable, optimizer = table(random.uniform(-1, 1, (7, 3))), make(variant, lazy=lazy)
    optimizer.build([variable])
    oracle, unused = (Oracle(*ASKED_FOR[optimizer], array(variable)) for _ in range(2))
    for resets, ids in calls:
        ids = np.array(ids, "int32")
        if resets:
            optimizer.reset_rows(variable, ids)
            for name, state in oracle.state.items():
                state[ids] = unused.state[name][ids]
        else:
            values = random.normal(size=(len(ids), 3)).astype("float32")
            optimizer.apply([kso.RowGradient(ids, values)])
            oracle.step(ids, values)
    assert_close(variable, oracle.w, 1e-4)


def test_pending_steps_are_taken_first_and_no_other_row_is_caught_up():
    ours, theirs = pair = twins()
    steps(pair)
    ids = np.unique(X[:2])
    ours.optimizer.reset_rows(ours.weights[0], ids)
    assert is_pending(ours)
    for state in theirs.optimizer.variables[2:4]:
        state.assign(np.where(np.isin(np.arange(20), ids)[:, None], 0, state.numpy()))
    steps(pair, 3, 5)
    assert_same_weights(ours, theirs)
    assert lines(ours.optimizer)[0].update == "rows"


def test_it_costs_the_ids():
    size = 100_003
    model = attached(lambda: kso.Adam(use_ema=True, table_l2=0.1), lambda: bag_model(size, 8))
    steps([model], 2)
    for ids in ([5], [7, 9, size - 1]):
        assert peak_bytes(lambda: model.optimizer.reset_rows(model.weights[0], ids)) < size / 2  # noqa: B023


@pytest.mark.parametrize(
    "ids",
    [[1], (1,), {1}, range(1, 2), np.array([[1]], "uint8"), np.int64(1), keras.ops.array([1])],
    ids=lambda ids: type(ids).__name__,
)
def test_ids_in_any_form(ids):
    variable, optimizer = table(), kso.Adagrad(0.1, 0.5)
    optimizer.apply([np.ones((5, 1), "float32")], [variable])
    optimizer.reset_rows(variable, ids)
    optimizer.reset_rows(variable, [])
    assert_close(optimizer.state_of(variable)["accumulator"], [1.5, 0.5, 1.5, 1.5, 1.5])


def test_a_bad_call_writes_nothing():
    variable, optimizer = table(), kso.Adagrad()
    with pytest.raises(ValueError, match="needs a built optimizer"):
        optimizer.reset_rows(variable, [1])
    optimizer.apply([np.ones((5, 1), "float32")], [variable])
    before = snapshot(*optimizer.variables)
    for given_table, ids, message in [
        (variable, [1, 5], r"in \[0, 5\).*id 5"),
        (variable, np.array([1, 2**32 + 1]), "id 4294967297"),
        (variable, [1, -1], "integers from 0 up"),
        (variable, [1.5], "integers from 0 up"),
        (table(), [1], "Unknown variable"),
        (keras.layers.Embedding(5, 1), [1], "layer.embeddings"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.reset_rows(given_table, ids)
    assert_same(before, optimizer.variables)


def test_state_that_is_not_by_rows_is_refused():
    variable, optimizer = table(np.ones((5, 3))), multi(keras.optimizers.Adafactor())
    optimizer.build([variable])
    with pytest.raises(ValueError, match=r"Adafactor.*Nothing was written"):
        optimizer.reset_rows(variable, [1])
