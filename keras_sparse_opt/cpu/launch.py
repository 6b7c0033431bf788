"""One call of the kernel: planned where the step is traced, and run where its memory is known."""

import ctypes
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_sparse_opt.core.gradients import Dense, Rows
from keras_sparse_opt.core.tensors import ITEM_BYTES, Tensor, Variable, dtype_of, size_of
from keras_sparse_opt.cpu import pages, skeleton, threads
from keras_sparse_opt.cpu.call import Call, Operands, Team
from keras_sparse_opt.cpu.team import own_team
from keras_sparse_opt.rules.formula import Formula
from keras_sparse_opt.runtime.dispatch import replayed
from keras_sparse_opt.runtime.engine import Job, Read, Update, Work, turns_of

_MODES = {
    "look_up": skeleton.LOOKS_UP,
    "sum": skeleton.SUMS,
    "dot": skeleton.DOTS,
    "square": skeleton.SQUARES,
}
_WIDEST_STRIP = 256


class _Part(NamedTuple):
    """The facts of one update that no step changes."""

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
    arrays: tuple[int, ...]  # their places in `Operands.variables`
    turn: int


class _Checked(NamedTuple):
    """A call on memory of some sizes. Each list has the place of a piece of it, and its bytes."""

    schedules: list[threads.Schedule]
    large: list[tuple[int, int]]
    numbers: list[tuple[int, int]]
    bags: list[tuple[int, int, int]]  # with the number of bags


