"""The time that a step spends in the kernel, and steps that have the least work in its place."""

import ctypes
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numba
import numpy as np
from llvmlite import ir

from benchmarks.ids import Shape
from benchmarks.timing import Runner
from keras_sparse_opt.cpu.call import data_of
from keras_sparse_opt.cpu.launch import Launch
from keras_sparse_opt.cpu.skeleton import LINE, WRITES, increment, on_words, pointer, prefetch
from keras_sparse_opt.cpu.team import own_team

_AHEAD = 48  # ids
_kernel = Launch.__call__


class KernelClock:
    """A runner of the same steps, which notes the time that their calls of the kernel take."""

    def __init__(self, fit: Runner, update: Callable[..., None] = _kernel) -> None:
        """`update` takes the place of the kernel's call that has the gradients."""
        self.fit, self.update, self.updates, self.reads = fit, update, list[float](), list[float]()

    def __call__(self, steps: int) -> list[float]:
        reads = []

        def timed(launch: Launch, *arguments: Any) -> None:
            start, first = time.perf_counter(), launch.plan.parts[0]
            is_update = first.mode == WRITES and first.value_bytes  # and so it is no catch-up
            (self.update if is_update else _kernel)(launch, *arguments)
            if first.mode != WRITES:
                reads.append(time.perf_counter() - start)
            elif is_update:
                self.updates.append(time.perf_counter() - start)
                self.reads.append(sum(reads))
                reads.clear()

        with mock.patch.object(Launch, "__call__", timed):
            return self.fit(steps)

    def times(self) -> dict[str, float]:
        """The median milliseconds of a step's update, and of all its look-ups."""
        parts = {"update": self.updates, "reads": self.reads}
        return {name: 1e3 * float(np.median(each or [0])) for name, each in parts.items()}


def bare_update(shape: Shape) -> Callable[..., None]:
    """Sorts the ids with NumPy, and takes each one's gradient from its row, with no state or rule.

    It is written for this shape alone, with the shortest keys, and runs on the kernel's threads.
    """
    tables, rows, width, batch, bag = shape
    bits, stride = (batch - 1).bit_length(), 4 * width

    @on_words
    def subtract(builder: Any, row: Any, gradient: Any) -> None:
        kind = ir.VectorType(ir.FloatType(), width)
        places = [builder.inttoptr(each, kind.as_pointer()) for each in (row, gradient)]
        old, change = (builder.load(place, align=4) for place in places)
        builder.store(builder.fsub(old, builder.fmul(change, kind([1e-3] * width))), places[0], 4)

    @numba.njit(nogil=True)
    def select(ids: Any, low: int, high: int, keys: np.ndarray) -> np.ndarray:
        count, first, last = np.uint64(0), low // rows * bag, -(-high // rows) * bag
        for example in range(batch):
            for row in ids[example * tables * bag :][first:last]:
                keys[count] = row - low << bits | example
                count += np.uint64((row >= low) & (row < high))
        return keys[:count]

    @numba.njit(nogil=True)
    def step(matrix: int, gradients: int, low: int, keys: np.ndarray) -> None:
        def addresses(place: int) -> tuple[int, int]:
            key = np.int64(keys[min(place, len(keys) - 1)])
            row, example = low + (key >> bits), key & (1 << bits) - 1
            return matrix + row * stride, gradients + (example * tables + row // rows) * stride

        for place in range(len(keys)):
            row, gradient = addresses(place + _AHEAD)
            for line in range(0, stride, LINE):
                prefetch(row + line)
                prefetch(gradient + line)
            row, gradient = addresses(place)
            subtract(row, gradient)

    def update(launch: Launch, addresses: Any, sizes: Any, scalars: Any, team: Any = None) -> None:
        ((part, at),), team = _tables_of(launch.plan), team or own_team()
        memory = (ctypes.c_char * sizes[at["ids"]]).from_address(addresses[at["ids"]])
        ids, shares, done = np.frombuffer(memory, f"i{part.id_bytes}"), iter(range(team.size)), []

        @ctypes.CFUNCTYPE(None, ctypes.c_int64)
        def work(_: int) -> None:
            for share in shares:
                low, high = (part.rows * each // team.size for each in (share, share + 1))
                keys = np.empty(len(ids) + 1, "u4" if high - low << bits <= 2**32 else "u8")
                (keys := select(ids, low, high, keys)).sort()
                done.append(step(addresses[part.arrays[0]], addresses[at["values"]], low, keys))

        team.run(ctypes.cast(work, ctypes.c_void_p).value, 0, team.size)
        if len(done) < team.size:  # ctypes prints a callback's error, and goes on
            raise RuntimeError("A share of the bare update failed.")

    return update


def after_a_bare_read(
    launch: Launch, addresses: Any, sizes: Any, scalars: Any, team: Any = None
) -> None:
    """Lazy Adam's update, after one more pass that only reads the batch's rows of its moments."""
    team, tasks = team or own_team(), []
    for part, at in _tables_of(launch.plan):
        ids, share = addresses[at["ids"]], sizes[at["ids"]] // part.id_bytes // team.size
        rest = share, part.id_bytes // 4, 4 * part.width, *(addresses[i] for i in part.arrays[1:])
        tasks += [(ids + i * share * part.id_bytes, *rest) for i in range(team.size)]
    words = np.array([0, len(tasks), *itertools.chain(*tasks)], "int64")
    team.run(_read_rows.address, data_of(words), team.size)
    _kernel(launch, addresses, sizes, scalars, team)


@numba.cfunc(numba.void(numba.int64))
def _read_rows(address: Any) -> None:
    while True:
        index = increment(address)
        if index >= pointer(address, np.int64)[1]:
            return
        task, total = pointer(address + 16 + 48 * index, np.int64), 0
        ids, count, step, stride = pointer(task[0], np.int32), task[1], task[2], task[3]
        for i in range(count):
            row, later = ids[i * step], ids[min(i + _AHEAD // 3, count - 1) * step]
            for line in range(0, stride, LINE):
                for moment in (task[4], task[5]):
                    prefetch(moment + later * stride + line)
                    total += pointer(moment + row * stride + line, np.int32)[0]
        task[0] = total  # so that the reads aren't dead code


@functools.cache
def _tables_of(plan: Any) -> list[tuple[Any, dict[str, int]]]:
    """Returns each update of rows, and the places of its inputs among the call's memory."""
    places = itertools.count(1 + max(max(part.arrays) for part in plan.parts))
    inputs = [(part, {name: next(places) for name in part.inputs}) for part in plan.parts]
    return [(part, at) for part, at in inputs if "ids" in at]
