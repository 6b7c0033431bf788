"""What a framework's bridge needs in order to call a kernel: its operands, and a team of threads.

numba's own thread pools break in a forked process or when two threads call at once. A kernel is a C
function that runs without the GIL, so plain Python threads can run it, or a framework's own.
"""

import abc
import contextlib
import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np

from keras_sparse_opt.core.tensors import Tensor, Variable

_pool: futures.ThreadPoolExecutor


class Team(NamedTuple):
    """`run(function, argument, count)` calls a C function on `count` to `size` threads at once.

    Attributes:
        grain: The fewest elements that are worth waking a thread for.
    """

    size: int
    run: Callable[[int, int, int], None]
    grain: int = 2**17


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


class Operands(NamedTuple):
    """The variables, the inputs of each update, and what they share.

    An update's inputs are whichever of its ids, bags, weights and values it has.
    """

    variables: list[Variable]
    inputs: list[Tensor]
    scalars: list[Tensor]
    histories: list[Tensor]


class Result(NamedTuple):
    """A tensor that a call gives. A look-up's `stored` rows are like it, and may be reused."""

    shape: tuple[Tensor, ...]
    dtype: str
    stored: Tensor | None = None


class Call(abc.ABC):
    """A call of a kernel. It holds no tensor, so a compiled program may keep it."""

    @abc.abstractmethod
    def __call__(
        self,
        addresses: list[int],
        sizes: tuple[int, ...],
        scalars: Sequence[Any],
        team: Team | None = None,
    ) -> None:
        """Takes contiguous memory and its bytes: the variables', the inputs', the results' and the
        histories'."""

    def on_arrays(self, arrays: Sequence[np.ndarray], scalars: Sequence[Any] = ()) -> None:
        """Makes the call on NumPy views of the memory."""
        if not all(array.flags.c_contiguous for array in arrays):
            raise ValueError("The CPU kernel needs contiguous memory. Received: a strided array")
        sizes = tuple([array.nbytes for array in arrays])
        self([array.ctypes.data for array in arrays], sizes, scalars)
