"""Every reader of an attached table gets the dense rule's rows. No write leaves a step pending."""

import contextlib
import copy
import functools
import gc
import importlib
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from keras import layers, ops
from keras.callbacks import LambdaCallback

import keras_sparse_opt as kso
from helpers import (
    BACKEND,
    array,
    assert_close,
    assert_same_weights,
    bag_model,
    densely,
    fit,
    lines,
)
from twins import X, Y, adamw, attached, compiled, is_pending, steps, stock, twins

EVERY = np.arange(21).reshape(-1, 3).astype("int32") % 20
OWN = importlib.import_module(f"on_{BACKEND}.readers")


def in_a_thread(function):
    with ThreadPoolExecutor() as pool:
        return pool.submit(function).result()


def through_a_file(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_weights(path := Path(folder) / "a.weights.h5")
        (other := bag_model()).load_weights(path)
    return other.get_weights()[0]


def through_a_model_file(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder) / "a.keras")
        return keras.models.load_model(path, compile=False).get_weights()[0]


READERS = {
    "evaluate": lambda model: model.evaluate(EVERY, Y[:7], verbose=0),
    "predict": lambda model: model.predict(EVERY, verbose=0),
    "call": lambda model: model(EVERY),
    "layer": lambda model: model.layers[0](-EVERY),
    "get_weights": lambda model: model.get_weights()[0],
    "embeddings": lambda model: ops.take(model.layers[0].embeddings, EVERY, axis=0),
    "arithmetic": lambda model: model.weights[0] * 2,
    "numpy": lambda model: model.weights[0].numpy(),
    "value": lambda model: model.weights[0].value * 1,
    "state": lambda model: next(v for v in model.optimizer.variables if "velocity" in v.name),
    "weights file": through_a_file,
    "model file": through_a_model_file,
    "state tree": lambda model: keras.tree.flatten(
        model.get_state_tree("numpy_array")["trainable_variables"]
    )[-1],
    "another thread": lambda model: in_a_thread(lambda: model.get_weights()[0]),
    **OWN.READERS,
}


def read(name, model):
    return array(READERS[name](model))


def batches(count):
    starts = 2 * np.arange(count) % len(X)
    return [(X[start : start + 2], Y[start : start + 2]) for start in starts]


@pytest.fixture(scope="module")
def pair():
    return twins()


@pytest.mark.parametrize("name", READERS)
def test_after_train_on_batch(name, pair):
    ours, theirs = pair
    for _ in range(1 if "file" in name else 2):  # the second time, compiled readers don't trace
        for model in pair:
            for x, y in batches(3):
                model.train_on_batch(x, y)
        assert is_pending(ours)
        assert_close(read(name, ours), read(name, theirs), 1e-4)


@pytest.mark.parametrize("when", ["before attach", "while steps are pending"])
@pytest.mark.parametrize("name", OWN.HOLDERS)
def test_a_reader_that_was_made_earlier(name, when):
    """It is right, and if it reads unseen then the table stops deferring and says why."""
    hold, reason = OWN.HOLDERS[name]
    ours, _ = pair = compiled(), stock()
    if when != "before attach":
        kso.attach(ours)
        steps(pair, 2)
    readers = [hold(model) for model in pair]
    kso.attach(ours)
    for first in (2, 5):
        steps(pair, 3, first)
        assert_close(*(array(read()) for read in readers))
    line = lines(ours.optimizer)[0]
    reason = reason[when != "before attach"] if isinstance(reason, tuple) else reason
    assert line.idle_rows == ("stepped" if reason else "deferred")
    assert reason in line.reason


def test_after_the_heap_is_frozen():
    ours, theirs = compiled(), stock()
    ours.predict_on_batch(EVERY)
    gc.freeze()
    kso.attach(ours)
    steps([ours, theirs])
    assert is_pending(ours) or BACKEND == "tensorflow"  # where the old graph is never collected
    assert_close(ours.predict_on_batch(EVERY), theirs.predict_on_batch(EVERY))


