"""TensorFlow's own ways to read an attached model, and to train it."""

import functools
import tempfile
from pathlib import Path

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


def custom_loop(model, batches, is_marked):
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.trainable_variables))

    step = tf.function(model.optimizer.training_step(step) if is_marked else step)
    for x, y in batches:
        step(x, y)
