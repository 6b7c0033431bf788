"""TensorFlow's own ways to read an attached model, and to train it."""

import functools
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

IDS = np.arange(18, dtype="int32").reshape(-1, 3)


@functools.cache
def concrete(model):
    """Traced once, so that later calls run no Python of the model's."""
    return tf.function(lambda ids: model(ids)).get_concrete_function(tf.constant(IDS))


def through_a_checkpoint(model):
    with tempfile.TemporaryDirectory() as folder:
        path = tf.train.Checkpoint(table=model.weights[0]).write(f"{folder}/a")
        return tf.train.load_variable(path, "table/.ATTRIBUTES/VARIABLE_VALUE")


def through_an_export(model):
    with tempfile.TemporaryDirectory() as folder:
        model.export(folder, verbose=False)
        graph = (Path(folder) / "saved_model.pb").read_bytes()
        assert not any(word in graph for word in (b"PyFunc", b"_stamp", b"_history"))
        loaded = tf.saved_model.load(folder)
    return loaded.serve(IDS)


READERS = {
    "concrete function": lambda model: concrete(model)(tf.constant(IDS)),
    "ragged": lambda model: model.layers[0](tf.ragged.constant([[1, 2, 3], [18]])).flat_values,
    "checkpoint file": through_a_checkpoint,
    "exported file": through_an_export,
}


def variable(model):
    return lambda own=model.weights[0].value: own.read_value()


def handle(model):
    own = model.weights[0].value.handle
    return lambda: tf.raw_ops.ReadVariableOp(resource=own, dtype=tf.float32)


def traced(model):
    function = tf.function(lambda: model(IDS)).get_concrete_function()
    return lambda: function()


def dataset(model):
    data = tf.data.Dataset.from_tensors(IDS).map(model.layers[0])
    return lambda: next(iter(data))


def archive(model):
    (own := keras.export.ExportArchive()).track(model)
    own.add_endpoint("serve", model.call, [tf.TensorSpec(IDS.shape, "int32")])

    def written():
        with tempfile.TemporaryDirectory() as folder:
            own.write_out(folder, verbose=False)
            loaded = tf.saved_model.load(folder)
        return loaded.serve(IDS)

    return written


# Each makes a function that reads later. With it goes the reason for which deferring then stops,
# or one for each of the two times at which the test makes it.
HELD = "traced before `kso.attach`, or other code, holds its handle"
HOLDERS = {
    "variable": (variable, ""),
    "handle": (handle, (HELD, "`handle` has been taken")),
    "concrete function": (traced, (HELD, "")),
    "dataset": (dataset, (HELD, "`tf.data` pipeline")),
    "archive": (archive, ""),
}


def custom_loop(model, batches, is_marked):
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.trainable_variables))

    step = tf.function(model.optimizer.training_step(step) if is_marked else step)
    for x, y in batches:
        step(x, y)
