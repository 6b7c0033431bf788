"""Pooled look-ups on TensorFlow."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.tensors import Tensor, Variable, compute_dtype, dtype_of
from keras_sparse_opt.runtime.bags import MISPLACED, Alarm, Bags, Entries, Reader
from keras_sparse_opt.runtime.engine import ReadKind
from keras_sparse_opt_tensorflow import capture, internals
from keras_sparse_opt_tensorflow.graphs import current_notes
from keras_sparse_opt_tensorflow.internals import is_in_xla, untaped, with_gradient

_PERIOD = 32  # in calls of a graph
_DROPPED = (
    "Expected the gradient of an `EmbeddingBag`. Received: a copy of its ops that lacks it, as "
    "`tf.vectorized_map` makes of a function that was traced earlier. Give it a new function."
)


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
            values = tf.identity(weights.values)
        # XLA drops assertions.
        return (
            tf.where(tf.reduce_all(places == ids.places), values, math.nan)
            if is_in_xla()
            else values
        )

    def shifted(
        self, ids: Tensor, first: Tensor, sizes: tuple[int, ...], checked: Callable[[], Tensor]
    ) -> Tensor:
        """A CPU makes a pass over the ids for each op of the check, so a branch is quicker."""
        is_bare = not (tf.executing_eagerly() or is_in_xla() or self.needs_plain_ops())
        if not (is_bare and ids.shape[-1] and sizes[1:]) or tf.config.get_visible_devices("GPU"):
            return super().shifted(ids, first, sizes, checked)
        bag = ids.shape[-1]
        flat = tf.reshape(ids, (-1, len(sizes) * bag))  # which is the quicker to broadcast against
        fit = tf.reduce_all(tf.reduce_max(flat, 0) < np.repeat(sizes, bag))

        def added() -> tf.Tensor:
            rows = tf.cast(flat + tf.repeat(first, bag), tf.int32)
            return tf.reshape(rows, (-1, len(sizes), bag))

        return tf.cond(fit & (tf.reduce_min(flat) >= 0), added, checked)

    def after_check(self, value: Tensor, tensor: Tensor, alarm: Alarm) -> Tensor:
        if (notes := current_notes()) is None:
            return super().after_check(value, tensor, alarm)
        if internals.is_in_keras_trainer() and not tf.distribute.has_strategy():
            notes.after_call.add(_Watcher(tensor, alarm))
        return value

    def on_gradient(self, value: Tensor, callback: Callable[[], None]) -> Tensor:
        def backward(gradient: tf.Tensor) -> list[tf.Tensor]:
            callback()
            return [gradient]

        return with_gradient(value, [value], backward)

    def needs_plain_ops(self) -> bool:
        is_for_here = (
            tf.executing_eagerly() or internals.is_under_a_tape() or internals.is_in_keras_trainer()
        )
        return not is_for_here or internals.is_saving() or internals.is_vectorized()

    def pool(
        self, table: Variable, rows: Rows, read: Reader, others: Sequence[Variable] = ()
    ) -> Tensor:
        """The table's gradient has its repeats summed, as stock optimizers need.

        A graph drops that work if we capture the pooled rows behind it.
        """
        assert rows.pooling
        matrix, pooling = tf.convert_to_tensor(table.value), rows.pooling
        if internals.is_vectorized():
            return self.plain_sums(matrix, rows, compute_dtype(table))
        # The weights' gradient needs the rows that were summed, however they have changed since.
        kept = (
            []
            if pooling.weights is None
            else [(table, matrix), *((v, tf.convert_to_tensor(v.value)) for v in others)]
        )

        def result(kind: ReadKind, batch: Rows, is_first: bool = False) -> tf.Tensor:
            with contextlib.nullcontext() if is_first else keras.StatelessScope(kept), untaped():
                return tf.raw_ops.PreventGradient(input=read(kind, batch), message=_DROPPED)

        def at(values: Tensor, weights: Tensor) -> Rows:
            return dataclasses.replace(
                rows, values=values, pooling=pooling._replace(weights=weights)
            )

        def sums(value: tf.Tensor, matrix: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor:
            if weights is None:
                return with_gradient(value, [matrix], lambda g: [self._slices(at(g, None), table)])
            return with_gradient(
                value,
                [matrix, weights],
                lambda g: [self._slices(at(g, weights), table), dots(matrix, g)],
            )

        def dots(matrix: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
            def backward(weights: tf.Tensor) -> list[Any]:
                value = result("sum", at(None, weights))
                return [self._slices(at(gradient, weights), table), sums(value, matrix, weights)]

            return with_gradient(result("dot", at(gradient, None)), [matrix, gradient], backward)

        if others or not self.needs_plain_ops():
            return sums(result("sum", rows, is_first=True), matrix, pooling.weights)
        return sums(self.plain_sums(matrix, rows, compute_dtype(table)), matrix, pooling.weights)

    def _slices(self, rows: Rows, table: Variable) -> tf.IndexedSlices:
        size, summed = table.shape[0], self.rows.merge(rows, table.shape[0])
        ids = summed.ids
        if not summed.inside:  # XLA pads with zeros, at an id that must be in the table
            ids = tf.where(
                ids < size, ids, tf.reduce_min(tf.pad(ids, [[0, 1]], constant_values=size)) % size
            )
        ids, values = tf.identity(ids), tf.identity(tf.cast(summed.values, dtype_of(table)))
        capture.note(ids, values, rows)
        return tf.IndexedSlices(values, ids, tf.constant(table.shape.as_list()))


class _Watcher:
    """Lets a graph's layer warn after a call, by way of a variable. XLA can't call Python.

    A few ops, or a read of the variable, would show in a small step. So the graph only keeps the
    tensor, unless XLA fuses its check, and a long run looks at it now and then.
    """

    def __init__(self, tensor: tf.Tensor, alarm: Alarm) -> None:
        self.alarm, self.calls, self.is_checked = alarm, itertools.count(), is_in_xla()
        kept = tf.cast(alarm.is_due(tensor), tf.int64) if self.is_checked else tensor
        self.variable = internals.scratch_variable(kept.dtype)
        self.variable.assign(kept, read_value=False)

    def __call__(self) -> None:
        if (count := next(self.calls)) < _PERIOD or count % _PERIOD == 0:
            kept = np.asarray(self.variable.numpy())
            if kept if self.is_checked else self.alarm.is_due(kept):
                self.alarm.warn()
