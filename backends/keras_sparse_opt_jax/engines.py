"""The engines on JAX: the CPU kernel behind a callback, and XLA's gather and scatter."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Pooling, Rows
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of
from keras_sparse_opt.cpu.call import Call, Operands, Result
from keras_sparse_opt.cpu.engine import NOT_ON_CPU, CpuEngine
from keras_sparse_opt.rules.formula import Formula
from keras_sparse_opt.runtime import tensor_engines
from keras_sparse_opt.runtime.engine import Job, Read, Runner, Update, Work
from keras_sparse_opt.runtime.tensor_engines import NativeEngine
from keras_sparse_opt_jax import equations, shards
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
_SMALLEST_UNCUT = 2**18  # elements. A smaller gradient is cut up in the cache.


class JaxEngine(NativeEngine):
    def step(self, update: Update) -> None:
        if sharding := shards.by_rows(update.variables[0], update.gradient):
            on_shard = functools.partial(tensor_engines.step, update=update)
            return shards.write(self.rows.storage, update.variables, sharding, on_shard)
        super().step(update)

    def read(self, work: Read) -> jax.Array:
        """Reads in one call that takes the table, so that capture finds the state's reads too."""
        table, read = work.variables[0].value, super().read
        if work.kind != "square" and (sharding := shards.by_rows(work.variables[0], work.batch)):
            read = functools.partial(shards.read, self.rows.storage, sharding=sharding)
        # A plain look-up that this replaces is an operand too, or the update would wait for it.
        call = jax.jit(lambda table, stored: read(work))
        return call(table, work.batch.values) if is_traced(table) else read(work)

    def copy_cause(self, update: Update) -> Cause | None:
        table = update.variables[0]
        if not is_traced(table.value):
            return _EAGER_WRITE
        converts = jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11, 2)
        return _BFLOAT16 if converts and dtype_of(table) == "bfloat16" else None


class JaxCpuEngine(CpuEngine):
    smallest_pass = 2**21  # XLA fuses a pass too
    smallest_look_up = 2**17  # a callback costs more than XLA's gathers lose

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

    def runner(self, jobs: Sequence[Job], forced: str) -> Runner:
        """The choice falls at lowering, so a step that is exported for a GPU has no callback."""
        uncut = [job._replace(work=_uncut(job.work)) for job in jobs]
        kernel, native = super().runner(uncut, forced), self.native.runner(jobs, forced)
        # Nothing is replayed on JAX, so a runner gets the very works that it was made for.
        runners = {"cpu": lambda _: kernel([job.work for job in uncut]), "default": native}
        if isinstance(jobs[0].work, Read):
            return lambda works: jax.lax.platform_dependent(
                **{name: functools.partial(runner, works) for name, runner in runners.items()}
            )

        def run(updates: Sequence[Update]) -> None:
            variables = list({id(v): v for update in updates for v in update.variables}.values())

            def on(runner: Runner, tables: list[jax.Array]) -> list[jax.Array]:
                return run_on(tables, variables, lambda: runner(updates))

            branches = {name: functools.partial(on, runner) for name, runner in runners.items()}
            tables = jax.lax.platform_dependent([each.value for each in variables], **branches)
            for variable, table in zip(variables, tables, strict=True):
                variable.assign(table)

        return run

    def call(
        self, launch: Call, operands: Operands, results: Sequence[Result], writes: bool
    ) -> Sequence[Tensor]:
        old = [variable.value for variable in operands.variables]
        count, likes = len(old) * writes, [jax.ShapeDtypeStruct(*each[:2]) for each in results]

        def callback(context: Any, new: Any, *arguments: Any) -> None:
            *tables, inputs, scalars, histories = arguments
            memory = *(new[:count] or tables), *inputs, *new[count:], *histories
            launch.on_arrays(list(map(np.asarray, memory)), list(map(np.asarray, scalars)))

        aliases = {i: i for i in range(count)}
        call = functools.partial(buffer_callback, callback, vmap_method="sequential")
        call = call([*old[:count], *likes], input_output_aliases=aliases)
        new = call(*old, operands.inputs, operands.scalars, operands.histories)
        for variable, table in zip(operands.variables, new[:count], strict=False):
            variable.assign(table)
        return new[count:]


def _uncut(work: Work) -> Work:
    """Lets the kernel read a table's part of a joint gradient in place. XLA would copy it out."""
    rows = work.batch
    if not (isinstance(work, Update) and isinstance(work.formula, Formula)):
        return work
    if not isinstance(rows, Rows) or rows.pooling or rows.values.ndim != 2:
        return work
    with contextlib.suppress(AttributeError, KeyError):  # a private API has changed
        if (found := equations.uncut(rows.values)) and found[0].size >= _SMALLEST_UNCUT:
            pooling = Pooling(len(found[0]), jnp.asarray(found[1]))
            rows = dataclasses.replace(rows, values=found[0], pooling=pooling)
    return dataclasses.replace(work, gradient=rows)
