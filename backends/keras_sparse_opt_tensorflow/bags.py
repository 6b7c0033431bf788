"""Pooled look-ups on TensorFlow."""

import dataclasses
from typing import Any

import tensorflow as tf

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.runtime.bags import MISPLACED, Bags, Entries, Reader
from keras_sparse_opt_tensorflow import broadcasts
from keras_sparse_opt_tensorflow.internals import is_vectorized


class TensorFlowBags(Bags):
    def entries(self, tensor: Tensor) -> Entries | None:
        if isinstance(tensor, tf.RaggedTensor):
            bags = tf.cast(tensor.value_rowids(), tf.int32)
            return Entries(tensor.flat_values, bags, tensor.nrows(tf.int32), bags)
        if isinstance(tensor, tf.SparseTensor):
            bags, size = tf.cast(tensor.indices[:, 0], tf.int32), tf.shape(tensor)[0]
            return Entries(tensor.values, bags, size, tensor.indices)
        return None

    def if_aligned(self, weights: Entries, ids: Entries) -> Tensor:
        if tf.executing_eagerly():
            return super().if_aligned(weights, ids)
        counts, places = (tf.size(each.values) for each in (weights, ids)), weights.places
        with tf.control_dependencies([tf.debugging.assert_equal(*counts, MISPLACED)]):
            is_aligned = tf.debugging.assert_equal(tf.identity(places), ids.places, MISPLACED)
        with tf.control_dependencies([is_aligned]):
            return tf.identity(weights.values)

    def pool(self, table: Variable, rows: Rows, read: Reader, is_stored: bool) -> Tensor:
        """The table's gradient has its repeats summed, as stock optimizers need.

        A graph drops that work if we capture the pooled rows behind it.
        """
        assert rows.pooling
        if is_vectorized():
            return self.plain_sums(table, rows)
        scope, weights = keras_internals.stateless_scope(), rows.pooling.weights
        matrix = tf.convert_to_tensor(table.value)
        shape, dtype = matrix.shape, matrix.dtype

        def backward(gradient: tf.Tensor) -> Any:
            own = dataclasses.replace(rows, values=tf.convert_to_tensor(gradient))
            summed = self.rows.merge(own, shape[0])
            ids, values = tf.identity(summed.ids), tf.identity(tf.cast(summed.values, dtype))
            broadcasts.note(ids, values, own)
            with keras_internals.back_in(scope):
                dots = [] if weights is None else [read("dot", own)]
            return None, tf.IndexedSlices(values, ids, tf.constant(shape.as_list())), *dots

        with_gradients = tf.custom_gradient(lambda sums, *others: (sums, backward))
        sums = tf.stop_gradient(read("sum", rows))
        return with_gradients(sums, matrix, *([] if weights is None else [weights]))
