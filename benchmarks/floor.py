"""What a step's update can't go below, and the time that the kernel takes for it."""

import time
from collections.abc import Callable
from concurrent import futures
from typing import Any
from unittest import mock

import numba
import numpy as np

from benchmarks.ids import Shape
from benchmarks.timing import Runner, repeating
from keras_sparse_opt.cpu import threads
from keras_sparse_opt.cpu.skeleton import prefetch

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


def bare_pass(shape: Shape) -> Runner:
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

    return repeating(
        step, lambda: np.array_split(np.unique(shape.draw(shape.batch) + starts), count)
    )


def with_kernel_clock(fit: Runner, seconds: list[float]) -> Runner:
    """The same steps. It notes how long each one's last call of the kernel, the update, took."""
    real: Callable[..., None] = threads.Schedule.run

    def run(steps: int) -> list[float]:
        calls = []

        def timed(*arguments: Any) -> None:
            start = time.perf_counter()
            real(*arguments)
            calls.append(time.perf_counter() - start)

        with mock.patch.object(threads.Schedule, "run", timed):
            times = fit(steps)
        seconds.extend(np.reshape(calls, (steps + 1, -1))[1:, -1])
        return times

    return run
