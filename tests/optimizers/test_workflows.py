"""Callbacks, frozen tables and export, against stock Keras doing the same."""

import keras
import numpy as np
import pytest
from keras import callbacks

import keras_sparse_opt as kso
from catalog import multi
from helpers import (
    array,
    assert_close,
    assert_same_weights,
    bag_data,
    bag_model,
    densely,
    fit,
    lines,
)

pytestmark = pytest.mark.shared_out

X, Y = bag_data()


@pytest.mark.parametrize(
    "callback",
    [
        lambda: callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=10),
        lambda: callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
        lambda: callbacks.EarlyStopping("loss", mode="max", patience=1, restore_best_weights=True),
        lambda: callbacks.SwapEMAWeights(swap_on_epoch=True),
    ],
    ids=lambda callback: type(callback()).__name__,
)
def test_callbacks(callback, force):
    force("fused")
    options = {"use_ema": isinstance(callback(), callbacks.SwapEMAWeights)}
    model, stock = bag_model(), bag_model()
    model.compile(kso.Adagrad(0.1, **options), "mse")
    stock.compile(densely(keras.optimizers.Adagrad(0.1, **options)), "mse")
    for each in (model, stock):
        fit(each, X, Y, epochs=4, callbacks=[callback()])
    assert_same_weights(model, stock)
    assert_close(model.optimizer.learning_rate, array(stock.optimizer.learning_rate))


@pytest.mark.parametrize(
    "callback",
    [
        lambda: callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=10),
        lambda: callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
    ],
    ids=lambda callback: type(callback()).__name__,
)
def test_each_rate_inside_two_wrappers_follows_a_callback(callback):
    model, stock = bag_model(), bag_model()
    model.compile(kso.LossScaleOptimizer(multi()), "mse")
    stock.compile(multi(densely(keras.optimizers.Adagrad(0.1)), keras.optimizers), "mse")
    for each in (model, stock):
        fit(each, X, Y, epochs=3, callbacks=[callback()])
    assert_same_weights(model, stock)
    for ours, theirs in zip(model.optimizer.optimizers, stock.optimizer.optimizers, strict=True):
        assert array(ours.learning_rate) == array(theirs.learning_rate) < 0.05
    assert not hasattr(kso.LossScaleOptimizer(kso.SGD()), "optimizers")


def test_a_frozen_table():
    model = bag_model()
    model.layers[0].trainable = False
    before = model.get_weights()
    model.compile(kso.AdamW(0.1), "mse")
    after = fit(model, X, Y).get_weights()
    assert (after[0] == before[0]).all()
    assert (after[1] != before[1]).all()
    assert [line.name for line in lines(model.optimizer)] == ["bags/head/kernel", "bags/head/bias"]


def test_weights_read_before_a_step_keep_their_values(force):
    force("fused")
    model = bag_model()
    model.compile(kso.Adagrad(0.1), "mse")
    held = fit(model, X, Y).get_weights()[0]
    copy = held.copy()
    assert (fit(model, X, Y).get_weights()[0] != copy).any()
    assert (held == copy).all()


@pytest.mark.only("tensorflow", "jax")
@pytest.mark.cpu
def test_export(tmp_path, force):
    import tensorflow as tf

    force("fused")
    model = bag_model()
    model.compile(kso.Adagrad(0.1), "mse")
    fit(model, X, Y).export(tmp_path / "model", verbose=False)
    loaded = tf.saved_model.load(tmp_path / "model")
    assert_close(np.array(loaded.serve(X)), model.predict(X, verbose=0))
