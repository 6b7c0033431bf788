"""One call of the kernel: planned where the step is traced, and run where its memory is known."""

import ctypes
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
from keras_sparse_opt.rules.formula import Formula
from keras_sparse_opt.runtime.engine import Job, Read, Work

# The address and the bytes of contiguous memory, which the caller keeps alive during the call.
Memory: TypeAlias = tuple[int, int]

_NO_MEMORY = (0, 0)
_MODES = {
    "look_up": skeleton.LOOKS_UP,
    "sum": skeleton.SUMS,
    "dot": skeleton.DOTS,
    "square": skeleton.SQUARES,
}


class Operands(NamedTuple):
    """The variables, the inputs of each update, and what they share.

    An update's inputs are its ids, and then whichever of its bags, weights and values it has.
    """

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
    mode: int
    inputs: tuple[str, ...]
    is_pooled: bool


@dataclasses.dataclass(frozen=True)
class Launch:
    """The part of a call that is fixed. It holds no tensor, so a compiled program may keep it.

    If the call reads, the memory for its result comes after its inputs.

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
        arrays, given, tasks = iter(variables), iter(inputs), []
        for part in self.parts:
            own = [next(arrays) for _ in part.row_bytes]
            named = {name: next(given) for name in part.inputs}
            history = 0 if part.history is None else histories[part.history][0]
            task = _task(part, own, named, scalars_address + 8 * part.first_scalar, history)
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
    part: _Part, arrays: list[Memory], inputs: dict[str, Memory], scalars: int, history: int
) -> list[int]:
    ids, values = inputs["ids"], inputs["values"]
    count, stride = ids[1] // part.id_bytes, part.width * part.value_bytes
    expected = [count * stride, *(part.rows * n for n in part.row_bytes)]
    received, bag_count = [values[1], *(size for _, size in arrays)], count
    bags = weights = numbers = _NO_MEMORY
    if part.is_pooled:
        bags, weights, numbers = (inputs.get(n, _NO_MEMORY) for n in ("bags", "weights", "numbers"))
        bag_count = values[1] // stride
        expected[0] = bag_count * stride
        _check_pooling(count, bag_count, part.value_bytes, inputs)
        if "numbers" in inputs:
            ctypes.memset(numbers[0], 0, numbers[1])
    if received != expected or count >= 2**31:
        raise ValueError(
            f"For {count} indices, the gradient's values, the variable and its state must have "
            f"{expected} bytes. Received: {received}. Pass one row of values for each index."
        )
    row = [part.step, scalars, part.salt, part.rows, part.width]
    row += [ids[0], part.id_bytes, values[0], part.value_bytes, count, 0, 1]
    row += [history, part.mode, bag_count, bags[0], weights[0], numbers[0], len(arrays)]
    for array, row_bytes in zip(arrays, part.row_bytes, strict=True):
        row += [array[0], row_bytes]
    return row


def _check_pooling(count: int, bag_count: int, item: int, inputs: dict[str, Memory]) -> None:
    """The kernel trusts each id to have a weight, and a bag that exists."""
    sizes = {"bags": 4 * count, "weights": item * count, "numbers": item * count}
    fits = all(inputs[name][1] == size for name, size in sizes.items() if name in inputs)
    if fits and count and "bags" in inputs:
        bags = np.ctypeslib.as_array((ctypes.c_uint32 * count).from_address(inputs["bags"][0]))
        fits = bags.max() < bag_count
    elif fits and count:
        fits = bag_count > 0 and count % bag_count == 0
    if not fits:
        raise ValueError(
            f"Expected a weight and one of the {bag_count} bags for each of {count} ids. Received: "
            "weights or bags that don't match them. Give ids and weights the same structure."
        )


def plan(jobs: Sequence[Job[Work]]) -> tuple[Launch, Operands]:
    launch, operands = Launch([], [], []), Operands([], [], [], [])
    offsets: dict[tuple[int, tuple[str, ...]], int] = {}
    histories: dict[int, int] = {}
    for job in jobs:
        work, step = job.work, job.compiled.address if job.compiled else 0
        formula, gradient = work.formula, work.batch
        rows, *row_shape = work.variables[0].shape
        if isinstance(gradient, Rows):
            ids, distinct, pooling = gradient.ids, gradient.distinct, gradient.pooling
        else:
            ids, distinct, pooling = ops.arange(rows, dtype="int32"), True, None
            if gradient.mask is not None:
                ids = ops.where(gradient.mask, ids, -1)

        key = (id(work.scalars), formula.scalar_names)
        if key not in offsets:
            offsets[key] = len(launch.constants)
            for name in formula.scalar_names:
                value = work.scalars[name]
                if not isinstance(value, float | int):
                    launch.fills.append(len(launch.constants))
                    operands.scalars.append(value)
                    value = math.nan
                launch.constants.append(value)

        width = math.prod(row_shape)
        row_bytes = tuple(
            ITEM_BYTES[dtype_of(variable)] * (1 if array.per_row else width)
            for variable, array in zip(work.variables, formula.arrays, strict=True)
        )
        if work.history is not None and id(work.history) not in histories:
            histories[id(work.history)] = len(histories)
            operands.histories.append(work.history)
        mode = _MODES[work.kind] if isinstance(work, Read) else skeleton.WRITES
        kind = dtype_of(work.variables[0]) if mode == skeleton.LOOKS_UP else formula.dtype
        reads = mode != skeleton.WRITES
        value_bytes = ITEM_BYTES[kind] if reads or isinstance(formula, Formula) else 0

        inputs = {"ids": ids}
        if pooling:
            optional = {"bags": pooling.bags, "weights": pooling.weights}
            inputs.update({name: each for name, each in optional.items() if each is not None})
        if mode not in (skeleton.LOOKS_UP, skeleton.SUMS):
            inputs["values"] = gradient.values
        result = ["numbers" if "values" in inputs else "values"] * reads
        # A look-up writes no row of the table, so repeats may go to any thread.
        distinct = (distinct and not pooling) or mode == skeleton.LOOKS_UP
        sizes = (rows, width, ITEM_BYTES[dtype_of(ids)], distinct, row_bytes)
        rest = (histories.get(id(work.history)), mode, (*inputs, *result), pooling is not None)
        launch.parts.append(_Part(step, value_bytes, work.salt, *sizes, offsets[key], *rest))
        operands.variables.extend(work.variables)
        operands.inputs.extend(inputs.values())
    return launch, operands
