"""Ctrl-C during anything that writes several variables leaves the model as before or as after."""

import signal
import threading

import keras
import numpy as np
import pytest

import keras_sparse_opt as kso
from helpers import BACKEND, array, assert_close
from keras_sparse_opt.core import interrupts
from keras_sparse_opt.runtime.backend import current_backend
from twins import adamw


@pytest.fixture(autouse=True)
def ctrl_c():
    """A process that was started in the background ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def new_model():
    table = kso.layers.DynamicEmbedding(4096, 2, embeddings_initializer="ones")
    model = keras.Sequential(
        [keras.Input((2,), dtype="int32"), table, keras.layers.Dense(1, kernel_initializer="ones")]
    )
    model.compile(adamw(), "mse")
    kso.attach(model)
    model.optimizer.build(model.trainable_variables)
    return model


def train(model, first):
    model.train_on_batch(kso.keys(np.arange(first, first + 8)), np.zeros((8, 1), "float32"))


def state_of(model):
    return [array(each) for each in (*model.weights, *model.optimizer.variables)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two models, and checkpoints of two states."""
    model, other, folder = new_model(), new_model(), tmp_path_factory.mktemp("run")
    checkpoints = kso.Checkpoints(model, folder)
    for first in (0, 8):
        train(model, first), checkpoints.save()
    kso.Checkpoints(other, folder).restore(1)
    return model, other, checkpoints


WRITES = {
    "evict": lambda model, other, checkpoints: kso.evict(model, 1),
    "restore": lambda model, other, checkpoints: checkpoints.restore(1),
    "warm_start": lambda model, other, checkpoints: kso.warm_start(model, other),
    "reset_rows": lambda model, *_: model.optimizer.reset_rows(model.weights[0], range(4096)),
    "set_weights": lambda model, other, _: model.optimizer.set_weights(state_of(other)[7:]),
    **({"a step": lambda model, *_: train(model, 0)} if BACKEND == "torch" else {}),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_signal_at_the_first_write_waits_for_the_last(name, runs, monkeypatch):
    model, _, checkpoints = runs
    checkpoints.restore(2)
    before, _, after = state_of(model), WRITES[name](*runs), state_of(model)
    assert sum(not np.array_equal(*pair) for pair in zip(before, after, strict=True)) > 1
    checkpoints.restore(2)
    own = current_backend()

    def interrupted(write):
        return lambda *given: (write(*given), signal.raise_signal(signal.SIGINT))[0]

    writers = {"scatter": own.rows, "assign": own.storage, "on_each": own.replicas}
    for method, part in {**writers, "increment": own.storage, "write": own.storage}.items():
        monkeypatch.setattr(part, method, interrupted(getattr(part, method)))
    with pytest.raises(KeyboardInterrupt):
        WRITES[name](*runs)
    monkeypatch.undo()
    for pair in zip(state_of(model), after, strict=True):
        assert_close(*pair, 1e-6)


@pytest.mark.only("torch")
def test_a_hold_that_gives_way_lets_a_second_signal_through_but_for_a_firm_one():
    reached = []
    with pytest.raises(KeyboardInterrupt), interrupts.held_back(gives_way=True):
        signal.raise_signal(signal.SIGINT)
        with interrupts.held_back():
            signal.raise_signal(signal.SIGINT), signal.raise_signal(signal.SIGINT)
            reached.append("the firm hold's end")
        reached.append("beyond")
    assert reached == ["the firm hold's end"]
    (thread := threading.Thread(target=interrupts.held_back()(reached.clear))).start()
    thread.join()
    assert reached == []