@pytest.mark.only("tensorflow", "torch")  # JAX's `fit` gives a constraint no other variable's value
def test_another_variables_constraint():
    def model():
        class MeanOfTheTable(keras.constraints.Constraint):
            def __call__(self, bias):
                return bias * 0 + ops.mean(own.weights[0])

        own = bag_model()
        own.weights[2].constraint = MeanOfTheTable()
        return own

    ours, theirs = twins(model=model)
    assert_same_weights(fit(ours, X, Y), fit(theirs, X, Y))


def test_a_thread_that_reads_while_another_trains():
    """Weight decay counts the steps. Each row must show one from the time of the read."""
    model = attached(lambda: keras.optimizers.SGD(1.0, weight_decay=0.01), lambda: bag_model(5000))
    model.weights[0].assign(ops.ones((5000, 4)))
    x, y, done = np.zeros((2, 3), "int32"), np.zeros((2, 1), "float32"), []

    def train():
        for _ in range(100):
            done.append(model.train_on_batch(x, y))

    (thread := threading.Thread(target=train)).start()
    counts = set()
    while thread.is_alive():
        first = len(done)
        try:
            shown = np.round(np.log(model.weights[0].numpy()[1:]) / np.log(0.99), 2)
        except RuntimeError:
            assert BACKEND == "jax"  # a step has taken the array, as it does in stock Keras
            continue
        assert first <= shown.min() <= shown.max() <= len(done) + 1
        counts.add(first)
        time.sleep(0.001)
    assert len(counts) > 5
    assert_close(model.weights[0].numpy()[1:], 0.99**100)


