"""Several devices on JAX, where XLA does the exchange once it is told what to exchange."""

import dataclasses
from collections.abc import Sequence

import jax
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from keras_sparse_opt.core.gradients import Gradient, Rows
from keras_sparse_opt.core.keras_internals import stored_value
from keras_sparse_opt.core.tensors import Variable
from keras_sparse_opt.runtime.interface import Replicas
from keras_sparse_opt_jax.storage import is_traced, mesh_of


class JaxReplicas(Replicas):
    def exchange(
        self, gradients: Sequence[Gradient | None], variables: Sequence[Variable]
    ) -> Sequence[Gradient | None]:
        """Gives each device all rows. Left alone, XLA would all-reduce a table-sized scatter."""
        return [_replicated(g, v) for g, v in zip(gradients, variables, strict=True)]

    def spans_processes(self, variable: Variable) -> bool:
        return not stored_value(variable).is_fully_addressable

    def is_chief(self, variable: Variable) -> bool:
        return jax.process_index() == 0 or not self.spans_processes(variable)

    def wait_for_all(self, variable: Variable) -> None:
        if self.spans_processes(variable):
            multihost_utils.sync_global_devices("keras_sparse_opt")


def _replicated(gradient: Gradient | None, variable: Variable) -> Gradient | None:
    if not isinstance(gradient, Rows) or not is_traced(gradient.values):
        return gradient
    if (mesh := mesh_of(variable)) is None or not mesh.are_all_axes_auto:
        return gradient
    everywhere = NamedSharding(mesh, PartitionSpec())
    ids, values = jax.lax.with_sharding_constraint((gradient.ids, gradient.values), everywhere)
    if pooling := gradient.pooling:
        bags, weights = jax.lax.with_sharding_constraint(
            (pooling.bags, pooling.weights), everywhere
        )
        pooling = pooling._replace(bags=bags, weights=weights)
    return dataclasses.replace(gradient, ids=ids, values=values, pooling=pooling)
