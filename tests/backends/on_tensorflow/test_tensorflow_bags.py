"""`EmbeddingBag`'s derivatives on TensorFlow, against plain ops."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_sparse_opt as kso
from helpers import array, assert_close, bag_data, bag_model

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.normal(size=(7, 4)).astype("float32")
IDS = tf.constant([[1, 1, 6], [0, 2, -1], [3, 9, 4]])
WEIGHTS = tf.constant(RANDOM.uniform(0.5, 2, (3, 3)), tf.float32)

in_both_modes = pytest.mark.parametrize("mode", [lambda f: f, tf.function], ids=["eager", "graph"])


class Plain(keras.layers.Embedding):
    def call(self, ids, weights):
        weights = tf.where((ids >= 0) & (ids < 7), weights, 0.0)
        return tf.reduce_sum(tf.gather(self.embeddings, ids % 7) * weights[..., None], axis=1)


def assert_as_plain_ops(function):
    layers = kso.layers.EmbeddingBag(7, 4, "sum", weights=TABLE), Plain(7, 4, weights=TABLE)
    for ours, theirs in zip(*map(function, layers), strict=True):
        assert_close(tf.convert_to_tensor(ours), array(tf.convert_to_tensor(theirs)), 1e-4)


@in_both_modes
def test_the_weights_gradient_uses_the_rows_that_were_summed(mode, path):
    def gradient(layer):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(weights := tf.identity(WEIGHTS))
            total = tf.reduce_sum(layer(IDS, weights) ** 2)
        layer.embeddings.assign(layer.embeddings * 3)
        return tape.gradient(total, [weights])

    assert_as_plain_ops(lambda layer: mode(gradient)(layer))


@in_both_modes
def test_a_gradient_penalty(mode):
    def gradients(layer):
        with tf.GradientTape() as outer:
            outer.watch(weights := tf.identity(WEIGHTS))
            with tf.GradientTape() as inner:
                inner.watch(weights)
                total = tf.reduce_sum(tf.sin(layer(IDS, weights)))
            first = inner.gradient(total, [weights, layer.embeddings])
            penalty = sum(tf.reduce_sum(tf.convert_to_tensor(each) ** 2) for each in first)
        return outer.gradient(penalty, [weights, layer.embeddings])

    assert_as_plain_ops(lambda layer: mode(gradients)(layer))


def test_vectorized_map_over_a_function_that_was_traced_earlier():
    def gradient(layer):
        one = tf.function(lambda pair: layer(pair[0][None], pair[1][None])[0])
        one((IDS[0], WEIGHTS[0]))
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(tf.vectorized_map(one, (IDS, WEIGHTS)) ** 2)
        return tape.gradient(total, [layer.embeddings])

    assert_as_plain_ops(gradient)


def test_under_xla_weights_in_other_places_give_nan():
    layer = kso.layers.EmbeddingBag(7, 4, weights=TABLE)

    @tf.function(jit_compile=True)
    def sums(places):
        ids = tf.SparseTensor([[0, 0], [0, 1], [1, 0]], [1, 2, 3], [2, 2])
        return layer(ids, tf.SparseTensor(places, tf.ones(3), [2, 2]))

    assert np.isfinite(sums(tf.constant([[0, 0], [0, 1], [1, 0]], tf.int64))).all()
    assert np.isnan(sums(tf.constant([[0, 0], [1, 0], [1, 1]], tf.int64))).all()


def test_under_xla_no_id_outside_the_table_is_in_the_gradient():
    def gradient(layer):
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(layer(IDS, WEIGHTS) ** 2)
        slices = tape.gradient(total, layer.embeddings)
        return [tf.reduce_max(slices.indices), tf.convert_to_tensor(slices)]

    assert_as_plain_ops(lambda layer: tf.function(gradient, jit_compile=True)(layer))


def test_forward_mode():
    def tangent(layer):
        with tf.autodiff.ForwardAccumulator(weights := tf.identity(WEIGHTS), WEIGHTS) as forward:
            sums = layer(IDS, weights)
        return [forward.jvp(sums)]

    assert_as_plain_ops(tangent)


def test_a_training_graph_calls_the_kernel_for_its_sums_and_for_its_update(force):
    force("fused")
    model = bag_model(pooled=True)
    model.compile(kso.Adagrad(), "mse")
    model.optimizer.build(model.trainable_variables)
    graph = tf.function(model.train_step).get_concrete_function(bag_data(4)).graph
    assert sum(op.type.startswith("PyFunc") for op in graph.get_operations()) == 2


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_collections_short_cut_lets_no_id_reach_a_neighbour(dtype):
    layer = kso.layers.EmbeddingCollection([2, 3], 1, "sum", weights=10.0 ** np.arange(5)[:, None])

    @tf.function(input_signature=[tf.TensorSpec((None, 2, 2), dtype)])
    def step(ids):
        with tf.GradientTape() as tape:
            sums = layer(ids)
        return sums[..., 0], tf.convert_to_tensor(tape.gradient(sums, layer.weights[0]))[:, 0]

    assert "StatelessIf" in {op.type for op in step.get_concrete_function().graph.get_operations()}
    for ids, sums, counts in [
        ([[[0, 1], [2, 2]]], [[11, 20_000]], [1, 1, 0, 0, 2]),
        ([[[2, 1], [2, 0]]], [[10, 10_100]], [0, 1, 1, 0, 1]),
        ([[[0, 0], [-1, 1]]], [[2, 1000]], [2, 0, 0, 1, 0]),
        (np.zeros((0, 2, 2)), [], [0] * 5),
    ]:
        assert [each.numpy().tolist() for each in step(np.array(ids, dtype))] == [sums, counts]
