"""Training steps and look-ups that catch up on JAX."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras

from keras_sparse_opt.core.tensors import Tensor, Variable, as_column
from keras_sparse_opt.runtime.guard import Deferred
from keras_sparse_opt.runtime.steps import Host, Steps, current_step
from keras_sparse_opt_jax import loops, trainer
from keras_sparse_opt_jax.guard import carried
from keras_sparse_opt_jax.storage import is_traced
from keras_sparse_opt_jax.tracing import LOOK_UP, SAME_TABLE


class JaxSteps(Steps):
    smallest_table = 2**20
    caught_up = staticmethod(loops.caught_up)
    patch_trainer = staticmethod(trainer.patch_trainer)
    patch_inference = staticmethod(trainer.patch_inference)

    def as_step(self, function: Callable[..., Any], host: Host) -> Callable[..., Any]:
        @functools.wraps(function)
        def step(weights: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
            return loops.run_step(
                lambda *values: function(*values, *args, **kwargs), host, weights, state
            )

        return step

    def carries(self, table: Deferred) -> bool:
        return table in carried.get()

    def can_look_up(self, operands: Sequence[Tensor], in_step: bool, is_pending: bool) -> bool:
        """Outside a step, the table might change before a traced look-up's backward pass."""
        is_eager = not any(map(is_traced, operands))
        return in_step or (is_eager and super().can_look_up(operands, in_step, is_pending))

    def looking_up(self, table: Deferred) -> contextlib.AbstractContextManager[Any]:
        return jax.named_scope(LOOK_UP)

    def note_look_up(self, table: Variable) -> None:
        if values := current_step.get().values:
            with jax.named_scope(SAME_TABLE):
                jax.lax.eq(table.value, keras.StatelessScope(values).get_current_value(table))

    def scope_of_step(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        values = current_step.get().values
        return functools.partial(keras.StatelessScope, values) if values else contextlib.nullcontext

    def look_up(
        self, table: Variable, ids: Tensor, caught_up: Callable[[Tensor, Tensor], Tensor] | None
    ) -> Tensor:
        if not current_step.get().values:
            return super().look_up(table, ids, caught_up)

        def in_scope(ids: Tensor, rows: Tensor) -> Tensor:
            assert caught_up
            with self.scope_of_step()():
                is_inside = (ids >= -table.shape[0]) & (ids < table.shape[0])
                return jnp.where(as_column(is_inside, rows.ndim), caught_up(ids, rows), jnp.nan)

        self.note_look_up(table)
        return super().look_up(table, ids, caught_up and in_scope)

    def with_values(self, rows: Tensor, values: Tensor) -> Tensor:
        return _with_values(rows, values)


@jax.custom_jvp
def _with_values(rows: jax.Array, values: jax.Array) -> jax.Array:
    """Swaps in the kernel's rows, which leaves the plain look-up as dead code."""
    return values


_with_values.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
