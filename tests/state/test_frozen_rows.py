"""`frozen_rows`, and constraints of the user's own that act row by row."""

import pickle

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import constraints, ops

import keras_sparse_opt as kso
from helpers import (
    Probe,
    array,
    assert_close,
    assert_same_weights,
    bag_data,
    bag_model,
    densely,
    fit,
    lines,
    plans,
    rows,
    table,
)
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.state.freezing import Frozen

pytestmark = pytest.mark.shared_out

X, Y = bag_data()
FROZEN = [0, 1, 7, 19]  # the last is never looked up


def everything(model, ids):
    arrays = [model.weights[0], *model.optimizer.state_of(model.weights[0]).values()]
    return [array(each)[ids].tobytes() for each in arrays]


CASES = {
    "Ftrl": lambda **own: (kso.Ftrl(0.1, lazy=False, **own), {}),
    "decay and EMA": lambda **own: (
        kso.AdamW(0.1, 0.5, lazy=False, use_ema=True, ema_overwrite_frequency=2, **own),
        {},
    ),
    "attached": lambda **own: (kso.AdamW(0.1, 0.5, lazy=False, use_ema=True, **own), {}),
    "attached, 16-bit": lambda **own: (
        kso.RowwiseAdam(0.1, weight_decay=0.5, lazy=False, **own),
        {"dtype": "bfloat16"},
    ),
    "a constraint on rows": lambda **own: (
        kso.Adagrad(0.1, **own),
        {"embeddings_constraint": constraints.UnitNorm(axis=1)},
    ),
    "a constraint on columns, a regularizer and counters": lambda **own: (
        kso.RMSprop(0.1, lazy=False, gradient_accumulation_steps=2, **own),
        {"embeddings_constraint": constraints.UnitNorm(), "embeddings_regularizer": "l2"},
    ),
}


@pytest.mark.filterwarnings("ignore::keras_sparse_opt.DenseGradientWarning")
@pytest.mark.parametrize("case", CASES)
def test_they_and_their_state_stay_bit_for_bit(case, short_history):
    optimizer, layer = CASES[case](frozen_rows=FROZEN)
    model = bag_model(mask_zero=True, **layer)
    model.compile(optimizer, "mse")
    optimizer.build(model.trainable_variables)
    model.weights[0].assign(-model.weights[0])  # as pretrained vectors may come after `build`
    if "attached" in case:
        kso.attach(model)
    frozen, other = everything(model, FROZEN), everything(model, [2])
    fit(model, X, Y, 2)
    assert everything(model, FROZEN) == frozen
    assert everything(model, [2])[0] != other[0]
    assert (lines(optimizer)[0].update == "rows") == ("attached" in case or "on rows" in case)


@pytest.mark.parametrize("clip", ["clipnorm", "global_clipnorm"])
@pytest.mark.parametrize("form", ["rows", "dense"])
def test_their_gradient_is_no_part_of_a_norm(clip, form, path):
    variable, values = table(), [np.inf, 3, 4, 0, 1000]
    gradient = rows(range(5), values) if form == "rows" else np.array(values)[:, None]
    kso.SGD(1.0, frozen_rows=range(0, 5, 4), **{clip: 1.0}).apply([gradient], [variable])
    assert_close(variable, [1, 0.4, 0.2, 1, 1])


@given(
    frozen=st.one_of(
        st.builds(range, st.integers(0, 40), st.integers(41, 100), st.integers(1, 9)),
        st.sets(st.integers(0, 99), min_size=1).map(lambda ids: tuple(sorted(ids))),
    )
)
def test_any_set_of_rows_is_told_from_the_rest(frozen):
    own = Frozen.of(current_backend().storage, table(np.ones((100, 1))), frozen)
    ids = np.arange(-3, 104, dtype="int32")
    assert list(ids[array(own.holds(ops.array(ids))) > 0]) == list(frozen)


def test_a_thawed_row_owes_nothing_for_that_time():
    probe = Probe(kso.RMSprop(0.1, 0.5, lazy=False, table_l2=0.0))
    probe.step([1, 2], [2, 2])
    probe.step([3, 3], [1, 1])
    probe.optimizer.frozen_rows = [1]
    for _ in range(3):
        assert_close(probe.step([1, 3], [1, 1])[1], 1 - 0.2 / 2**0.5)
    assert_close(probe.state("velocity")[1], 1.0)  # it has had its one idle step
    probe.optimizer.frozen_rows = None
    assert list(probe.state("last_charged")) == [0, 5, 1, 5, 0]
    probe.step([1, 2], [0, 0])
    assert_close(probe.state("velocity")[1:3], [1 / 2, 2 / 2**5])


def test_rows_are_frozen_and_thawed_on_an_attached_model():
    models = bag_model(), bag_model()
    for model in models:
        model.compile(kso.SGD(0.1, 0.9, weight_decay=0.5, lazy=False), "mse")
    kso.attach(models[0])
    for model in models:
        for frozen in (range(5), [9]):
            model.optimizer.frozen_rows = frozen
            fit(model, X[:8], Y[:8])
    assert_same_weights(*models)


@pytest.mark.parametrize("frozen", [range(2, 9, 3), [8, 0, 3], {"items": range(3)}, 0])
def test_they_are_saved_with_the_optimizer(frozen, tmp_path):
    model = bag_model()
    model.compile(kso.SGD(frozen_rows=frozen, table_l2={"items": 0.25}), "mse")
    model.optimizer.build(model.trainable_variables)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").optimizer
    for optimizer in (loaded, pickle.loads(pickle.dumps(model.optimizer))):
        assert optimizer.frozen_rows == model.optimizer.frozen_rows
        assert optimizer.table_l2 == {"items": 0.25}
    assert plans(loaded)[0].frozen == plans(model.optimizer)[0].frozen


def test_a_model_whose_table_was_frozen_after_compile_still_opens(tmp_path):
    model = bag_model()
    model.compile(kso.SGD(frozen_rows={"items": [0]}), "mse")
    model.optimizer.build(model.trainable_variables)
    model.get_layer("items").trainable = False
    model.save(tmp_path / "model.keras")
    with pytest.warns(UserWarning, match="each pattern of `frozen_rows`"):
        assert_same_weights(keras.saving.load_model(tmp_path / "model.keras"), model, 0)


class Centred(constraints.Constraint):
    row_wise = True

    def __init__(self, axis=1):
        self.axis = axis

    def __call__(self, w):
        return w - ops.mean(w, self.axis, keepdims=True)


def test_a_constraint_that_says_it_acts_on_rows():
    ours, stock = (bag_model(embeddings_constraint=Centred()) for _ in range(2))
    ours.compile(kso.SGD(0.1), "mse")
    stock.compile(densely(keras.optimizers.SGD(0.1)), "mse")
    for model in (ours, stock):
        model.weights[0].assign(Centred()(model.weights[0]))
    assert_same_weights(fit(ours, X, Y), fit(stock, X, Y))
    assert lines(ours.optimizer)[0].update == "rows"


def test_a_constraint_that_says_so_falsely():
    with pytest.raises(ValueError, match=r"`row_wise = True`.*items/embeddings"):
        kso.SGD().build(bag_model(embeddings_constraint=Centred(0)).weights)
