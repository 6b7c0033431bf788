"""Which rules are lazy by default, and how a user learns of it."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers

import keras_sparse_opt as kso
from catalog import CLASSES, DENSE_BY_DEFAULT
from helpers import assert_close, assert_same_weights, bag_model, fit, lines, rows, table
from twins import X, Y, attached, compiled, stock

pytestmark = pytest.mark.shared_out


def test_a_rule_is_lazy_if_tensorflow_has_a_sparse_op_for_it_or_it_is_row_wise():
    dense = [name for name in [*CLASSES, "LazyAdam"] if not getattr(kso, name)().lazy]
    assert sorted(dense) == sorted([*DENSE_BY_DEFAULT, "AddSign", "PowerSign"])
    assert kso.LazyAdam is not kso.Adam
    assert not kso.from_keras(keras.optimizers.Adam()).lazy


def test_attached_it_gives_keras_numbers_too():
    ours = fit(attached(lambda: kso.Adam(0.1, epsilon=1e-3)), X, Y)
    assert_same_weights(ours, fit(stock(lambda: keras.optimizers.Adam(0.1, epsilon=1e-3)), X, Y))
    assert lines(ours.optimizer)[0].update == "rows"


def test_without_attach_one_warning_gives_both_ways_out():
    ids = keras.Input((3,), dtype="int32")
    both = layers.add([layers.Embedding(20_000, 8)(ids) for _ in range(2)])
    model = keras.Model(ids, keras.ops.sum(both, axis=(1, 2)))
    model.compile(kso.Adam(), "mse")
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit(model, X[:8], Y[:8])
    (message,) = [str(w.message) for w in caught if w.category is kso.DenseGradientWarning]
    assert "same numbers at the cost of the batch, call `kso.attach(model)`" in message
    assert "`lazy=True`" in message


@pytest.mark.parametrize(
    ("make", "optimizer", "expected"),
    [
        (compiled, kso.LazyAdam, "lazy"),
        (compiled, kso.Adam, "stepped"),
        (attached, kso.Adam, "deferred"),
        (attached, lambda: kso.Ftrl(lazy=False), "stepped"),
        (compiled, kso.AddSign, "deferred"),
    ],
)
def test_the_summary_says_what_idle_rows_do(make, optimizer, expected):
    model, printed = make(optimizer), []
    model.optimizer.build(model.trainable_variables)
    assert [line.idle_rows for line in model.optimizer.summary(printed.append)] == [
        expected,
        None,
        None,
    ]
    assert f" {expected} " in printed[0]


@pytest.mark.parametrize("optimizer", [kso.LazyAdam, kso.Adam, lambda: kso.Adam(lazy=True)])
def test_laziness_is_saved(optimizer, tmp_path):
    (model := compiled(optimizer)).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").optimizer
    assert (type(loaded), loaded.lazy) == (type(model.optimizer), model.optimizer.lazy)


@pytest.mark.parametrize("cls", [kso.RowwiseAdagrad, kso.RowwiseAdam])
def test_a_row_wise_rule_refuses_rows_of_a_variable_that_is_no_table(cls):
    variable, gradient = table(np.ones((5, 2)), name="items"), kso.RowGradient([1], [[1.0, 2.0]])
    with pytest.raises(ValueError, match=r"Pass `tables=\['items'\]`"):
        cls().apply([gradient], [variable])
    assert_close(variable, 1.0, 0)
    (optimizer := cls(tables=["items"])).apply([gradient], [variable])
    assert (5,) in [tuple(state.shape) for state in optimizer.state_of(variable).values()]
    cls().apply([rows([1], [1])], [table(name="bias")])  # of width 1, where the rules are the same


def test_and_so_does_fit():
    class Take(keras.Layer):
        def build(self, shape):
            self.items = self.add_weight((20, 4), name="items")

        def call(self, ids):
            return keras.ops.take(self.items, ids, axis=0)

    model = keras.Sequential([keras.Input((3,), dtype="int32"), Take(), *bag_model().layers[1:]])
    model.compile(kso.RowwiseAdagrad(), "mse")
    with pytest.raises(ValueError, match="tables="):
        fit(model, X, Y)
