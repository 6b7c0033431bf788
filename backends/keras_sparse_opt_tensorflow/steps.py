"""Training steps and look-ups that catch up on TensorFlow."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.runtime.guard import Deferred
from keras_sparse_opt.runtime.steps import Host, Steps
from keras_sparse_opt_tensorflow.graphs import current_notes, traces_of
from keras_sparse_opt_tensorflow.internals import (
    is_in_callback,
    is_saving,
    is_vectorized,
    with_gradient,
)


class TensorFlowSteps(Steps):
    def as_step(self, function: Callable[..., Any], host: Host) -> Callable[..., Any]:
        deferring = super().as_step(function, host)

        @functools.wraps(function)
        def step(*args: Any, **kwargs: Any) -> Any:
            if is_saving():  # a SavedModel holds no bookkeeping, so its step takes the whole pass
                return function(*args, **kwargs)
            if host.tables() and (notes := current_notes()):
                notes.needs_lock = True
                for table in host.tables():
                    notes.claim(table)
            return deferring(*args, **kwargs)

        return step

    def can_look_up(self, operands: Sequence[Tensor], in_step: bool, is_pending: bool) -> bool:
        is_plain = (
            not is_in_callback() if tf.executing_eagerly() else in_step and not is_vectorized()
        )
        return is_plain and super().can_look_up(operands, in_step, is_pending)

    def looking_up(self, table: Deferred) -> contextlib.AbstractContextManager[Any]:
        return (
            traces_of(table).between_steps() if tf.executing_eagerly() else contextlib.nullcontext()
        )

    def look_up(
        self, table: Variable, ids: Tensor, caught_up: Callable[[Tensor, Tensor], Tensor] | None
    ) -> Tensor:
        if isinstance(ids, tf.RaggedTensor):
            return ids.with_flat_values(self.look_up(table, ids.flat_values, caught_up))
        return super().look_up(table, ids, caught_up)

    def with_values(self, rows: Tensor, values: Tensor) -> Tensor:
        return with_gradient(values, [rows], lambda gradient: [gradient])
