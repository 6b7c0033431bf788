"""Graphs read an attached table long after Python has traced them."""

import functools
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import keras_sparse_opt as kso
from helpers import array, assert_close, assert_same_weights, bag_model, fit, lines, stepper
from keras_sparse_opt.cpu import skeleton
from keras_sparse_opt.cpu.launch import Launch
from twins import X, Y, attached, is_pending, steps, twins


@pytest.mark.parametrize("reads_first", [True, False])
def test_one_graph_that_steps_and_reads_in_a_loop(reads_first):
    def run(model):
        @tf.function
        def loop(x, y):
            total = 0.0
            for i in tf.range(4):
                total += tf.reduce_sum(model(x)) if reads_first else 0.0
                model.train_step((tf.gather(x, [i]), tf.gather(y, [i])))
                total += 0.0 if reads_first else tf.reduce_sum(model(x))
            return total

        model.train_on_batch(X[:1], Y[:1])
        return array(loop(X, Y))

    ours, theirs = twins()
    assert_close(run(ours), run(theirs))
    assert_same_weights(ours, theirs)


def test_a_function_that_another_graph_calls_after_a_step():
    def run(model):
        steps([model], 1)
        serve = tf.function(lambda: model(X)).get_concrete_function()

        @tf.function
        def step_and_serve(x, y):
            model.train_step((x, y))
            return serve()

        return np.array([step_and_serve(X[i : i + 2], Y[:2]) for i in (2, 4, 6)])

    assert_close(*map(run, twins()))


def test_a_dataset_that_maps_the_layer():
    table = keras.layers.Embedding(5000, 16, "ones")
    model = keras.Sequential([keras.Input((), dtype="int32"), table])
    model.compile(keras.optimizers.SGD(1.0, 0.9), "mse")
    kso.attach(model)
    rows = tf.data.Dataset.from_tensors([200]).map(table)
    for ids in np.arange(255, -1, -1).reshape(4, 64):
        model.train_on_batch(ids, np.zeros((64, 16)))
    assert_close(next(iter(rows)), 0.993283, 1e-6)


def test_no_step_is_lost_to_a_dataset_that_gathers_meanwhile():
    variable, optimizer = keras.Variable("zeros", (20_000, 8), name="embeddings"), kso.SGD(1.0)
    step = stepper(optimizer, [variable])
    rows = tf.data.Dataset.range(20_000).repeat().map(lambda i: tf.gather(variable.value, i))
    gradient, is_done = kso.RowGradient(tf.constant([7]), -tf.ones((1, 8))), threading.Event()

    def gather():
        for _ in rows.batch(64):
            if is_done.is_set():
                return

    (thread := threading.Thread(target=gather)).start()
    for _ in range(1500):
        step([gradient])
    is_done.set()
    thread.join()
    assert lines(optimizer)[0].path == "fused"
    assert_close(variable.numpy()[7], 1500, 0)


