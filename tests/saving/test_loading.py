"""Saved state that doesn't quite fit. What Keras would open, we open."""

import warnings

import h5py
import keras
import numpy as np
import pytest

import keras_sparse_opt as kso
from catalog import multi
from helpers import (
    array,
    assert_close,
    assert_same,
    assert_same_weights,
    bag_data,
    bag_model,
    fit,
    snapshot,
)

pytestmark = pytest.mark.shared_out

X, Y = bag_data()


def compiled(optimizer, size=20, is_built=False):
    model = bag_model(size)
    model.compile(optimizer, "mse")
    if is_built:
        optimizer.build(model.trainable_variables)
    return model


@pytest.fixture
def saved(tmp_path):
    """Trains a model with the optimizer, and returns it and its file of weights."""

    def save(optimizer):
        model = compiled(optimizer, is_built=True)
        for ids in X.reshape(6, -1):  # six steps, without the time that `fit` takes to compile
            rows = kso.RowGradient(ids, np.ones((len(ids), 4), "float32"))
            optimizer.apply([rows, np.ones((4, 1), "float32"), np.ones(1, "float32")])
        model.save_weights(tmp_path / "model.weights.h5")
        return model, tmp_path / "model.weights.h5"

    return save


def state(model, index):
    return snapshot(*model.optimizer.state_of(model.weights[index]).values())


def twins(optimizer):
    """Two tables of one shape, so that shapes can't tell whose state is whose."""
    ids = keras.Input((3,), dtype="int32")
    first, second = (keras.layers.Embedding(20, 1, name=name)(ids) for name in "ab")
    model = keras.Model(ids, keras.ops.sum(keras.layers.subtract([first, second]), axis=1))
    assert [weight.path for weight in model.weights] == ["a/embeddings", "b/embeddings"]
    model.compile(optimizer, "mse")
    return model


@pytest.mark.parametrize(
    "wrap", [lambda o: o, lambda o: kso.LossScaleOptimizer(multi(o), 8.0)], ids=["bare", "wrapped"]
)
def test_a_layer_frozen_after_training(wrap, tmp_path):
    model = fit(twins(wrap(kso.Adam(0.1, gradient_accumulation_steps=2))), X, Y)
    model.get_layer("a").trainable = False
    model.save(tmp_path / "model.keras")
    with pytest.warns(
        UserWarning, match="Nothing here takes.*'a/embeddings'.*rest of it is loaded"
    ):
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(state(loaded, 1), state(model, 1))
    assert array(loaded.optimizer.iterations) == array(model.optimizer.iterations) > 0
    assert_close(fit(loaded, X, Y).weights[0], array(model.weights[0]), 0)


def test_state_never_passes_to_another_layer_of_the_same_shape(tmp_path):
    model = twins(kso.RMSprop(0.1, lazy=False, use_ema=True))
    model.get_layer("a").trainable = False
    fit(model, X, Y)
    model.get_layer("a").trainable, model.get_layer("b").trainable = True, False
    model.save(tmp_path / "model.keras")
    with pytest.warns(UserWarning, match="The file has no.*'a/embeddings'"):
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    fresh = loaded.optimizer.state_of(loaded.weights[0])
    assert_close(fresh["velocity"], 0.0, 0)
    assert_close(fresh["last_step"], 6, 0)
    loaded.optimizer.finalize_variable_values(loaded.trainable_variables)  # takes the average
    assert_same_weights(loaded, model, 0)


def test_exclusions_from_decay_follow_their_variables(tmp_path):
    model = twins(kso.SGD(0.5, weight_decay=1.0))
    model.optimizer.exclude_from_weight_decay([model.weights[1]])
    model.optimizer.build(model.trainable_variables)
    model.get_layer("a").trainable = False
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    loaded.optimizer.apply([np.ones((20, 1), "float32")])
    assert_close(loaded.weights[1], array(model.weights[1]) - 0.5)


@pytest.mark.parametrize("has_details", [True, False], ids=["today's file", "the first release's"])
@pytest.mark.parametrize("is_built", [True, False])
def test_a_grown_table(is_built, has_details, saved):
    old, file = saved(kso.Adam(0.1))
    if not has_details:
        with h5py.File(file, "a") as opened:
            del opened["optimizer/vars/details"]
    model = compiled(kso.Adam(0.1), 25, is_built)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.load_weights(file, skip_mismatch=True)
    # Keras quotes the first error alone, which is the layer's, and lists the optimizer.
    expected = "adam.Adam object" if is_built else "(25, 4) for 'bags/items/embeddings'"
    assert any(expected in str(warning.message) for warning in caught)
    with warnings.catch_warnings(action="error", category=UserWarning):
        model.optimizer.build(model.trainable_variables)
    assert not np.any(state(model, 0))
    np.testing.assert_array_equal(state(model, 1), np.multiply(state(old, 1), not is_built))
    before = model.evaluate(X, Y, verbose=0)
    assert fit(model, X, Y, epochs=3).evaluate(X, Y, verbose=0) < before


