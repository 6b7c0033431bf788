"""The engines on JAX: the CPU kernel behind a callback, and XLA's gather and scatter."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of
from keras_sparse_opt.cpu.call import Call, Operands, Result
from keras_sparse_opt.cpu.engine import NOT_ON_CPU, CpuEngine
from keras_sparse_opt.runtime.engine import Job, Read, Update
from keras_sparse_opt.runtime.tensor_engines import NativeEngine
from keras_sparse_opt_jax.control import run_on
from keras_sparse_opt_jax.storage import is_exporting, is_traced, mesh_of

try:
    from jax.experimental.buffer_callback import buffer_callback
except ImportError:
    buffer_callback = None

_NO_CALLBACK = Cause("this JAX has no `buffer_callback`")
_ON_A_MESH = Cause("the CPU kernel serves one device alone")
_EXPORTING = Cause("an exported program can't hold a call to the CPU kernel")
_EAGER_WRITE = Cause(
    "outside `jax.jit`, JAX copies the table at each write",
    "Take the step inside `jax.jit`, and donate the weights and the state",
)
_BFLOAT16 = Cause(
    "on the CPU, this version of XLA converts a whole bfloat16 table to scatter into it",
    "Use JAX 0.11.2 or later, or a float16 table",
)


class JaxEngine(NativeEngine):
    def read(self, job: Job[Read]) -> jax.Array:
        """As one call that takes the table, so that `ordering` finds the reads of its state too."""
        variables, read = job.work.variables, super().read
        if not is_traced(variables[0].value):
            return read(job)
        return jax.jit(lambda table: read(job))(variables[0].value)

    def copy_cause(self, update: Update) -> Cause | None:
        table = update.variables[0]
        if not is_traced(table.value):
            return _EAGER_WRITE
        converts = jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11, 2)
        return _BFLOAT16 if converts and dtype_of(table) == "bfloat16" else None


class JaxCpuEngine(CpuEngine):
    smallest_pass = 2**21  # XLA fuses a pass too

    def __init__(self, native: JaxEngine) -> None:
        self.native = native

    def out_of_reach(
        self, variables: Sequence[Variable], given: Tensor | None, writes: bool
    ) -> Cause | None:
        if buffer_callback is None:
            return _NO_CALLBACK
        if jax.default_backend() != "cpu":
            return NOT_ON_CPU
        if mesh_of(variables[0]) is not None:
            return _ON_A_MESH
        if not is_traced(variables[0].value):
            return _EAGER_WRITE
        return _EXPORTING if not writes and is_exporting() else None

    def copy_cause(self, update: Update) -> Cause | None:
        scatters = update.variables[0].constraint is not None
        return self.native.copy_cause(update) if scatters else None

    def run(self, jobs: Sequence[Job[Update]], forced: str) -> None:
        """The choice falls at lowering, so a step that is exported for a GPU has no callback."""
        variables = [variable for job in jobs for variable in job.work.variables]
        fused = super().run
        tables = jax.lax.platform_dependent(
            [variable.value for variable in variables],
            cpu=lambda tables: run_on(tables, variables, lambda: fused(jobs, forced)),
            default=lambda tables: run_on(tables, variables, lambda: self.native.run(jobs, forced)),
        )
        for variable, table in zip(variables, tables, strict=True):
            variable.assign(table)

    def read(self, job: Job[Read]) -> jax.Array:
        fused, native = super().read, self.native.read
        return jax.lax.platform_dependent(cpu=lambda: fused(job), default=lambda: native(job))

    def call(self, launch: Call, operands: Operands, result: Result | None = None) -> Tensor:
        old = [variable.value for variable in operands.variables]
        count, likes = len(old), [jax.ShapeDtypeStruct(*result[:2])] if result else []

        def callback(context: Any, new: Any, *arguments: Any) -> None:
            inputs, *others = arguments[count:]
            _launch(launch, new[:count], [*inputs, *new[count:]], *others)

        aliases = {i: i for i in range(count)}
        call = buffer_callback(
            callback, [*old, *likes], input_output_aliases=aliases, vmap_method="sequential"
        )
        new = call(*old, operands.inputs, operands.scalars, operands.histories)
        for variable, table in zip(operands.variables, new, strict=False):
            variable.assign(table)
        return new[-1] if result else None

    def fill(self, launch: Call, operands: Operands, result: Result) -> jax.Array:
        def callback(context: Any, new: Any, tables: Any, inputs: Any, *others: Any) -> None:
            _launch(launch, tables, [*inputs, new], *others)

        tables = [variable.value for variable in operands.variables]
        like = jax.ShapeDtypeStruct(result.shape, result.dtype)
        call = buffer_callback(callback, like, vmap_method="sequential")
        return call(tables, operands.inputs, operands.scalars, operands.histories)


def _launch(launch: Call, tables: Any, inputs: Any, scalars: Any, histories: Any) -> None:
    arrays = [np.asarray(each) for each in (*tables, *inputs, *histories)]
    launch.on_arrays(arrays, [np.asarray(each) for each in scalars])
