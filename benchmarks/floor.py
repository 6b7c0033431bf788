"""What a step's update can't go below, and the time that the kernel takes for it."""

import time
from concurrent import futures
from typing import Any
from unittest import mock

import numba
import numpy as np

from benchmarks.ids import Shape
from benchmarks.timing import Runner, repeating
from keras_sparse_opt.cpu.launch import Launch
from keras_sparse_opt.cpu.skeleton import WRITES, prefetch

_AHEAD = 16


@numba.njit(nogil=True)
def _add_one(table: np.ndarray, rows: np.ndarray) -> None:
    for i, row in enumerate(rows):
        later = (
            np.int64(table.ctypes.data) + rows[min(i + _AHEAD, len(rows) - 1)] * table.strides[0]
        )
        for line in range(later, later + table.strides[0], 64):
            prefetch(line)
        for column in range(table.shape[1]):
            table[row, column] += np.float32(1)


def bare_pass(shape: Shape, draw: Any = None) -> Runner:
    """Reads and writes each of a batch's rows once, with no gradient and no state.

    The rows are sorted and distinct before the clock starts. NumPy asks for huge pages by itself.
    """
    size, count = shape.tables * shape.rows * shape.width, numba.config.NUMBA_NUM_THREADS
    memory, pool = np.ones(size + 16, "float32"), futures.ThreadPoolExecutor(count)
    table = memory[-memory.ctypes.data % 64 // 4 :][:size].reshape(-1, shape.width)
    starts = shape.rows * np.arange(shape.tables)[:, None, None]

    def step(shares: list[np.ndarray]) -> None:
        helpers = [pool.submit(_add_one, table, rows) for rows in shares[1:]]
        _add_one(table, shares[0])
        futures.wait(helpers)

    draw = draw or (lambda: shape.draw(shape.batch))
    return repeating(step, lambda: np.array_split(np.unique(draw() + starts), count))


class KernelClock:
    """A runner of the same steps, which notes the time that their calls of the kernel take."""

    def __init__(self, fit: Runner) -> None:
        self.fit, self.updates, self.reads = fit, list[float](), list[float]()

    def __call__(self, steps: int) -> list[float]:
        real, reads = Launch.__call__, []

        def timed(launch: Launch, *arguments: Any) -> None:
            start, first = time.perf_counter(), launch.plan.parts[0]
            real(launch, *arguments)
            if first.mode != WRITES:
                reads.append(time.perf_counter() - start)
            elif first.value_bytes:  # and so it is no catch-up at the end of `fit`
                self.updates.append(time.perf_counter() - start)
                self.reads.append(sum(reads))
                reads.clear()

        with mock.patch.object(Launch, "__call__", timed):
            return self.fit(steps)

    def times(self) -> dict[str, float]:
        """The median milliseconds of a step's update, and of all its look-ups."""
        parts = {"update": self.updates, "reads": self.reads}
        return {name: 1e3 * float(np.median(each or [0])) for name, each in parts.items()}
