"""Spreads a sharded layer's rows over a mesh, and tells which of them a process has."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.keras_internals import stored_layout, stored_value
from keras_sparse_opt.core.shards import Shard, shard_of, whole_shape
from keras_sparse_opt.core.tensors import Tensor, Variable, path_of
from keras_sparse_opt.runtime.row_access import RowAccess
from keras_sparse_opt.runtime.shards import Placement, Shards
from keras_sparse_opt_jax import shards


class JaxShards(Shards):
    def placement(self, size: int, block: int) -> Placement | None:
        """JAX wants equal shards, so rows are added at the end."""
        spread = keras.distribution.distribution()
        if spread is None or (mesh := spread.device_mesh.backend_mesh).size == 1:
            return None
        length = -(-size // (block * mesh.size)) * block
        layout = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        return Placement(Shard(size, length), length * mesh.size, layout)

    def made(self, function: Callable[[], Tensor], layout: Any) -> Tensor:
        return jax.jit(function, out_shardings=layout)()

    def held(self, variable: Variable) -> Shard | None:
        value = stored_value(variable)
        if getattr(value, "is_fully_addressable", True) or value.is_fully_replicated:
            return shard_of(variable)
        indices = value.sharding.devices_indices_map(value.shape)
        local = [indices[device] for device in value.sharding.addressable_devices]
        parts_here, parts_in_all = len(set(map(str, local))), len(set(map(str, indices.values())))
        if parts_here == parts_in_all:
            return shard_of(variable)
        parts = sorted({index[0].indices(len(value))[:2] for index in local})
        first, length = parts[0][0], parts[-1][1] - parts[0][0]
        count = len(value) // length
        if parts_here * count != parts_in_all or first % length:
            raise NotImplementedError(
                f"Expected each process to have one run of whole rows of '{path_of(variable)}'. "
                f"Received: {value.sharding}. Shard it by rows, or save this model with Orbax."
            )
        return Shard(whole_shape(variable)[0], length, first // length, count)

    def gathered(self, value: Any) -> tuple[list[Any], int]:
        data = np.frombuffer(pickle.dumps(value), "uint8")
        longest = multihost_utils.process_allgather(np.int32(len(data))).max()
        lacking = 2 ** int(longest).bit_length() - len(data)  # few shapes to compile
        each = multihost_utils.process_allgather(np.pad(data, (0, lacking)))
        return [pickle.loads(row.tobytes()) for row in each], jax.process_index()

    def in_place(self, access: RowAccess, variable: Variable, rows: Rows, function: Any) -> None:
        if sharding := shards.by_rows(variable, rows):
            return shards.write(access.storage, [variable], sharding, function)
        function(access)

    def on_each(
        self, function: Callable[..., Any], variables: Sequence[Variable], *given: Tensor
    ) -> Sequence[Tensor]:
        layout, shard = stored_layout(variables[0]), shard_of(variables[0])
        assert shard

        def on_shard(arrays: Any, others: Any) -> Any:
            number = jax.lax.axis_index(layout.mesh.axis_names)
            own = shard._replace(number=number, shards=layout.mesh.size)
            return [each[None] for each in function(own, arrays, *others)]

        specs: Any = {"in_specs": (layout.spec, PartitionSpec()), "out_specs": layout.spec}
        mapped = jax.shard_map(on_shard, mesh=layout.mesh, check_vma=False, **specs)
        return jax.jit(mapped)([variable.value for variable in variables], given)
