"""Training steps and look-ups that catch up on TensorFlow."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.runtime.steps import Host, Steps
from keras_sparse_opt_tensorflow.internals import is_saving, is_vectorized


class TensorFlowSteps(Steps):
    def as_step(self, function: Callable[..., Any], host: Host) -> Callable[..., Any]:
        step = super().as_step(function, host)
        # A SavedModel holds neither stamps nor history, so a step in it takes the whole pass.
        return functools.wraps(function)(
            lambda *args, **kwargs: (function if is_saving() else step)(*args, **kwargs)
        )

    def can_look_up(self, ids: Tensor, in_step: bool) -> bool:
        is_plain = tf.executing_eagerly() or (in_step and not is_vectorized())
        return is_plain and super().can_look_up(ids, in_step)

    def look_up(
        self, table: Variable, ids: Tensor, caught_up: Callable[[Tensor, Tensor], Tensor] | None
    ) -> Tensor:
        if isinstance(ids, tf.RaggedTensor):
            return ids.with_flat_values(self.look_up(table, ids.flat_values, caught_up))
        return super().look_up(table, ids, caught_up)

    def with_values(self, rows: Tensor, values: Tensor) -> Tensor:
        return tf.grad_pass_through(lambda rows: values)(rows)