def test_a_step_that_waits_for_a_reader_raises_and_does_not_hang():
    class Reads(keras.Sequential):
        def train_step(self, data):
            tf.py_function(lambda: self.weights[0].numpy().sum(), [], tf.float32)
            return super().train_step(data)

    model = attached(model=lambda: Reads([keras.Input((3,), dtype="int32"), *bag_model().layers]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="Pass the table to that function"):
        steps([model])


def test_a_frozen_graph_has_the_models_own_inputs():
    ours, theirs = pair = twins()
    steps(pair)
    function = tf.function(lambda x: ours(x)).get_concrete_function(tf.TensorSpec(X.shape, "int32"))
    frozen = convert_variables_to_constants_v2(function)
    assert len(frozen.inputs) == 1
    assert_close(frozen(tf.constant(X))[0], array(theirs(X)))


def test_a_concrete_step_from_before_a_change_raises():
    model = attached()
    steps([model], 1)
    batch = tf.constant(X), tf.constant(Y)
    step = tf.function(model.train_step).get_concrete_function(batch)
    model.optimizer.beta_1 = 0.5
    with pytest.raises(ValueError, match="Trace the step again"):
        step(batch)


def test_a_concrete_function_as_a_signature(tmp_path):
    ours, theirs = twins()
    ours.train_on_batch(X[:2], Y[:2])
    signature = tf.function(lambda x: ours(x)).get_concrete_function(
        tf.TensorSpec(X.shape, "int32")
    )
    ours.train_on_batch(X[2:4], Y[2:4])
    assert is_pending(ours)
    tf.saved_model.save(ours, tmp_path, signature)
    (served,) = tf.saved_model.load(tmp_path).signatures["serving_default"](tf.constant(X)).values()
    assert_close(array(served), array(fit(theirs, X[:4], Y[:4], 2)(X)))


@pytest.mark.parametrize("kind", ["ragged", "sparse"])
def test_ragged_and_sparse_ids(kind, force):
    force("fused")

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = keras.layers.Embedding(20, 4, keras.initializers.RandomUniform(seed=1))
            self(X)

        def call(self, ids):
            ids = tf.ragged.boolean_mask(ids, ids > 4)
            rows = self.table(ids if kind == "ragged" else ids.to_sparse())
            return tf.reduce_sum(tf.reduce_sum(rows, 1), 1, keepdims=True)

    ours, theirs = twins(model=Model)
    assert_same_weights(fit(ours, X, Y), fit(theirs, X, Y))
    assert lines(ours.optimizer)[0][1:3] == ("rows", "fused")


def test_an_id_outside_the_table_raises_as_in_keras(force):
    force("fused")
    for model in twins():
        model.train_on_batch(X[:2], Y[:2])
        with pytest.raises(tf.errors.InvalidArgumentError):
            model.train_on_batch(np.array([[1, 2, 20], [1, 2, 3]], "int32"), Y[:2])


@pytest.mark.parametrize("way", ["training_step", "train_step"])
def test_autograph_still_converts_a_step_of_ones_own(way, monkeypatch):
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")  # so that it raises, and doesn't warn

    def step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
            if loss > 0:
                loss *= 2
        self.optimizer.apply(tape.gradient(loss, self.trainable_variables))
        return {}

    def run(model):
        model.optimizer.build(model.trainable_variables)
        own = model.train_step
        if way == "training_step" and model is ours:
            own = model.optimizer.training_step(functools.partial(step, model))
        traced = tf.function(own)
        for start in (0, 2, 4):
            traced((X[start : start + 2], Y[start : start + 2]))

    Own = type("Own", (keras.Sequential,), {"train_step": step})
    ours, theirs = twins(model=lambda: Own([keras.Input((3,), dtype="int32"), *bag_model().layers]))
    run(ours), run(theirs)
    assert is_pending(ours)
    assert_same_weights(ours, theirs)


class Chained(keras.Model):
    """Three look-ups that need no other, and one that has to wait for the first."""

    def __init__(self, waits_for):
        super().__init__()
        start = keras.initializers.RandomUniform
        self.tables = [keras.layers.Embedding(20, 4, start(-1, 1, seed)) for seed in range(4)]
        self.waits_for = waits_for

    def build(self, shape):
        for table in self.tables:
            table.build(shape)

    def call(self, ids):
        rows = [table(ids[:, place]) for place, table in enumerate(self.tables[:3])]
        later = ids[:, 0]
        if self.waits_for == "its ids":
            later = later + tf.cast(rows[0][:, 0] > 100, "int32")
        elif self.waits_for == "the order of ops":
            tf.debugging.check_numerics(rows[0], "")
            later = later + tf.random.uniform((), 0, 1, "int32")
        return tf.reduce_sum(sum(rows) * self.tables[3](later), 1, keepdims=True)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("waits_for", "expected"), [(None, [4]), ("its ids", [1, 3]), ("the order of ops", [1, 3])]
)
def test_look_ups_share_one_call_of_the_kernel(waits_for, expected, force, monkeypatch):
    force("fused")
    ours, theirs = twins(model=lambda: Chained(waits_for))
    calls, real = [], Launch.on_arrays

    def count(launch, *arguments):
        calls.append(sum(part.mode == skeleton.LOOKS_UP for part in launch.plan.parts))
        real(launch, *arguments)

    steps([ours, theirs])
    monkeypatch.setattr(Launch, "on_arrays", count)
    steps([ours, theirs], 1, 3)
    assert sorted(filter(None, calls)) == expected
    assert_same_weights(ours, theirs)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[0, 20\). Received: 20"):
        ours.train_on_batch(np.array([[0, 1, 20]] * 2, "int32"), np.zeros((2, 1)))
