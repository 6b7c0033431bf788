"""`kso.detach` hands a run back to Keras. tests/installs.py resumes one without this package."""

import zipfile

import keras
import pytest
from keras import optimizers

import keras_sparse_opt as kso
from catalog import IN_KERAS, make, multi
from helpers import (
    BACKEND,
    array,
    assert_close,
    assert_same,
    assert_same_weights,
    bag_model,
    densely,
    fit,
    snapshot,
)
from keras_sparse_opt.core.keras_internals import numpy_ops
from twins import X, Y, adamw, attached, compiled, is_pending, steps, twins

pytestmark = pytest.mark.shared_out


def with_options():
    rate = optimizers.schedules.CosineDecay(0.1, 9)
    optimizer = adamw(rate, clipnorm=0.5, gradient_accumulation_steps=2, amsgrad=True)
    optimizer.exclude_from_weight_decay(var_names=["kernel"])
    return optimizer


def by_a_function():
    routes = multi(adamw(), optimizers, optimizers.Nadam(0.1))._optimizer_map
    return optimizers.MultiOptimizer(lambda variable: routes(variable))


STOCK = {
    **{
        name: lambda name=name: make(name, optimizers)
        for name in (IN_KERAS if BACKEND == "torch" else ["RMSprop"])
    },
    "options": with_options,
    "wrapped": lambda: optimizers.LossScaleOptimizer(
        multi(adamw(use_ema=True), optimizers), 4.0, 2
    ),
    **({"by a function": by_a_function} if BACKEND == "torch" else {}),
}


@pytest.mark.parametrize("name", STOCK)
def test_the_run_goes_on_as_if_it_had_never_been_attached(name):
    ours, theirs = pair = twins(STOCK[name])
    optimizer = ours.optimizer
    steps(pair)
    kso.detach(ours)
    assert ours.optimizer is optimizer and type(optimizer) is type(theirs.optimizer)
    for own, other in zip(optimizer.variables, theirs.optimizer.variables, strict=True):
        assert type(own) is type(other)
        assert_close(own, array(other), 1e-4)
    densely(optimizer)
    assert_same_weights(fit(ours, X, Y), fit(theirs, X, Y), 1e-4)


def test_no_patch_is_left_and_the_file_names_nothing_of_ours(tmp_path):
    ours, theirs = pair = attached(), compiled()
    steps(pair, 1)
    for model in pair:
        model.predict_on_batch(X[:2])
    state = ours.optimizer.state_of(ours.weights[0])["momentum"]
    assert is_pending(ours)
    kso.detach(ours)
    kso.detach(ours)
    assert any(state is variable for variable in ours.optimizer.variables)  # it wasn't copied

    def parts(model):
        table = model.weights[0]
        return model, model.layers[0], table, table.value, model.optimizer

    for own, other in zip(parts(ours), parts(theirs), strict=True):
        assert type(own) is type(other)
        assert getattr(own, "__dict__", {}).keys() <= getattr(other, "__dict__", {}).keys()
    ours.save(tmp_path / "model.keras")
    assert b"keras_sparse_opt" not in zipfile.ZipFile(tmp_path / "model.keras").read("config.json")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same(snapshot(*ours.optimizer.variables), loaded.optimizer.variables)


def test_take_is_keras_own_again_once_no_model_is_attached(monkeypatch):
    take = getattr(numpy_ops.take, "args", [numpy_ops.take])[0]
    monkeypatch.setattr(numpy_ops, "take", take)
    monkeypatch.delattr(numpy_ops, "_keras_sparse_opt_owners", raising=False)  # other tests' models
    first, second = attached(), attached()
    kso.detach(first)
    assert numpy_ops.take is not take
    kso.detach(second)
    assert numpy_ops.take is take


def test_from_a_callback_and_back_again():
    def change(batch, logs):
        if batch in (1, 3):
            (kso.detach if batch == 1 else kso.attach)(callback.model)

    ours, theirs = twins(lambda: optimizers.SGD(0.1, 0.9))  # which sums repeats on TensorFlow too
    fit(
        ours,
        X,
        Y,
        callbacks=[callback := keras.callbacks.LambdaCallback(on_train_batch_end=change)],
    )
    assert_same_weights(ours, fit(theirs, X, Y))


def test_one_of_ours_that_was_loaded_and_never_attached(tmp_path):
    def new():
        return compiled(lambda: kso.Adagrad(0.1), lambda: bag_model(dtype="bfloat16"))

    steps([old := new()])
    old.save_weights(tmp_path / "model.weights.h5")
    (model := new()).load_weights(tmp_path / "model.weights.h5")
    kso.detach(model)
    assert isinstance(model.optimizer, optimizers.Adagrad)
    assert model.optimizer.variables[2].dtype == "bfloat16"
    for own, other in zip(model.optimizer.variables, old.optimizer.variables, strict=True):
        assert_close(own, array(other), 2.0**-8)


@pytest.mark.parametrize(
    ("make", "lacking"),
    [
        (kso.AddSign, "`AddSign`"),
        (kso.LazyAdam, "its lazy form"),
        (kso.RMSprop, "its lazy form"),
        (lambda: kso.Adam(table_l2=0.1), "`table_l2`"),
        (lambda: kso.Adam(beta_1=keras.Variable(0.9)), "a `beta_1` that is no plain number"),
        (lambda: kso.LossScaleOptimizer(multi(kso.Adam(), on_others=kso.Momentum())), "`Momentum`"),
    ],
)
def test_for_a_rule_that_keras_lacks_it_says_so_and_changes_nothing(make, lacking):
    model = attached(make)
    model.optimizer.build(model.trainable_variables)
    before = type(model.optimizer), dict(vars(model)), model.optimizer.get_config()
    with pytest.raises(ValueError, match=f"Keras lacks {lacking}. Nothing was changed"):
        kso.detach(model)
    assert (type(model.optimizer), vars(model), model.optimizer.get_config()) == before


def test_a_layer_of_ours_is_named():
    with pytest.warns(UserWarning, match="{'items': 'EmbeddingBag'}"):
        kso.detach(attached(model=lambda: bag_model(pooled=True)))
