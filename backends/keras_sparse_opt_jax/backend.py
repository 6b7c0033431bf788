"""The backend interface on JAX."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from keras_sparse_opt import backend, causes, keras_internals
from keras_sparse_opt.causes import Cause
from keras_sparse_opt.formula import Update
from keras_sparse_opt.gradients import Dense, Gradient, Rows
from keras_sparse_opt.kernel import pages
from keras_sparse_opt.tensors import SMALL_TABLE, Tensor, Variable, compute_dtype, dtype_of, size_of
from keras_sparse_opt_jax import capture, ordering
from keras_sparse_opt_jax.rows import JaxRows

if TYPE_CHECKING:
    from keras_sparse_opt.kernel.launch import Launch, Operands

try:
    from jax.experimental.buffer_callback import buffer_callback
except ImportError:
    buffer_callback = None

EAGER = Cause(
    "JAX shows where a gradient came from only inside `jax.jit`",
    "Leave `jit_compile` on and `run_eagerly` off, and take the gradient and the step in one "
    "jitted function",
    "large",
)
EAGER_WRITE = Cause(
    "outside `jax.jit`, JAX copies the table at each write",
    "Take the step inside `jax.jit`, and donate the weights and the state",
)
ONE_ID = Cause(
    "XLA turns a look-up of exactly one id into a slice, and may then copy the table",
    "Look up two ids or more at once",
)
BFLOAT16 = Cause(
    "on the CPU, this version of XLA converts a whole bfloat16 table to scatter into it",
    "Use JAX 0.11.2 or later, or a float16 table",
)


class Backend(backend.Backend):
    row_access = JaxRows

    def capture(self, gradient: Any, variable: Variable, findings: backend.Findings) -> Gradient:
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
        # With no terms, two ids that will be dropped stand in, for the look-ups to come before.
        size, *row = variable.shape
        parts = terms or [(jnp.full(2, size, "int32"), jnp.zeros((2, *row), dtype))]
        ids, values = (jnp.concatenate(part) for part in zip(*parts, strict=True))
        lookups = ordering.lookups_of(self.read(variable))
        rows = Rows(ordering.after(ids, values, lookups), values)
        has_one_id = any(lookup.size == math.prod(row) for lookup in lookups)
        if has_one_id and size_of(variable) > SMALL_TABLE and jax.default_backend() == "cpu":
            rows.cause = ONE_ID
        return rows if terms else Dense(gradient, no_rows=rows)

    def capture_failure(self) -> Cause | None:
        return None if capture.works() else causes.private_api_changed("JAX", jax.__version__)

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

    def is_current(self, variable: Variable) -> bool:
        value = keras_internals.stored_value(variable)
        return value is not None and not value.is_deleted()

    def copy_cause(self, update: Update, is_fused: bool) -> Cause | None:
        table = update.variables[0]
        if not self.is_tracing(table):
            return EAGER_WRITE
        scatters = not is_fused or table.constraint is not None
        converts = jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11, 2)
        return BFLOAT16 if scatters and converts and dtype_of(table) == "bfloat16" else None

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

    def is_tracing(self, variable: Variable) -> bool:
        return keras_internals.stateless_scope() is not None and _is_traced(variable.value)

    def forget_traces(self, variables: Sequence[Variable]) -> None:
        jax.clear_caches()  # nothing tells which jitted functions have used them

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
    if mesh.empty and (layout := keras_internals.stored_layout(variable)) is not None:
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
