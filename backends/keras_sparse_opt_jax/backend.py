"""The backend interface on JAX."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from keras_sparse_opt import backend, causes
from keras_sparse_opt.formula import Update
from keras_sparse_opt.gradients import Dense, Gradient, Rows
from keras_sparse_opt.kernel import pages
from keras_sparse_opt.tensors import Tensor, Variable, compute_dtype
from keras_sparse_opt_jax import capture
from keras_sparse_opt_jax.rows import JaxRows

if TYPE_CHECKING:
    from keras_sparse_opt.kernel.launch import Launch, Operands

try:
    from jax.experimental.buffer_callback import buffer_callback
except ImportError:
    buffer_callback = None

EAGER = (
    "JAX shows where a gradient came from only inside `jax.jit`. Leave `jit_compile` on and "
    "`run_eagerly` off, and take the gradient and the step in one jitted function"
)


class Backend(backend.Backend):
    row_access = JaxRows

    def capture(self, gradient: Any, variable: Variable) -> Gradient:
        if hasattr(gradient, "todense"):
            gradient = gradient.todense()
        if backend.forced_path() == "dense":
            return Dense(gradient, cause=causes.TURNED_OFF)
        if not _is_traced(gradient):
            return Dense(gradient, cause=EAGER)
        dtype = compute_dtype(variable)
        terms = capture.find_rows(gradient, dtype) if gradient.shape == variable.shape else None
        if terms is None:
            return Dense(gradient)
        if not terms:
            return Dense(gradient, is_zero=True)
        ids, values = zip(*terms, strict=True)
        return Rows(jnp.concatenate(ids), jnp.concatenate(values))

    def at_hand(self, tensor: Tensor) -> np.ndarray | None:
        is_readable = not _is_traced(tensor) and tensor.is_fully_addressable
        return np.asarray(tensor) if is_readable else None

    def layout(self, variable: Variable, rank: int) -> Any:
        sharding = variable.value.sharding if not _is_traced(variable.value) else None
        if not isinstance(sharding, NamedSharding):
            return None
        return NamedSharding(sharding.mesh, PartitionSpec(*tuple(sharding.spec)[:rank]))

    def settle(self, variables: Sequence[Variable]) -> None:
        """The kernel asks for huge pages itself, but it doesn't run on a mesh."""
        if jax.default_backend() != "cpu" or jax.process_count() > 1 or not _mesh(variables[0]):
            return
        values = [value for value in map(self.read, variables) if not _is_traced(value)]
        shards = [shard.data for value in values for shard in value.addressable_shards]
        pages.enlarge((shard.unsafe_buffer_pointer(), shard.nbytes) for shard in shards)

    def kernel_obstacle(self, update: Update) -> str:
        table = self.read(update.variables[0])
        if buffer_callback is None:
            return "this JAX has no `buffer_callback`"
        if jax.default_backend() != "cpu":
            return "the CPU kernel serves the CPU alone"
        if _mesh(update.variables[0]) is not None:
            return "the CPU kernel serves one device alone"
        if not _is_traced(table):
            return "outside `jax.jit`, JAX copies the table at each write"
        return ""

    def run_kernel(
        self, launch: "Launch", operands: "Operands", native: Callable[[], None]
    ) -> None:
        variables = operands.variables
        count = len(variables)

        def callback(context: Any, tables: Any, *arguments: Any) -> None:
            inputs, scalars = arguments[count:]
            launch.on_arrays(
                map(np.asarray, tables), map(np.asarray, inputs), map(np.asarray, scalars)
            )

        def fused(tables: list[jax.Array]) -> list[jax.Array]:
            aliases = {i: i for i in range(count)}
            call = buffer_callback(
                callback, tables, input_output_aliases=aliases, vmap_method="sequential"
            )
            return call(*tables, operands.inputs, operands.scalars)

        # The choice falls at lowering, so a step that is exported for a GPU has no callback.
        tables = jax.lax.platform_dependent(
            [self.read(variable) for variable in variables],
            cpu=fused,
            default=lambda tables: _run_on(tables, variables, native),
        )
        for variable, table in zip(variables, tables, strict=True):
            self.write(variable, table)

    def run_if(
        self, flag: Tensor, function: Callable[[], None], variables: Sequence[Variable]
    ) -> None:
        if not _is_traced(flag):
            return super().run_if(flag, function, variables)
        # A loop that runs at most once updates in place, where XLA copies the operands of a cond.
        _, values = jax.lax.while_loop(
            lambda carry: carry[0],
            lambda carry: (False, _run_on(carry[1], variables, function)),
            (flag, [self.read(variable) for variable in variables]),
        )
        for variable, value in zip(variables, values, strict=True):
            self.write(variable, value)

    def exchange(
        self, gradients: Sequence[Gradient | None], variables: Sequence[Variable]
    ) -> Sequence[Gradient | None]:
        """Gives each device all rows. Left alone, XLA would all-reduce a table-sized scatter."""
        return [_replicated(g, v) for g, v in zip(gradients, variables, strict=True)]


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _mesh(variable: Variable) -> Any:
    """The mesh of several devices that the variable lives on, if there is one."""
    mesh = jax.typeof(variable.value).sharding.mesh
    if mesh.empty and (layout := getattr(variable, "_layout", None)) is not None:
        mesh = getattr(layout, "backend_layout", layout).mesh
    return None if mesh.empty or mesh.size == 1 else mesh


def _replicated(gradient: Gradient | None, variable: Variable) -> Gradient | None:
    if not isinstance(gradient, Rows) or not _is_traced(gradient.values):
        return gradient
    if (mesh := _mesh(variable)) is None or not mesh.are_all_axes_auto:
        return gradient
    everywhere = NamedSharding(mesh, PartitionSpec())
    ids, values = jax.lax.with_sharding_constraint((gradient.ids, gradient.values), everywhere)
    return dataclasses.replace(gradient, ids=ids, values=values)


def _run_on(
    values: Sequence[jax.Array], variables: Sequence[Variable], function: Callable[[], None]
) -> list[jax.Array]:
    """The values that `function` leaves in the variables, when they start at `values`."""
    with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
        function()
    return [scope.get_current_value(variable) for variable in variables]
