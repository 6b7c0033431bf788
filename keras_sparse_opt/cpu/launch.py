"""One call of the kernel: planned where the step is traced, and run where its memory is known."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from keras import ops

from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.tensors import ITEM_BYTES, Tensor, Variable, dtype_of
from keras_sparse_opt.cpu import pages, skeleton, threads
from keras_sparse_opt.cpu.team import Team
from keras_sparse_opt.runtime.engine import Job

# The address and the bytes of contiguous memory, which the caller keeps alive during the call.
Memory: TypeAlias = tuple[int, int]


class Operands(NamedTuple):
    """The variables to write in place, the ids and values of each update, and what they share."""

    variables: list[Variable]
    inputs: list[Tensor]
    scalars: list[Tensor]
    histories: list[Tensor]


class _Part(NamedTuple):
    """What is fixed of one update."""

    step: int
    value_bytes: int
    salt: int
    rows: int
    width: int
    id_bytes: int
    distinct: bool
    row_bytes: tuple[int, ...]
    first_scalar: int
    history: int | None  # its place in `Operands.histories`
    looks_up: bool


@dataclasses.dataclass(frozen=True)
class Launch:
    """The part of a call that is fixed. It holds no tensor, so a compiled program may keep it.

    Attributes:
        constants: The scalars of all formulas, one formula after another.
        fills: The places in `constants` that `Operands.scalars` fill at each call.
    """

    parts: list[_Part]
    constants: list[float]
    fills: list[int]

    def __call__(
        self,
        variables: Sequence[Memory],
        inputs: Sequence[Memory],
        scalars: Sequence[float],
        histories: Sequence[Memory] = (),
        team: Team | None = None,
    ) -> None:
        constants = self.constants.copy()
        for place, scalar in zip(self.fills, scalars, strict=True):
            constants[place] = scalar
        values = np.array(constants, "float64")
        scalars_address = values.ctypes.data
        columns = skeleton.FIRST_ARRAY + 2 * max(len(part.row_bytes) for part in self.parts)
        arrays = iter(variables)
        tasks = []
        for part, ids, gradient in zip(self.parts, inputs[::2], inputs[1::2], strict=True):
            own = [next(arrays) for _ in part.row_bytes]
            history = 0 if part.history is None else histories[part.history][0]
            task = _task(part, own, ids, gradient, scalars_address + 8 * part.first_scalar, history)
            tasks.append(task + [0] * (columns - len(task)))
        pages.enlarge(variables)
        threads.run(tasks, [part.distinct for part in self.parts], team)

    def on_arrays(
        self,
        variables: Iterable[np.ndarray],
        inputs: Iterable[np.ndarray],
        scalars: Iterable[np.ndarray],
        histories: Iterable[np.ndarray] = (),
    ) -> None:
        """The same call on NumPy views of the memory."""
        views = [list(variables), list(inputs), list(histories)]
        if not all(array.flags.c_contiguous for arrays in views for array in arrays):
            raise ValueError("The CPU kernel needs contiguous memory. Received: a strided array")
        memory = [[(array.ctypes.data, array.nbytes) for array in arrays] for arrays in views]
        self(memory[0], memory[1], [float(scalar) for scalar in scalars], memory[2])


def _task(
    part: _Part, arrays: list[Memory], ids: Memory, values: Memory, scalars: int, history: int
) -> list[int]:
    count = ids[1] // part.id_bytes
    expected = [count * part.width * part.value_bytes, *(part.rows * n for n in part.row_bytes)]
    received = [values[1], *(size for _, size in arrays)]
    if received != expected or count >= 2**31:
        raise ValueError(
            f"For {count} indices, the gradient's values, the variable and its state must have "
            f"{expected} bytes. Received: {received}. Pass one row of values for each index."
        )
    row = [part.step, scalars, part.salt, part.rows, part.width]
    row += [ids[0], part.id_bytes, values[0], part.value_bytes, count, 0, 1]
    row += [history, part.looks_up, len(arrays)]
    for array, row_bytes in zip(arrays, part.row_bytes, strict=True):
        row += [array[0], row_bytes]
    return row


def plan(jobs: Sequence[Job]) -> tuple[Launch, Operands]:
    launch, operands = Launch([], [], []), Operands([], [], [], [])
    offsets: dict[tuple[int, tuple[str, ...]], int] = {}
    histories: dict[int, int] = {}
    for job in jobs:
        update, step = job.update, job.compiled.address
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
            ITEM_BYTES[dtype_of(variable)] * (1 if array.per_row else width)
            for variable, array in zip(update.variables, formula.arrays, strict=True)
        )
        if update.history is not None and id(update.history) not in histories:
            histories[id(update.history)] = len(histories)
            operands.histories.append(update.history)
        looks_up = formula.task == "look_up"
        kind = dtype_of(update.variables[0]) if looks_up else formula.dtype
        value_bytes = ITEM_BYTES[kind] if looks_up or formula.task == "step" else 0
        # A look-up writes no row of the table, so repeats may go to any thread.
        sizes = (rows, width, ITEM_BYTES[dtype_of(ids)], distinct or looks_up, row_bytes)
        history = histories.get(id(update.history))
        launch.parts.append(
            _Part(step, value_bytes, update.salt, *sizes, offsets[key], history, looks_up)
        )
        operands.variables.extend(update.variables)
        operands.inputs.extend([ids, gradient.values])
    return launch, operands
