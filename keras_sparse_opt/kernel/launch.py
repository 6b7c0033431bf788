"""One call of the kernel: planned where the step is traced, and run where its memory is known."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from keras import ops

from keras_sparse_opt.formula import Update
from keras_sparse_opt.gradients import Rows
from keras_sparse_opt.kernel import pages, skeleton, threads
from keras_sparse_opt.kernel.team import Team
from keras_sparse_opt.tensors import ITEM_BYTES, Tensor, Variable, dtype_of

# The address and the bytes of contiguous memory, which the caller keeps alive during the call.
Memory: TypeAlias = tuple[int, int]


class Operands(NamedTuple):
    """The variables to write in place, the ids and values of each update, and the scalars."""

    variables: list[Variable]
    inputs: list[Tensor]
    scalars: list[Tensor]


class _Job(NamedTuple):
    step: int
    value_bytes: int
    salt: int
    rows: int
    width: int
    id_bytes: int
    distinct: bool
    row_bytes: tuple[int, ...]
    first_scalar: int


@dataclasses.dataclass(frozen=True)
class Launch:
    """The part of a call that is fixed. It holds no tensor, so a compiled program may keep it.

    Attributes:
        constants: The scalars of all formulas, one formula after another.
        fills: The places in `constants` that `Operands.scalars` fill at each call.
    """

    jobs: list[_Job]
    constants: list[float]
    fills: list[int]

    def __call__(
        self,
        variables: Sequence[Memory],
        inputs: Sequence[Memory],
        scalars: Sequence[float],
        team: Team | None = None,
    ) -> None:
        constants = self.constants.copy()
        for place, scalar in zip(self.fills, scalars, strict=True):
            constants[place] = scalar
        values = np.array(constants, "float64")
        scalars_address = values.ctypes.data
        columns = skeleton.FIRST_ARRAY + 2 * max(len(job.row_bytes) for job in self.jobs)
        arrays = iter(variables)
        tasks = []
        for job, ids, gradient in zip(self.jobs, inputs[::2], inputs[1::2], strict=True):
            own = [next(arrays) for _ in job.row_bytes]
            task = _task(job, own, ids, gradient, scalars_address + 8 * job.first_scalar)
            tasks.append(task + [0] * (columns - len(task)))
        pages.enlarge(variables)
        threads.run(tasks, [job.distinct for job in self.jobs], team)

    def on_arrays(
        self,
        variables: Iterable[np.ndarray],
        inputs: Iterable[np.ndarray],
        scalars: Iterable[np.ndarray],
    ) -> None:
        """The same call on NumPy views of the memory."""
        views = [list(variables), list(inputs)]
        if not all(array.flags.c_contiguous for arrays in views for array in arrays):
            raise ValueError("The CPU kernel needs contiguous memory. Received: a strided array")
        memory = [[(array.ctypes.data, array.nbytes) for array in arrays] for arrays in views]
        self(memory[0], memory[1], [float(scalar) for scalar in scalars])


def _task(job: _Job, arrays: list[Memory], ids: Memory, values: Memory, scalars: int) -> list[int]:
    count = ids[1] // job.id_bytes
    expected = [count * job.width * job.value_bytes, *(job.rows * n for n in job.row_bytes)]
    received = [values[1], *(size for _, size in arrays)]
    if received != expected or count >= 2**31:
        raise ValueError(
            f"For {count} indices, the gradient's values, the variable and its state must have "
            f"{expected} bytes. Received: {received}. Pass one row of values for each index."
        )
    row = [job.step, scalars, job.salt, job.rows, job.width]
    row += [ids[0], job.id_bytes, values[0], job.value_bytes, count, 0, 1, len(arrays)]
    for array, row_bytes in zip(arrays, job.row_bytes, strict=True):
        row += [array[0], row_bytes]
    return row


def plan(updates: Sequence[Update], steps: Sequence[int]) -> tuple[Launch, Operands]:
    launch, operands = Launch([], [], []), Operands([], [], [])
    offsets: dict[tuple[int, tuple[str, ...]], int] = {}
    for update, step in zip(updates, steps, strict=True):
        formula, gradient = update.formula, update.gradient
        rows, *rest = update.variables[0].shape
        if isinstance(gradient, Rows):
            ids, distinct = gradient.ids, gradient.distinct
        else:
            ids, distinct = ops.arange(rows, dtype="int32"), True
            if gradient.mask is not None:
                ids = ops.where(gradient.mask, ids, -1)

        key = (id(update.scalars), formula.scalar_names)
        if key not in offsets:
            offsets[key] = len(launch.constants)
            for name in formula.scalar_names:
                value = update.scalars[name]
                if not isinstance(value, float | int):
                    launch.fills.append(len(launch.constants))
                    operands.scalars.append(value)
                    value = math.nan
                launch.constants.append(value)

        width = math.prod(rest)
        row_bytes = tuple(
            ITEM_BYTES[dtype_of(variable)] * (1 if per_row else width)
            for variable, per_row in zip(update.variables, formula.per_row, strict=True)
        )
        sizes = (rows, width, ITEM_BYTES[dtype_of(ids)], distinct, row_bytes)
        launch.jobs.append(_Job(step, ITEM_BYTES[formula.dtype], update.salt, *sizes, offsets[key]))
        operands.variables.extend(update.variables)
        operands.inputs.extend([ids, gradient.values])
    return launch, operands