@pytest.mark.parametrize("wrap", [lambda o: o, multi], ids=["bare", "wrapped"])
def test_another_shape_raises_as_in_keras_and_changes_nothing(wrap, saved):
    _, file = saved(wrap(kso.Adagrad()))
    model = compiled(wrap(inner := kso.Adagrad(0.5)), 25, is_built=True)
    before = snapshot(*inner.variables)
    message = r"'accumulator' of shape \(25, 4\) for 'bags/items/embeddings'.*shape \(20, 4\)"
    with pytest.raises(ValueError, match=message):
        model.load_weights(file, objects_to_skip=model.layers)
    assert_same(before, inner.variables)


@pytest.mark.parametrize(
    ("optimizer", "is_built", "message"),
    [
        (kso.RowwiseAdagrad, False, r"'accumulator' of shape \(20,\).*shape \(20, 4\)"),
        (kso.KerasMomentum, False, "`Adagrad` doesn't fit this `KerasMomentum`.*'momentum'"),
        (kso.KerasMomentum, True, "`Adagrad` doesn't fit this `KerasMomentum`.*'momentum'"),
        (kso.SGD, False, "Nothing here takes the file's 'accumulator'"),
        (kso.SGD, True, "Nothing here takes the file's 'accumulator'"),
    ],
)
def test_another_rules_state_is_skipped_with_a_warning(optimizer, is_built, message, saved):
    old, file = saved(kso.Adagrad())
    model, fresh = compiled(optimizer(0.5), 20, is_built), compiled(optimizer(0.5), 20, True)
    with pytest.warns(UserWarning, match=message) as caught:
        model.load_weights(file)
    assert "bags/items/embeddings" in str(caught.pop(UserWarning).message)
    model.optimizer.build(model.trainable_variables)
    assert_same_weights(model, old, 0)
    assert_same(snapshot(*fresh.optimizer.variables), model.optimizer.variables)


def test_a_stock_optimizers_state_is_skipped_with_a_warning(tmp_path):
    old, file = fit(compiled(keras.optimizers.Adagrad()), X, Y), tmp_path / "model.weights.h5"
    old.save_weights(file)
    model = compiled(kso.Adagrad())
    with pytest.warns(UserWarning, match="from_keras"):
        model.load_weights(file)
    assert_same_weights(model, old, 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: kso.Nadam(use_ema=True, gradient_accumulation_steps=4),
        lambda: kso.RowwiseAdam(amsgrad=True),
        lambda: kso.LossScaleOptimizer(multi(kso.AddSign(), on_others=kso.Lion()), 4.0, 2),
    ],
    ids=["options", "row-wise", "wrapped"],
)
def test_state_that_fits_an_unbuilt_optimizer_loads_in_silence(make, saved):
    old, file = saved(make())
    model = compiled(make())
    with warnings.catch_warnings(action="error", category=UserWarning):
        model.load_weights(file)
        assert not model.optimizer.built
        model.optimizer.build(model.trainable_variables)
    assert_same(snapshot(*old.optimizer.variables), model.optimizer.variables)


def test_a_layer_frozen_between_loading_and_building(saved):
    old, file = saved(kso.Adam())
    model = compiled(kso.Adam())
    model.load_weights(file)
    model.layers[0].trainable = False
    with pytest.warns(UserWarning, match="bags/items/embeddings"):
        model.optimizer.build(model.trainable_variables)
    np.testing.assert_array_equal(state(model, 1), state(old, 1))


def test_rows_that_lag_in_the_file_take_the_decay_of_their_time(saved):
    old, file = saved(kso.RMSprop(0.1, rho=0.5, lazy=False))
    model = compiled(kso.RMSprop(0.1, rho=0.9, lazy=False), is_built=True)
    model.load_weights(file)
    velocity, last_step = state(old, 0)
    assert (last_step < 6).any()
    assert_close(state(model, 0)[0], velocity * 0.5 ** (6 - last_step[:, None]))
    assert_close(state(model, 0)[1], 6, 0)


def test_inner_optimizers_that_a_function_has_yet_to_choose(saved):
    def chosen():
        routes = multi()._optimizer_map
        return kso.MultiOptimizer(lambda variable: routes(variable))

    _, file = saved(chosen())
    with pytest.warns(UserWarning, match="Call `optimizer.build` before"):
        compiled(chosen()).load_weights(file)
