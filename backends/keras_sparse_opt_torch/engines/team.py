"""Lends torch's OpenMP threads to the CPU kernel.

After each parallel op they spin for a while, on the very cores that threads of ours would need.
"""

import ctypes
import functools
import os
from typing import Any

import torch

from keras_sparse_opt.cpu.team import Team

_PID = os.getpid()


def team() -> Team | None:
    """`None` where torch has no OpenMP, and in a forked process, where its threads are gone."""
    if os.getpid() != _PID or (parallel := _parallel()) is None:
        return None
    size = torch.get_num_threads()
    # Always the whole team, since OpenMP ends the threads that a region leaves out.
    return Team(size, lambda function, argument, count: parallel(function, argument, size, 0))


@functools.cache
def _parallel() -> Any:
    try:  # looked up through torch's own library, to find the runtime that torch uses
        function = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return None
    function.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    function.restype = None
    return function
