"""The engine that runs the CPU kernel on the tensors' addresses."""

import ctypes
import functools
import os
from collections.abc import Sequence
from typing import Any

import keras
import torch

from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.cpu.call import Call, Operands, Result, Team
from keras_sparse_opt.cpu.engine import NOT_ON_CPU, CpuEngine
from keras_sparse_opt.runtime.engine import Job, Runner, Work
from keras_sparse_opt.runtime.interface import Storage
from keras_sparse_opt_torch.engines.native import STRIDED, InPlace
from keras_sparse_opt_torch.storage import is_on_host, read, writable

_PID = os.getpid()


class TorchCpuEngine(InPlace, CpuEngine):
    # Here the kernel is one cheap call, where the native path is dozens.
    smallest_table = smallest_step = 2**12

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def out_of_reach(
        self, variables: Sequence[Variable], given: Tensor | None, writes: bool
    ) -> Cause | None:
        tensors = [read(variable) for variable in variables]
        if not all(map(is_on_host, tensors)) or not (given is None or is_on_host(given)):
            return NOT_ON_CPU
        return None if all(tensor.is_contiguous() for tensor in tensors) else STRIDED

    def runner(self, jobs: Sequence[Job], forced: str) -> Runner:
        with self.storage.on_device_of(jobs[0].work.variables[0]):
            replay = super().runner(jobs, forced)

        def on_the_host(works: Sequence[Work]) -> Any:
            with keras.device("cpu"):
                return replay(works)

        return on_the_host if self.storage.other_device(jobs[0].work.variables[0]) else replay

    def call(
        self, launch: Call, operands: Operands, results: Sequence[Result], writes: bool
    ) -> Sequence[Tensor]:
        tables = list(map(writable if writes else read, operands.variables))
        inputs = [tensor.cpu().contiguous() for tensor in operands.inputs]
        if writes:  # a gradient that is a view of a table would change under the kernel's feet
            written = {table.untyped_storage().data_ptr() for table in tables}
            inputs = [t.clone() if t.untyped_storage().data_ptr() in written else t for t in inputs]
            # Autograd must see the write, to refuse a stale graph that saved these tensors.
            torch.autograd.graph.increment_version(tables)
        new = list(map(_memory_for, results))
        tensors = [*tables, *inputs, *new, *operands.histories]
        sizes = tuple([tensor.nbytes for tensor in tensors])
        launch([tensor.data_ptr() for tensor in tensors], sizes, operands.scalars, team())
        return new


def _memory_for(result: Result) -> torch.Tensor:
    if result.stored is not None:
        return result.stored.contiguous()
    return torch.empty(result.shape, dtype=getattr(torch, result.dtype), device="cpu")


def team() -> Team | None:
    """Returns torch's OpenMP threads, which after each op spin on the cores that ours would need.

    It is `None` where torch has no OpenMP, and in a forked process, where its threads are gone.
    """
    if os.getpid() != _PID or (parallel := _parallel()) is None:
        return None
    size = torch.get_num_threads()
    # Always the whole team, since OpenMP ends the threads that a region leaves out.
    return Team(size, lambda function, argument, _: parallel(function, argument, size, 0), 2**13)


@functools.cache
def _parallel() -> Any:
    try:  # looked up through torch's own library, to find the runtime that torch uses
        function = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return None
    function.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    function.restype = None
    return function