class Plan:
    """The fixed part of the kernel's calls for works that are alike. It holds no tensor."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.parts: list[_Part] = []
        self.scalars: list[tuple[int, str]] = []  # a work's place, and one of its scalars
        self.histories: list[int] = []  # the first work that has each
        offsets: dict[Any, int] = {}
        histories: dict[int, int] = {}
        arrays = {key: place for place, key in enumerate(_variables([job.work for job in jobs]))}
        for place, (job, turn) in enumerate(zip(jobs, turns_of(jobs), strict=True)):
            names, history = job.work.formula.scalar_names, job.work.history
            if (key := (id(job.work.scalars), names)) not in offsets:
                offsets[key] = len(self.scalars)
                self.scalars += [(place, name) for name in names]
            if history is not None and id(history) not in histories:
                histories[id(history)] = len(histories)
                self.histories.append(place)
            own = tuple(arrays[id(variable)] for variable in job.work.variables)
            self.parts.append(_part(job, offsets[key], histories.get(id(history)), own, turn))

    def bind(self, works: Sequence[Work]) -> tuple["Launch", Operands]:
        histories = [works[place].history for place in self.histories]
        operands = Operands(list(_variables(works).values()), [], [], histories)
        for work, part in zip(works, self.parts, strict=True):
            operands.inputs.extend(_inputs(work, part.mode).values())
        launch = Launch(self, [works[place].scalars[name] for place, name in self.scalars], [])
        for place, value in enumerate(launch.constants):
            if not isinstance(value, float | int | np.floating):
                launch.constants[place] = math.nan
                launch.fills.append(place)
                operands.scalars.append(value)
        return launch, operands


@dataclasses.dataclass(slots=True)
class Launch(Call):
    """A plan with its numbers.

    Attributes:
        constants: The scalars of all formulas, one formula after another.
        fills: The places in `constants` that `Operands.scalars` fill at each call.
    """

    plan: Plan
    constants: list[float]
    fills: list[int]

    def __call__(
        self,
        addresses: list[int],
        sizes: tuple[int, ...],
        scalars: Sequence[Any],
        team: Team | None = None,
    ) -> None:
        constants, team = self.constants.copy(), team or own_team()
        key = (
            sizes,
            len(constants),
            team.size,
            team.grain,
        )  # a compiled step learns the sizes only now
        call = replayed(self.plan, key, lambda: _checked(self.plan.parts, *key))
        for place, scalar in zip(self.fills, scalars, strict=True):
            constants[place] = float(scalar)
        for place, size, bag_count in call.bags:  # the kernel trusts each to exist
            bags = (ctypes.c_uint32 * (size // 4)).from_address(addresses[place])
            if np.ctypeslib.as_array(bags).max() >= bag_count:
                raise _unpooled(size // 4, bag_count)
        for place, size in call.numbers:
            ctypes.memset(addresses[place], 0, size)
        pages.enlarge([(addresses[place], size) for place, size in call.large])
        for schedule in call.schedules:
            schedule.run(addresses, constants, team)


def _variables(works: Sequence[Work]) -> dict[int, Variable]:
    return {id(variable): variable for work in works for variable in work.variables}


def _inputs(work: Work, mode: int) -> dict[str, Tensor]:
    batch, inputs = work.batch, {}
    if isinstance(batch, Rows):
        inputs["ids"] = batch.ids
        if batch.pooling and batch.pooling.bags is not None:
            inputs["bags"] = batch.pooling.bags
        if batch.pooling and batch.pooling.weights is not None:
            inputs["weights"] = batch.pooling.weights
    elif batch.mask is not None:
        ids = ops.arange(work.variables[0].shape[0], dtype="int32")
        inputs["ids"] = ops.where(batch.mask, ids, -1)
    if mode not in (skeleton.LOOKS_UP, skeleton.SUMS):
        inputs["values"] = batch.values
    return inputs


def _part(
    job: Job, first_scalar: int, history: int | None, arrays: tuple[int, ...], turn: int
) -> _Part:
    work, step = job.work, job.compiled.address if job.compiled else 0
    formula, batch, (rows, width) = work.formula, work.batch, _rows_and_width(work)
    row_bytes = tuple(
        ITEM_BYTES[dtype_of(variable)] * (1 if array.per_row else width)
        for variable, array in zip(work.variables, formula.arrays, strict=True)
    )
    mode = _MODES[work.kind] if isinstance(work, Read) else skeleton.WRITES
    kind = dtype_of(work.variables[0]) if mode == skeleton.LOOKS_UP else formula.dtype
    reads, inputs = mode != skeleton.WRITES, _inputs(work, mode)
    value_bytes = ITEM_BYTES[kind] if reads or isinstance(formula, Formula) else 0
    names = (*inputs, *["numbers" if "values" in inputs else "values"] * reads)
    is_pooled = isinstance(batch, Rows) and batch.pooling is not None
    # A look-up writes no row of the table, so repeats may go to any thread.
    distinct = isinstance(batch, Dense) or (batch.distinct and not is_pooled)
    id_bytes = ITEM_BYTES[dtype_of(inputs["ids"])] if "ids" in inputs else 0
    sizes = rows, width, id_bytes, distinct or mode == skeleton.LOOKS_UP, row_bytes
    facts = *sizes, first_scalar, history, mode, names, is_pooled, arrays, turn
    return _Part(step, value_bytes, work.salt, *facts)


def _rows_and_width(work: Work) -> tuple[int, int]:
    variable = work.variables[0]
    if isinstance(work, Update) and work.is_by_element:
        width = math.gcd(size_of(variable), _WIDEST_STRIP)
    else:
        width = math.prod(variable.shape[1:])
    return size_of(variable) // width, width


def _checked(parts: list[_Part], sizes: tuple[int, ...], scalars: int, *team: int) -> _Checked:
    first_input = 1 + max(max(part.arrays) for part in parts)
    first_history = first_input + sum(len(part.inputs) for part in parts)
    given = itertools.count(first_input)
    results = itertools.count(first_history - sum(part.mode != skeleton.WRITES for part in parts))
    columns = skeleton.FIRST_ARRAY + 2 * max(len(part.row_bytes) for part in parts)
    tasks, numbers, bags = [], [], []
    for part in parts:
        result = None if part.mode == skeleton.WRITES else part.inputs[-1]
        places = {name: next(results if name == result else given) for name in part.inputs}
        named = {name: sizes[place] for name, place in places.items()}
        count, bag_count = _counts(part, [sizes[place] for place in part.arrays], named)
        numbers += [(places["numbers"], named["numbers"])] if "numbers" in places else []
        bags += [(places["bags"], named["bags"], bag_count)] if named.get("bags") else []
        places |= {} if part.history is None else {"history": first_history + part.history}
        ids, values, history, *others = (
            threads.address_of(places[name]) if name in places else 0
            for name in ("ids", "values", "history", "bags", "weights", "numbers")
        )
        task = [part.step, threads.address_of_scalar(part.first_scalar), part.salt, part.rows]
        task += [part.width, ids, part.id_bytes, values, part.value_bytes, count, 0, 1]
        task += [history, part.mode, bag_count, *others]
        for place, row_bytes in zip(part.arrays, part.row_bytes, strict=True):
            task += [threads.address_of(place), row_bytes]
        tasks.append(task + [0] * (columns - len(task)))
    schedules = []
    for turn in sorted({part.turn for part in parts}):
        own = [place for place, part in enumerate(parts) if part.turn == turn]
        facts = [tasks[place] for place in own], [parts[place].distinct for place in own]
        schedules.append(threads.Schedule(*facts, scalars, *team))
    large = [(place, size) for place, size in enumerate(sizes[:first_input]) if size >= pages.LEAST]
    return _Checked(schedules, large, numbers, bags)


def _counts(part: _Part, arrays: list[int], inputs: dict[str, int]) -> tuple[int, int]:
    """The ids and the rows of values that memory of these sizes has. It raises if they clash."""
    count = inputs["ids"] // part.id_bytes if part.id_bytes else part.rows
    stride, item = part.width * part.value_bytes, part.value_bytes
    bag_count = inputs["values"] // stride if part.is_pooled else count
    if part.is_pooled:
        sizes = {"bags": 4 * count, "weights": item * count, "numbers": item * count}
        has_runs = "bags" in inputs or not count or (bag_count and count % bag_count == 0)
        if not has_runs or any(inputs.get(name, size) != size for name, size in sizes.items()):
            raise _unpooled(count, bag_count)
    expected = [bag_count * stride, *(part.rows * n for n in part.row_bytes)]
    if (received := [inputs["values"], *arrays]) != expected or count >= 2**31:
        raise ValueError(
            f"For {count} indices, the gradient's values, the variable and its state must have "
            f"{expected} bytes. Received: {received}. Pass one row of values for each index."
        )
    return count, bag_count


def _unpooled(count: int, bag_count: int) -> ValueError:
    return ValueError(
        f"Expected a weight and one of the {bag_count} bags for each of {count} ids. Received: "
        "weights or bags that don't match them. Give ids and weights the same structure."
    )


def run_on_slices(
    step: Any,
    arrays: Sequence[np.ndarray],
    first: int,
    scalars: Sequence[float],
    salt: int,
    history: np.ndarray,
) -> None:
    """Runs a step that takes no gradient on NumPy's copies of some rows, from number `first` on."""
    count, team = len(arrays[0]), own_team()
    task = [step.address, threads.address_of_scalar(0), salt, first + count, arrays[0][0].size]
    task += [first, 0, 0, 0, count, 0, 1, threads.address_of(0), skeleton.WRITES, count, 0, 0, 0]
    addresses = [history.ctypes.data]
    for array in arrays:
        task += [threads.address_of(len(addresses)), row_bytes := array.nbytes // count]
        addresses.append(array.ctypes.data - first * row_bytes)
    threads.Schedule([task], [True], len(scalars), team.size, team.grain).run(
        addresses, scalars, team
    )
