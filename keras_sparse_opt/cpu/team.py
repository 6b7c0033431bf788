"""Threads for the kernel to run on.

numba's own thread pools break in a forked process or when two threads call at once. The skeleton is
a C function that runs without the GIL, so plain Python threads can run it, or a framework's own.
"""

import contextlib
import ctypes
import os
from collections.abc import Callable
from concurrent import futures
from typing import NamedTuple

_pool: futures.ThreadPoolExecutor


class Team(NamedTuple):
    """`run(function, argument, count)` calls a C function on `count` to `size` threads at once."""

    size: int
    run: Callable[[int, int, int], None]


def run_in_python_threads(function: int, argument: int, count: int) -> None:
    call = ctypes.CFUNCTYPE(None, ctypes.c_int64)(function)
    helpers: list[futures.Future[None]] = []
    try:
        with contextlib.suppress(RuntimeError):  # no new threads while the interpreter exits
            helpers.extend(_pool.submit(call, argument) for _ in range(count - 1))
        call(argument)
    finally:
        # Threads claim tasks one by one, so one that hasn't started by now isn't needed.
        for helper in [helper for helper in helpers if not helper.cancel()]:
            helper.result()


def _new_pool() -> None:
    global _pool
    _pool = futures.ThreadPoolExecutor(os.cpu_count(), "keras_sparse_opt")


_new_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)
