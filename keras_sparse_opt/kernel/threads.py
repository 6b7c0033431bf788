"""Spreads the kernel's tasks over threads.

numba's own thread pools either break in a forked process or when two threads call at once, so the
skeleton releases the GIL and plain Python threads run it.
"""

import contextlib
import os
import threading
from concurrent import futures

import numba
import numpy as np

from keras_sparse_opt.kernel import skeleton

_ELEMENTS_PER_THREAD = 2**17  # less than this isn't worth waking a thread for

_local = threading.local()
_pool: futures.ThreadPoolExecutor


def _new_pool() -> None:
    global _pool
    _pool = futures.ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS, "keras_sparse_opt")


_new_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)


def count_for(elements: int) -> int:
    return max(1, min(numba.config.NUMBA_NUM_THREADS, elements // _ELEMENTS_PER_THREAD))


def run(tasks: np.ndarray, dtype: str, scratch_bytes: int, threads: int) -> None:
    """Returns when all tasks are done. Threads claim them one by one, so a late one is harmless."""
    arguments = (tasks, np.zeros(1, "int64"), dtype, scratch_bytes)
    helpers: list[futures.Future[None]] = []
    try:
        with contextlib.suppress(RuntimeError):  # no new threads while the interpreter exits
            helpers.extend(_pool.submit(_work, *arguments) for _ in range(threads - 1))
        _work(*arguments)
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        for helper in started:
            helper.exception()  # the memory must outlive every thread that writes to it
    for helper in started:
        helper.result()


def _work(tasks: np.ndarray, next_task: np.ndarray, dtype: str, scratch_bytes: int) -> None:
    scratch = getattr(_local, "scratch", None)
    if scratch is None or scratch.nbytes < scratch_bytes:
        scratch = _local.scratch = np.empty(scratch_bytes // 8 + 1, "int64")
    skeleton.work(tasks, next_task, scratch.view(dtype))
