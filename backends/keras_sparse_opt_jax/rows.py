"""Rows on any JAX device, at static sizes."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.pooled import unpooled
from keras_sparse_opt.core.tensors import Variable, as_column
from keras_sparse_opt.runtime.row_access import RowAccess, is_inside
from keras_sparse_opt_jax import ordering


class JaxRows(RowAccess):
    def needs_static_shapes(self) -> bool:
        return True

    def merge(self, rows: Rows, size: int) -> Rows:
        ids, values = jnp.where(is_inside(rows.ids, size), rows.ids, size), unpooled(rows).values
        if len(ids) < 2:
            # XLA turns a lone id into slices, and then copies the table to keep their order.
            ids = jnp.pad(ids, (0, 2 - len(ids)), constant_values=size)
            values = jnp.pad(values, [(0, 2 - len(values))] + [(0, 0)] * (values.ndim - 1))
        # Each sum lands at its id's first place in the sorted ids. This beats an argsort 3 to 1.
        ordered = jnp.sort(ids)
        # On an accelerator each trip of a loop is several launches, and the unrolled search is one.
        places = jax.lax.platform_dependent(
            ordered,
            ids,
            cpu=jnp.searchsorted,
            default=functools.partial(jnp.searchsorted, method="scan_unrolled"),
        )
        sums = self.sum_into(values, places, len(ids))
        keep = (ordered != jnp.roll(ordered, 1)).at[0].set(True) & (ordered < size)
        sums = jnp.where(as_column(keep, sums.ndim), sums, 0)
        return Rows(jnp.where(keep, ordered, size), sums, distinct=True)

    def sum_into(self, values: jax.Array, ids: jax.Array, size: int) -> jax.Array:
        return jax.ops.segment_sum(values, ids, size, mode="drop")

    def divided(self, ids: jax.Array, divisor: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        """`//` and `%` both take a remainder, which ONNX's converter can't of a batch."""
        quotients = jax.lax.div(ids, jnp.asarray(divisor, ids.dtype))
        return quotients, ids - quotients * divisor

    def gather(self, variable: Variable, rows: Rows) -> jax.Array:
        return (
            self.storage.read(variable).at[rows.ids].get(mode="clip", wrap_negative_indices=False)
        )

    def after(self, value: jax.Array, others: Sequence[jax.Array]) -> jax.Array:
        return ordering.after(value, others)

    def scatter(self, variable: Variable, rows: Rows, values: jax.Array) -> None:
        at = self.storage.read(variable).at[rows.ids]
        self.storage.write(variable, at.set(values, mode="drop", wrap_negative_indices=False))
