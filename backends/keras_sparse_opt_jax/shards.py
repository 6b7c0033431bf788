"""Reads and updates a table whose rows are sharded over a mesh, each shard on its own device.

Left alone, XLA would send every device the weights and the state of all the batch's rows. Here an
update sends nothing, and a read only its result, which for bags is already pooled.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.gradients import Gradient, Rows
from keras_sparse_opt.core.tensors import Variable, as_column
from keras_sparse_opt.runtime import tensor_engines
from keras_sparse_opt.runtime.engine import Read
from keras_sparse_opt.runtime.interface import Storage
from keras_sparse_opt.runtime.row_access import RowAccess, is_inside
from keras_sparse_opt_jax.rows import JaxRows
from keras_sparse_opt_jax.storage import is_traced


def by_rows(table: Variable, batch: Gradient) -> NamedSharding | None:
    """Returns the table's sharding, if the batch has some rows and those alone are sharded."""
    layout = keras_internals.stored_layout(table)
    sharding = getattr(layout, "backend_layout", layout)
    if not (isinstance(sharding, NamedSharding) and isinstance(batch, Rows)):
        return None
    spec, (rows, *row) = sharding.spec, sharding.shard_shape(table.shape)
    is_split = rows < table.shape[0] and row == list(table.shape[1:])
    is_auto = sharding.mesh.are_all_axes_auto and is_traced(table.value)
    return NamedSharding(sharding.mesh, PartitionSpec(spec[0])) if is_split and is_auto else None


class _Shard(JaxRows):
    """One device's rows of some variables, under their ids in the whole table."""

    def __init__(self, storage: Storage, arrays: dict[int, jax.Array], first: jax.Array) -> None:
        self.storage, self.arrays, self.first = storage, arrays, first

    def gather(self, variable: Variable, rows: Rows) -> jax.Array:
        at = self.arrays[id(variable)].at[rows.ids - self.first]
        return at.get(mode="clip", wrap_negative_indices=False)

    def scatter(self, variable: Variable, rows: Rows, values: jax.Array) -> None:
        at = self.arrays[id(variable)].at[rows.ids - self.first]
        self.arrays[id(variable)] = at.set(values, mode="drop", wrap_negative_indices=False)


def write(
    storage: Storage,
    variables: Sequence[Variable],
    sharding: NamedSharding,
    function: Callable[[RowAccess], None],
) -> None:
    """Calls a function that gathers and scatters distinct rows of the variables, in each shard."""

    def on_shard(shard: _Shard) -> list[jax.Array]:
        function(shard)
        return list(shard.arrays.values())

    tables = _on_each(on_shard, storage, variables, sharding, sharding.spec)
    for variable, table in zip(variables, tables, strict=True):
        storage.write(variable, table)


def read(storage: Storage, work: Read, sharding: NamedSharding) -> jax.Array:
    """Adds up the shards' results. A look-up gives zeros for an id outside the table."""
    table, ids = work.variables[0], work.batch.ids
    ids = jnp.where(ids < 0, ids + table.shape[0], ids) if work.kind == "look_up" else ids

    def on_shard(shard: _Shard) -> jax.Array:
        is_local = is_inside(ids - shard.first, len(shard.arrays[id(table)]))
        rows = dataclasses.replace(work.batch, ids=jnp.where(is_local, ids, table.shape[0]))
        found = shard.gather(table, rows)
        if work.formula.deferred:
            found = tensor_engines.caught_up(shard, work, rows.ids, found)
        if work.kind == "look_up":
            share = jnp.where(as_column(is_local, found.ndim), found, 0)
        else:
            share = tensor_engines.reduced(shard, dataclasses.replace(work, batch=rows), found)
        # XLA's compiler for the CPU crashes on this sum in 16 bits.
        return jax.lax.psum(share.astype(work.formula.dtype), sharding.spec[0]).astype(share.dtype)

    return _on_each(
        on_shard, storage, work.variables, sharding, PartitionSpec(), work.kind == "look_up"
    )


def _on_each(
    function: Callable[[_Shard], Any],
    storage: Storage,
    variables: Sequence[Variable],
    sharding: NamedSharding,
    result: PartitionSpec,
    is_look_up: bool = False,
) -> Any:
    """Calls a function on each shard, with the whole batch, except that XLA may split a look-up.

    If it split bags over the mesh's other axes, it would send their rows before they are pooled.
    """
    size = variables[0].shape[0]
    axes = set(jax.tree.leaves(sharding.spec[0]) if is_look_up else sharding.mesh.axis_names)
    firsts = jnp.arange(0, size, sharding.shard_shape((size,))[0], "int32")

    def on_shard(first: jax.Array, *arrays: jax.Array) -> Any:
        by_variable = dict(zip(map(id, variables), arrays, strict=True))
        return function(_Shard(storage, by_variable, first[0]))

    options: Any = {"mesh": sharding.mesh, "axis_names": axes, "check_vma": False}
    mapped = jax.shard_map(on_shard, in_specs=sharding.spec, out_specs=result, **options)
    return mapped(firsts, *(variable.value for variable in variables))
