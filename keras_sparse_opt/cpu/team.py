"""The kernels' own threads, which live in native code and so never wait for the interpreter.

numba's thread pools break in a forked process or when two threads call at once. Python's would
take the GIL before and after each call. These wait on CPython's portable locks, which need no GIL.
"""

import collections
import contextlib
import ctypes
import os
from typing import Any

import numba
import numpy as np
from llvmlite import ir

from keras_sparse_opt.cpu.call import Team, data_of
from keras_sparse_opt.cpu.skeleton import compiled, on_words, pointer

# The words at a helper's address. Releasing the first lock offers it a call, and it releases the
# second when it has made one.
_OFFER, _DONE, _FUNCTION, _ARGUMENT = range(4)
_SPINS = 2**13  # tries of a lock before sleeping on it, which take a few tenths of a millisecond

_WORD = ctypes.c_void_p
_new_lock = ctypes.PYFUNCTYPE(_WORD)(("PyThread_allocate_lock", ctypes.pythonapi))
_start = ctypes.PYFUNCTYPE(None, _WORD, _WORD)(("PyThread_start_new_thread", ctypes.pythonapi))
_hold = ctypes.PYFUNCTYPE(None, _WORD, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_acquire = numba.types.ExternalFunction("PyThread_acquire_lock", numba.intc(numba.intp, numba.intc))
_release = numba.types.ExternalFunction("PyThread_release_lock", numba.void(numba.intp))

_helpers: list[np.ndarray] = []
_idle = collections.deque[int]()  # their addresses


def own_team() -> Team:
    return Team(numba.config.NUMBA_NUM_THREADS, _run)


def _run(function: int, argument: int, count: int) -> None:
    """Takes the helpers that no other call has. Threads claim tasks, so any number will do."""
    while len(_helpers) < count - 1:
        _add_helper()
    taken: list[int] = []
    try:
        with contextlib.suppress(IndexError):
            taken.extend(_idle.pop() for _ in range(count - 1))
        words = np.array([function, argument, len(taken), *taken], "int64")
        _lead.ctypes(data_of(words))
    finally:
        _idle.extend(taken)


def _add_helper() -> None:
    locks = _new_lock(), _new_lock()
    for lock in locks:
        _hold(lock, 0)
    _helpers.append(words := np.array([*locks, 0, 0], "int64"))
    _start(_serve.address, data_of(words))
    _idle.append(data_of(words))


def _forget_helpers() -> None:
    _helpers.clear()
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_helpers)


@on_words
def _call(builder: Any, function: Any, argument: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [argument.type]).as_pointer()
    builder.call(builder.inttoptr(function, kind), [argument])


@compiled
def _serve(address: Any) -> None:
    helper = pointer(address, np.int64)
    offer, done = helper[_OFFER], helper[_DONE]
    while _acquire(offer, 1):
        _call(helper[_FUNCTION], helper[_ARGUMENT])
        _release(done)


@compiled
def _lead(address: Any) -> None:
    """Takes a function, its argument, a count and that many helpers. All return before it does."""
    words = pointer(address, np.int64)
    function, argument, count = words[0], words[1], words[2]
    for i in range(count):
        helper = pointer(words[3 + i], np.int64)
        helper[_FUNCTION], helper[_ARGUMENT] = function, argument
        _release(helper[_OFFER])
    _call(function, argument)
    spins = 0
    for i in range(count):
        helper = pointer(words[3 + i], np.int64)
        # No task is left, so an offer that is still open is taken back.
        if not _acquire(helper[_OFFER], 0):
            while not _acquire(helper[_DONE], spins > _SPINS):
                spins += 1
