"""Variables on JAX, whose values may be tracers, or sharded over a mesh."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.cpu import pages
from keras_sparse_opt.runtime.interface import Storage
from keras_sparse_opt_jax import guard


class JaxStorage(Storage):
    is_donated = True

    @property
    def flushes_denormals(self) -> bool:  # type: ignore[override]
        return jax.default_backend() == "cpu"

    def assign(self, variable: Variable, value: Any) -> None:
        with guard.accessing(variable):
            super().assign(variable, value)

    def constant(self, value: np.ndarray) -> Tensor:
        return value  # an array that was made during one trace can't be used in the next

    def host_value(self, tensor: Tensor) -> np.ndarray | None:
        if is_traced(tensor) or not (tensor.is_fully_addressable or tensor.is_fully_replicated):
            return None
        return np.asarray(tensor)

    def to_host(self, variable: Variable, rows: Any) -> np.ndarray:
        value = self.read(variable)
        if value.is_fully_replicated:
            return _rows_of(value.addressable_data(0), rows)
        ids = np.arange(*rows.indices(len(value))) if isinstance(rows, slice) else rows
        result = np.empty((len(ids), *value.shape[1:]), value.dtype)
        for shard in value.addressable_shards:  # XLA would first gather them all on each device
            first, last, _ = shard.index[0].indices(len(value))
            is_own = (ids >= first) & (ids < last)
            result[(is_own, *shard.index[1:])] = _rows_of(shard.data, ids[is_own] - first)
        return result

    def layout(self, variable: Variable, rank: int) -> Any:
        sharding = variable.value.sharding if not is_traced(variable.value) else None
        if not isinstance(sharding, NamedSharding):
            return None
        return NamedSharding(sharding.mesh, PartitionSpec(*tuple(sharding.spec)[:rank]))

    def tune_memory(self, variables: Sequence[Variable]) -> None:
        """The kernel asks for huge pages itself, but it doesn't run on a mesh."""
        if jax.default_backend() != "cpu" or jax.process_count() > 1 or not mesh_of(variables[0]):
            return
        values = [value for value in map(self.read, variables) if not is_traced(value)]
        shards = [shard.data for value in values for shard in value.addressable_shards]
        pages.enlarge((shard.unsafe_buffer_pointer(), shard.nbytes) for shard in shards)

    def is_current(self, variable: Variable) -> bool:
        value = keras_internals.stored_value(variable)
        return value is not None and not value.is_deleted()


def _rows_of(array: jax.Array, rows: Any) -> np.ndarray:
    """Returns some rows on the host. On the CPU, NumPy sees the array's own memory."""
    return np.asarray(array)[rows] if array.device.platform == "cpu" else np.asarray(array[rows])


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def mesh_of(variable: Variable) -> Any:
    """The mesh of several devices that the variable lives on, if there is one."""
    mesh = jax.typeof(variable.value).sharding.mesh
    if mesh.empty and (layout := keras_internals.stored_layout(variable)) is not None:
        mesh = getattr(layout, "backend_layout", layout).mesh
    return None if mesh.empty or mesh.size == 1 else mesh


def is_exporting() -> bool:
    """Nothing but the stack tells a trace that it is for another runtime."""
    return keras_internals.is_called_from("jax._src.export.", "jax.experimental.jax2tf", "jax2onnx")
