"""Training steps and look-ups that catch up on TensorFlow."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.runtime.guard import Deferred
from keras_sparse_opt.runtime.patches import Patches
from keras_sparse_opt.runtime.steps import Host, Step, Steps, Tables, opened
from keras_sparse_opt_tensorflow.graphs import current_notes, traces_of
from keras_sparse_opt_tensorflow.internals import (
    as_autograph_would,
    is_in_callback,
    is_saving,
    is_vectorized,
    skipped_by_autograph,
    with_gradient,
)


class TensorFlowSteps(Steps):
    smallest_table = 2**18

    @tf.autograph.experimental.do_not_convert
    def as_step(self, function: Callable[..., Any], host: Host) -> Callable[..., Any]:
        converted = as_autograph_would(function)
        deferring = super().as_step(converted, host)

        @functools.wraps(function)
        def step(*args: Any, **kwargs: Any) -> Any:
            if is_saving():  # a SavedModel holds no bookkeeping, so its step takes the whole pass
                return converted(*args, **kwargs)
            if host.tables() and (notes := current_notes()):
                notes.needs_lock = True
                for table in host.tables():
                    notes.claim(table)
            return deferring(*args, **kwargs)

        return skipped_by_autograph(step)

    def patch_inference(self, model: keras.Model, tables: Tables, patches: Patches) -> None:
        def make(name: str, method: Callable[..., Any], force: bool = False) -> Any:
            if force or getattr(model, name) is None:
                functions = [(method(force=True), getattr(model, name))[1] for _ in range(2)]
                setattr(model, name, _Inference(tables, *functions))
            return getattr(model, name)

        for name in ("test_function", "predict_function"):
            patches.wrap(model, f"make_{name}", functools.partial(make, name))

    def can_look_up(self, operands: Sequence[Tensor], in_step: bool, is_pending: bool) -> bool:
        is_plain = (
            not is_in_callback() if tf.executing_eagerly() else in_step and not is_vectorized()
        )
        return is_plain and super().can_look_up(operands, in_step, is_pending)

    def looking_up(self, table: Deferred) -> contextlib.AbstractContextManager[Any]:
        if (notes := current_notes()) is None:
            return traces_of(table).between_steps()
        notes.looks_up[table], notes.needs_lock = None, True
        return contextlib.nullcontext()

    def look_up(
        self, table: Variable, ids: Tensor, caught_up: Callable[[Tensor, Tensor], Tensor] | None
    ) -> Tensor:
        if isinstance(ids, tf.RaggedTensor):
            return ids.with_flat_values(self.look_up(table, ids.flat_values, caught_up))
        return super().look_up(table, ids, caught_up)

    def matrix_of(self, table: Variable) -> Tensor:
        """A gather from the variable itself would make each later read copy it."""
        return tf.convert_to_tensor(table.value)

    def with_values(self, rows: Tensor, values: Tensor) -> Tensor:
        return with_gradient(values, [rows], lambda gradient: [gradient])


class _Inference:
    """Runs Keras's compiled function, or while steps are pending a twin that catches up."""

    def __init__(self, tables: Tables, plain: Any, catching_up: Any) -> None:
        self.tables, self.plain, self.catching_up = tables, plain, catching_up

    def __getattr__(self, name: str) -> Any:
        return getattr(self.plain, name)

    def __call__(self, *args: Any) -> Any:
        tables = self.tables()
        if not (tf.executing_eagerly() and any(table.is_pending for table in tables)):
            return self.plain(*args)
        with opened(Step(tables, trains=False)):
            return self.catching_up(*args)