def test_from_a_callback_in_the_middle_of_an_epoch_and_in_validation():
    names = [name for name in READERS if "file" not in name or name == "weights file"]

    def train(model):
        def look(batch, logs):
            if batch % 2:
                own = callback.model
                assert not isinstance(own.optimizer, kso.Optimizer) or is_pending(own)
                seen.append(read(names[batch // 2], own))

        seen, callback = [], LambdaCallback(on_train_batch_end=look)
        x, y = map(np.concatenate, zip(*batches(2 * len(names) + 1), strict=True))
        fit(model, x, y, 2, callbacks=[callback], validation_data=(EVERY, Y[:7]))
        return [*seen, np.array(model.history.history["val_loss"])]

    for ours, theirs in zip(*map(train, twins()), strict=True):
        assert_close(ours, theirs, 1e-4)


def test_after_an_exception_in_fit(pair):
    def fail(batch, logs):
        if batch == 3:
            raise KeyboardInterrupt

    for model in pair:
        with pytest.raises(KeyboardInterrupt):
            fit(model, X, Y, 2, callbacks=[LambdaCallback(on_train_batch_end=fail)])
    for name in ("predict", "get_weights", "state"):
        assert_close(*(read(name, model) for model in pair), 1e-4)


def test_restore_best_weights_leaves_no_movement_behind():
    def train(model):
        def worsen(epoch, logs):
            logs["score"] = epoch

        stop = keras.callbacks.EarlyStopping("score", 0, 1, mode="min", restore_best_weights=True)
        callbacks = [LambdaCallback(on_epoch_end=worsen), stop]
        best = fit(model, X, Y, epochs=5, callbacks=callbacks).get_weights()[0]
        np.testing.assert_array_equal(best, array(stop.best_weights[0]))
        return fit(model, X, Y)

    assert_same_weights(*map(train, twins()))


def test_swapping_the_average_in():
    def train(model):
        swap = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
        fit(model, X, Y, epochs=2, callbacks=[swap], validation_data=(EVERY, Y[:7]))
        return np.array(model.history.history["val_loss"])

    pair = twins(functools.partial(adamw, use_ema=True, ema_momentum=0.8))
    assert_close(*map(train, pair))
    assert_same_weights(*pair)


def test_any_order_of_steps_reads_writes_restores_and_exports(tmp_path, short_history, force):
    force("fused")
    pair = ours, theirs = twins()
    files = [tmp_path / f"{name}.weights.h5" for name in ("ours", "theirs")]
    exported = set()
    steps(pair, 1)
    start = [[array(v) for v in (*m.weights, *m.optimizer.variables)] for m in pair]

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            for model, values in zip(pair, start, strict=True):
                variables = (*model.weights, *model.optimizer.variables)
                for variable, value in reversed(list(zip(variables, values, strict=True))):
                    variable.assign(value)
            self.has_saved, self.trees = False, []

        @rule(ids=st.lists(st.integers(0, 19), min_size=6, max_size=6), count=st.integers(1, 5))
        def step(self, ids, count):
            x = np.array(ids, "int32").reshape(2, 3)
            for _ in range(count):
                assert_close(*(float(model.train_on_batch(x, Y[:2])) for model in pair), 1e-4)

        @rule(name=st.sampled_from([name for name in READERS if "file" not in name]))
        def look(self, name):
            assert_close(read(name, ours), read(name, theirs), 1e-4)

        @rule(value=st.sampled_from([-0.5, 0.25]), how=st.sampled_from(["set", "assign", "add"]))
        def write(self, value, how):
            table = np.full((20, 4), value, "float32")
            for layer in (model.layers[0] for model in pair):
                methods = {"assign": layer.embeddings.assign, "add": layer.embeddings.assign_add}
                methods[how](table) if how in methods else layer.set_weights([table])

        @rule(rate=st.sampled_from([0.0, 0.01, 0.1]))
        def change_the_rate(self, rate):
            for model in pair:
                model.optimizer.learning_rate = rate

        @rule(order=st.sampled_from([1, -1]), factor=st.sampled_from([0, 1]))
        def zero_or_rewind_the_state(self, order, factor):
            for model, values in zip(pair, start, strict=True):
                own = zip(model.optimizer.variables, values[len(model.weights) :], strict=True)
                for variable, value in list(own)[::order]:
                    variable.assign(factor * value)

        @rule()
        def take_or_set_a_state_tree(self):
            if self.trees:
                for model in pair:
                    model.set_state_tree(self.trees.pop(0))
            else:
                self.trees = [copy.deepcopy(m.get_state_tree("numpy_array")) for m in pair]

        @rule(ids=st.lists(st.integers(0, 19), min_size=2, max_size=3, unique=True))
        def reset_rows(self, ids):
            ours.optimizer.reset_rows(ours.weights[0], ids)
            for state in theirs.optimizer.variables[2:4]:
                state.assign(np.where(np.isin(range(20), ids)[:, None], 0, state.numpy()))

        @rule(name=st.sampled_from([name for name in READERS if "file" in name]))
        def export(self, name):
            if name not in exported:  # once each, as they take a second
                exported.add(name)
                assert_close(read(name, ours), read(name, theirs), 1e-4)

        @rule()
        def save_or_load(self):
            for model, file in zip(pair, files, strict=True):
                (model.load_weights if self.has_saved else model.save_weights)(file)
            self.has_saved = not self.has_saved

        def teardown(self):
            assert_same_weights(ours, theirs, 1e-4)

    runs = settings(max_examples=5 if BACKEND == "tensorflow" else 8, stateful_step_count=20)
    run_state_machine_as_test(Machine, settings=runs)
    gc.collect()  # an exported program shares the table's memory for as long as it lives
    steps([ours], 1)
    assert lines(ours.optimizer)[0].update == "rows"


# Models that read the table by themselves


class Reads(keras.Model):
    def __init__(self, before=None, after=None):
        super().__init__()
        self.table = layers.Embedding(20_000, 5, keras.initializers.RandomUniform(-1, 1, 1))
        self.before, self.after = before, after
        self(X)

    def call(self, ids):
        rows = self.table(ids)
        extra = self.before(self.table, ids, rows) if self.before else 0
        return ops.sum(rows, (1, 2))[:, None] + extra

    def compute_metrics(self, x, *args, **kwargs):
        logs = super().compute_metrics(x, *args, **kwargs)
        if self.after:
            self._loss_tracker.update_state(self.after(self.table), 1)
        return logs


def taken(table, ids, rows):
    return ops.sum(ops.take(table.embeddings * 1, ids + 1, axis=0), (1, 2))[:, None]


def tied(table, ids, rows):
    return ops.mean(ops.matmul(rows[:, 0], ops.transpose(table.embeddings)), 1, keepdims=True)


def unseen(table, *others):
    return ops.stop_gradient(ops.sum(table.embeddings[:20]))


@pytest.mark.parametrize(
    "reads",
    [
        *({"before": read} for read in (taken, tied, unseen)),
        # On JAX, Keras gives its metrics no weights.
        pytest.param({"after": unseen}, marks=pytest.mark.only("tensorflow", "torch")),
    ],
    ids=["take of a copy", "tied", "no gradient", "metric"],
)
def test_a_read_that_is_no_look_up_is_right_and_warns(reads):
    several = {"steps_per_execution": 3} if BACKEND != "torch" else {}
    ours, theirs = twins(model=lambda: Reads(**reads), **several)
    with pytest.warns(kso.DenseGradientWarning):
        fit(ours, X, Y)
    assert_same_weights(ours, fit(theirs, X, Y))
    assert_close(*(np.array(model.history.history["loss"]) for model in (ours, theirs)))
    assert lines(ours.optimizer)[0].update == "dense"


@pytest.mark.only("torch")
@pytest.mark.heavy
def test_such_a_read_under_torch_compile():
    import torch

    ours, theirs = twins(model=lambda: Reads(unseen))
    ours.jit_compile = True
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="eager"), pytest.warns(kso.DenseGradientWarning):
        fit(ours, X, Y)
    assert_same_weights(ours, fit(theirs, X, Y))


# Loops of one's own


@pytest.mark.parametrize("is_marked", [True, False])
def test_a_custom_loop(is_marked):
    ours, theirs = twins(model=lambda: bag_model(20_000, 5))
    for model in (ours, theirs):
        model.train_on_batch(X[:4], Y[:4])
    warns = pytest.warns(kso.DenseGradientWarning, match="training_step")
    with contextlib.nullcontext() if is_marked else warns:
        OWN.custom_loop(ours, batches(5), is_marked)
    assert lines(ours.optimizer)[0].update == ("rows" if is_marked else "dense")
    for x, y in batches(5):
        theirs.train_on_batch(x, y)
    assert_same_weights(ours, theirs)


@pytest.mark.only("tensorflow", "torch")
def test_a_table_that_sits_steps_out():
    def train(optimizer, is_attached):
        ids = keras.Input((3,), dtype="int32")
        tables = [layers.Embedding(20, 2, "ones") for _ in range(2)]
        model = keras.Model(ids, ops.sum(tables[0](ids) * tables[1](ids + 1), axis=(1, 2)))
        model.compile(optimizer, "mse")
        if is_attached:
            kso.attach(model)
        model.optimizer.build(model.trainable_variables)
        for step, (x, y) in enumerate(batches(8)):
            tables[0].trainable = step not in (2, 3)
            model.train_step((ops.array(x), ops.array(y)))
        return model

    assert_same_weights(train(adamw(), True), train(densely(adamw()), False))


def test_a_callback_that_reads_after_the_last_batch_of_a_stream():
    """On JAX, Keras then puts back the values that the catch-up has used up."""

    def train(model):
        reader = LambdaCallback(on_train_batch_end=lambda batch, logs: reader.model.get_weights())
        stream = ((X[i : i + 2], Y[i : i + 2]) for i in (0, 2, 4))
        model.fit(stream, shuffle=False, verbose=0, callbacks=[reader])
        return model

    assert_same_weights(*map(train, twins()))
