"""Rows on any TensorFlow device, through resource gather and scatter."""

from collections.abc import Iterable, Sequence

import tensorflow as tf

from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Pooling, Rows
from keras_sparse_opt.core.pooled import bags_of
from keras_sparse_opt.core.tensors import Variable, size_of
from keras_sparse_opt.runtime.row_access import RowAccess, is_inside
from keras_sparse_opt_tensorflow import ordering
from keras_sparse_opt_tensorflow.internals import has_kernel, is_deterministic, is_in_xla
from keras_sparse_opt_tensorflow.storage import device_type, owned_buffer, stop_copying, tf_variable

# So wherever it can, `scatter` writes by `InplaceUpdate` on a GPU.
_THROUGH_THE_HOST = Cause(
    "outside XLA, a GPU's scatter copies a whole variable to the host and back if it holds "
    "integers or op determinism is on, and this TensorFlow has no other op for its dtype",
    "Compile with `jit_compile=True`",
    "large",
)


class TensorFlowRows(RowAccess):
    """TensorFlow's row primitives. Outside XLA its ops raise for a bad id, so these filter."""

    def needs_static_shapes(self) -> bool:
        return is_in_xla()

    def merge(self, rows: Rows, size: int) -> Rows:
        if is_in_xla():  # its `unique` has a dynamic shape and loops over the ids one by one
            return super().merge(rows, size)
        # Ids outside the table become one that is listed first, and so get the place -1.
        ids = rows.ids if rows.inside else tf.where(is_inside(rows.ids, size), rows.ids, -1)
        ids, places = tf.unique(tf.pad(ids, [[1, 0]], constant_values=-1))
        ids, places = ids[1:], places[1:] - 1
        return Rows(ids, self.sum_rows(rows, places, tf.size(ids)), distinct=True, inside=True)

    def pool(self, matrix: tf.Tensor, ids: tf.Tensor, pooling: Pooling, dtype: str) -> tf.Tensor:
        """Pools by the fused ops, except under XLA, which lacks them, and on a GPU (no order)."""
        if matrix.dtype != dtype or is_in_xla() or tf.config.get_visible_devices("GPU"):
            return super().pool(matrix, ids, pooling, dtype)
        size = tf.shape(matrix, ids.dtype)[0]
        if pooling.is_single:  # the older `Select` takes whole rows, and so is the quicker
            rows = tf.gather(matrix, tf.clip_by_value(ids, 0, size - 1))
            rows = rows if pooling.weights is None else rows * pooling.weights[:, None]
            return tf.raw_ops.Select(condition=is_inside(ids, size), x=rows, y=tf.zeros_like(rows))
        kept = tf.where(is_inside(ids, size))[:, 0]
        bags, ids = tf.gather(bags_of(ids, pooling), kept), tf.gather(ids, kept)
        if pooling.bags is None and pooling.weights is None:
            sums = tf.sparse.segment_sum(matrix, ids, bags, num_segments=pooling.size)
        else:
            weights = pooling.weights
            weights = tf.ones_like(ids, dtype) if weights is None else tf.gather(weights, kept)
            places = tf.stack([tf.cast(bags, tf.int64), tf.cast(ids, tf.int64)], axis=1)
            shape = tf.stack([tf.cast(each, tf.int64) for each in (pooling.size, size)])
            sums = tf.sparse.sparse_dense_matmul(tf.SparseTensor(places, weights, shape), matrix)
        return tf.ensure_shape(sums, [tf.get_static_value(pooling.size), matrix.shape[1]])

    def sum_into(self, values: tf.Tensor, ids: tf.Tensor, size: int) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(values, tf.where(ids < size, ids, -1), size)

    def gather(self, variable: Variable, rows: Rows) -> tf.Tensor:
        ids = rows.ids if rows.inside else tf.clip_by_value(rows.ids, 0, variable.shape[0] - 1)
        if not isinstance(native := tf_variable(variable), tf.Variable):  # in a stateless scope
            return tf.gather(native, ids)
        # A read just after a gather copies the table. Only `stop_copying` orders them in a graph.
        stop_copying(variable)
        # The ids are ready early, and a gather while the forward pass holds the table copies it.
        with tf.control_dependencies([rows.values]):
            values = tf.raw_ops.ResourceGather(
                resource=native.handle, indices=wide(ids, native), dtype=native.dtype
            )
        stop_copying(variable)
        values.set_shape(ids.shape.concatenate(native.shape[1:]))
        return values

    def after(self, value: tf.Tensor, others: Sequence[tf.Tensor]) -> tf.Tensor:
        return ordering.after(value, others) if is_in_xla() else value

    def scatter(self, variable: Variable, rows: Rows, values: tf.Tensor) -> None:
        ids = rows.ids
        if not rows.inside and not is_in_xla():
            kept = tf.where(is_inside(ids, variable.shape[0]))[:, 0]
            ids, values = tf.gather(ids, kept), tf.gather(values, kept)
        if not isinstance(native := tf_variable(variable), tf.Variable):  # in a stateless scope
            variable.assign(tf.tensor_scatter_nd_update(native, ids[:, None], values))
        elif _is_on_a_bare_gpu(variable) and _has_inplace_update(variable):
            # The assignment copies nothing, and keeps this right should a runtime copy the buffer.
            with tf.control_dependencies([values]), tf.device(native.device):
                table = owned_buffer(variable)
                table = tf.raw_ops.InplaceUpdate(x=table, i=tf.cast(ids, tf.int32), v=values)
            self.storage.write(variable, table)
        else:
            tf.raw_ops.ResourceScatterUpdate(
                resource=native.handle, indices=wide(ids, native), updates=values
            )
            stop_copying(variable)

    def detour(self, variables: Iterable[Variable]) -> Cause | None:
        for variable in variables:
            scatters = _is_on_a_bare_gpu(variable) and not _has_inplace_update(variable)
            if scatters and (tf_variable(variable).dtype.is_integer or is_deterministic()):
                return _THROUGH_THE_HOST
        return None


def _is_on_a_bare_gpu(variable: Variable) -> bool:
    is_variable = isinstance(tf_variable(variable), tf.Variable)
    return is_variable and not is_in_xla() and device_type(variable) == "GPU"


def _has_inplace_update(variable: Variable) -> bool:
    fits = size_of(variable) < 2**31
    return fits and has_kernel("InplaceUpdate", "GPU", tf_variable(variable).dtype)


def wide(ids: tf.Tensor, variable: Variable) -> tf.Tensor:
    """A GPU's ops work out an element's offset in the ids' own dtype."""
    return tf.cast(ids, tf.int64) if size_of(variable) >= 2**31 else ids
