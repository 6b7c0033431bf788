"""Graphs read a lagging table long after Python has traced them."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_sparse_opt as kso
from helpers import array, assert_close, assert_same_weights, fit, lines
from twins import X, Y, is_pending, stock, twins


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


def test_a_function_that_was_traced_before_attach():
    ours, theirs = stock(), stock()
    serve = tf.function(lambda x: ours(x))
    serve(X)
    kso.attach(ours)
    for model in (ours, theirs):
        for start in (0, 2):
            model.train_on_batch(X[start : start + 2], Y[:2])
    assert is_pending(ours)
    assert_close(array(serve(X)), array(theirs(X)))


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
