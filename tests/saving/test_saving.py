"""Saved state: every way to save it, on every backend, and files from released versions."""

import copy
import pickle
import weakref

import h5py
import keras
import numpy as np
import pytest

import keras_sparse_opt as kso
from catalog import VARIANTS, every_variant, make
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
X[0, 0] = X[-1, 0] = 18  # a row that idles across the save


def compiled_model():
    schedules = keras.optimizers.schedules
    rate, decay = schedules.CosineDecay(0.1, 8), schedules.PolynomialDecay(1.0, 8)
    model = bag_model()
    model.compile(kso.AddSign(rate, sign_decay=decay, gradient_accumulation_steps=2), "mse")
    return model


def through_keras_file(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def through_weights_file(model, folder):
    model.save_weights(folder / "model.weights.h5")
    loaded = compiled_model()  # its optimizer isn't built yet
    loaded.load_weights(folder / "model.weights.h5")
    return loaded


def through_pickle(model, folder):
    return pickle.loads(pickle.dumps(model))


def through_a_clone(model, folder):
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    clone.compile_from_config(model.get_compile_config())
    clone.optimizer.set_weights([variable.numpy() for variable in model.optimizer.variables])
    return clone


def through_a_pickled_optimizer(model, folder):
    other = bag_model()
    other.set_weights(model.get_weights())
    other.compile(copy.deepcopy(pickle.loads(pickle.dumps(model.optimizer))), "mse")
    return other


@pytest.fixture(scope="module")
def halfway():
    return fit(compiled_model(), X[:12], Y[:12])


@pytest.fixture(scope="module")
def straight():
    return fit(compiled_model(), X, Y)


def assert_same_run(model, straight):
    assert type(model.optimizer) is kso.AddSign
    assert_same_weights(model, straight, 1e-6)
    for ours, theirs in zip(model.optimizer.variables, straight.optimizer.variables, strict=True):
        assert_close(ours, array(theirs), 1e-6)


@pytest.mark.parametrize(
    "way",
    [
        through_keras_file,
        through_weights_file,
        through_pickle,
        through_a_clone,
        through_a_pickled_optimizer,
    ],
)
def test_resume(way, halfway, straight, tmp_path):
    assert_same_run(fit(way(halfway, tmp_path), X[12:], Y[12:]), straight)


def test_resume_from_callbacks(tmp_path):
    def crash(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    backup = [keras.callbacks.BackupAndRestore(tmp_path / "backup")]
    checkpoint = keras.callbacks.ModelCheckpoint(str(tmp_path / "model.keras"))
    crashing = [*backup, checkpoint, keras.callbacks.LambdaCallback(on_epoch_begin=crash)]
    x, y = X[:12], Y[:12]
    with pytest.raises(KeyboardInterrupt):
        fit(compiled_model(), x, y, epochs=2, callbacks=crashing)
    straight = fit(compiled_model(), x, y, epochs=2)
    assert_same_run(fit(compiled_model(), x, y, epochs=2, callbacks=backup), straight)
    assert_same_run(fit(keras.saving.load_model(tmp_path / "model.keras"), x, y), straight)


@every_variant
def test_the_config_round_trips_to_our_class(variant):
    options = {"lazy": False, "tables": ["bias"], "use_locking": True, "seed": 3, "clipnorm": 2.0}
    optimizer = make(variant, **options)
    revived = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
    assert type(revived) is type(optimizer)
    assert revived.get_config() == optimizer.get_config()
    assert {**VARIANTS[variant], **options}.items() <= revived.get_config().items()


def test_a_model_that_was_never_trained(tmp_path):
    model = through_keras_file(compiled_model(), tmp_path)
    assert model.optimizer.built
    assert array(model.optimizer.iterations) == 0


def test_a_later_format_or_a_damaged_file(tmp_path):
    file, model = tmp_path / "model.weights.h5", compiled_model()
    model.optimizer.build(model.trainable_variables)
    model.save_weights(file)
    with h5py.File(file, "a") as saved:
        del saved["optimizer/vars/3"]
    with pytest.raises(ValueError, match=r"damaged file, which lacks numbers \[3\]"):
        model.load_weights(file)
    with h5py.File(file, "a") as saved:
        del saved["optimizer/vars/layout"]
        saved["optimizer/vars/layout"] = np.frombuffer(b'{"format": 2}', "uint8")
    with pytest.raises(ValueError, match="Upgrade"):
        model.load_weights(file)


def test_weights_saved_without_an_optimizer(tmp_path):
    bag_model(seed=5).save_weights(tmp_path / "model.weights.h5")
    model = compiled_model()
    with pytest.warns(UserWarning, match="holds no state"):
        model.load_weights(tmp_path / "model.weights.h5")
    assert_same_weights(model, bag_model(seed=5), 0)


def test_set_weights_sets_all_or_nothing(halfway):
    before = snapshot(*halfway.optimizer.variables)
    with pytest.raises(ValueError, match="one array for each"):
        halfway.optimizer.set_weights([value + 1 for value in before[:-1]])
    assert_same(before, halfway.optimizer.variables)


def test_loading_holds_one_array_at_a_time(halfway):
    saved, handed_out, most = {}, [], [0]
    halfway.optimizer.save_own_variables(saved)

    class Store(dict):
        def __getitem__(self, key):
            value = keras.ops.convert_to_numpy(saved[key])
            # Out of alignment, so that no framework adopts the memory in place of copying it.
            memory = np.empty(value.nbytes + 72, "uint8")
            start = 8 + -memory.ctypes.data % 64
            copy = memory[start : start + value.nbytes].view(value.dtype).reshape(value.shape)
            copy[...] = value
            handed_out.extend([weakref.ref(memory)] * (value.shape == (20, 4)))
            most[0] = max(most[0], sum(each() is not None for each in handed_out))
            return copy

    model = compiled_model()
    model.optimizer.build(model.trainable_variables)
    model.optimizer.load_own_variables(Store(saved))
    assert (len(handed_out), most) == (2, [1])
