"""Next-item models: the mean of 8 items' vectors, against the same table with a bias."""

import time
from typing import Any
from unittest import mock

import keras
import numpy as np
from keras import layers, ops

import keras_sparse_opt as kso
from benchmarks.floor import KernelClock
from benchmarks.ids import draw_ids
from benchmarks.timing import MemoryWatch, Runner, race, repeating, serve
from benchmarks.workloads import Fit, Probe, attaching, with_leaves
from keras_sparse_opt.tables.table import Table

BATCH = NEGATIVES = 1024
WIDTH = 64


def _model(size: int, is_sampled: bool, is_frozen: bool) -> keras.Model:
    history, labels = keras.Input((8,), dtype="int32"), keras.Input((), dtype="int32")
    table = layers.Embedding(size, WIDTH)
    head = kso.layers.SampledSoftmax(size, NEGATIVES, table)
    hidden = layers.GlobalAveragePooling1D()(table(history))
    hidden = Probe()(hidden) if is_frozen else hidden
    if is_sampled:
        return keras.Model([history, labels], head(hidden, labels))
    losses = ops.sparse_categorical_crossentropy(labels, head.logits(hidden), from_logits=True)
    return keras.Model([history, labels], losses)


def _fit(optimizer: Any, size: int, is_sampled: bool = True) -> Fit:
    def draw(count: int) -> list[np.ndarray]:
        return [draw_ids(size, (count, 8)), draw_ids(size, count)]

    model = _model(size, is_sampled, optimizer is None)
    return Fit(model, optimizer, BATCH, draw, kso.layers.SampledSoftmax.loss)


def _frozen() -> Runner:
    """The tables don't train. On torch the backward pass still goes on as far as their rows."""
    fit, gather = _fit(None, 10**5), Table.gather
    if keras.backend.backend() != "torch":
        return fit
    leaves = mock.patch.object(Table, "gather", lambda *given: gather(*given).requires_grad_())
    return leaves(with_leaves(fit).__call__)


def _scores_alone() -> Fit:
    """Stock layers with the sampled step's three products and its softmax, and no look-up."""
    stack = [keras.Input((1,)), layers.Dense(WIDTH), layers.Dense(NEGATIVES)]

    def loss(labels: Any, scores: Any) -> Any:
        return ops.logsumexp(scores, axis=1) - scores[:, 0]

    draw = np.random.default_rng(0).random
    return Fit(keras.Sequential(stack), keras.optimizers.SGD(), BATCH, lambda n: draw((n, 1)), loss)


def _tensorflows(optimizer: Any, size: int) -> Runner:
    """A plain loop, with the sparse ops of TensorFlow 1's optimizers."""
    import tensorflow as tf

    table, bias = tf.Variable(tf.random.uniform((size, WIDTH))), tf.Variable(tf.zeros(size))

    @tf.function
    def step(history: Any, labels: Any) -> Any:
        with tf.GradientTape() as tape:
            hidden = tf.reduce_mean(tf.gather(table, history), axis=1)
            drawn = tf.random.uniform_candidate_sampler(labels, 1, NEGATIVES, True, size)
            given = table, bias, labels, hidden, NEGATIVES, size
            loss = tf.reduce_mean(tf.nn.sampled_softmax_loss(*given, sampled_values=drawn))
        gradients = tape.gradient(loss, [table, bias])
        optimizer.apply_gradients(zip(gradients, [table, bias], strict=True))
        return loss

    def batch() -> list[Any]:
        labels = draw_ids(size, (BATCH, 1)).astype("int64")
        return [tf.constant(draw_ids(size, (BATCH, 8))), tf.constant(labels)]

    return repeating(lambda given: float(step(*given)), batch)


def steps() -> dict[str, float]:
    runners: dict[str, Runner] = {"full": _fit(keras.optimizers.Adam(), 10**5, False)}
    for name, size in (("100k", 10**5), ("1M", 10**6)):
        runners[f"attached {name}"] = attaching(_fit(keras.optimizers.Adam(), size))
    clock = runners["attached 100k"] = KernelClock(runners["attached 100k"])
    runners |= {"lazy 100k": _fit(kso.Adagrad(), 10**5), "no table": _scores_alone()}
    runners["frozen"] = _frozen()
    if keras.backend.backend() == "tensorflow":
        from tensorflow.compat.v1 import train

        runners["sgd"] = _fit(kso.SGD(), 10**5)
        runners["their sgd"] = _tensorflows(train.GradientDescentOptimizer(0.01), 10**5)
        runners["their adagrad"] = _tensorflows(train.AdagradOptimizer(0.01), 10**5)
    return race(runners, rounds=6) | clock.times()


def all_classes() -> dict[str, float]:
    """The seconds and the megabytes that one batch takes at 1M classes."""
    head = kso.layers.SampledSoftmax(10**6, NEGATIVES)
    hidden, labels = keras.Input((WIDTH,)), keras.Input((), dtype="int32")
    batch = [np.random.default_rng(0).random((BATCH, WIDTH), "float32"), draw_ids(10**6, BATCH)]
    results = {}
    for name, output in {"loss": head(hidden, labels), "top_k": head.top_k(hidden, 10)}.items():
        model = keras.Model([hidden, labels], [output, labels + 0])
        with MemoryWatch() as memory:
            start = time.perf_counter()
            model.predict(batch, BATCH, verbose=0)
        results |= {name: time.perf_counter() - start, f"{name} memory": memory.peak / 1e6}
    return results


if __name__ == "__main__":
    serve(globals())
