"""The engine that runs the CPU kernel on the tensors' addresses."""

from collections.abc import Sequence
from typing import Any

import keras
import torch

from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.cpu.call import Call, Operands, Result
from keras_sparse_opt.cpu.engine import NOT_ON_CPU, CpuEngine
from keras_sparse_opt.runtime.engine import Job, Replayer, Update, Work
from keras_sparse_opt.runtime.interface import Storage
from keras_sparse_opt_torch.engines.native import STRIDED, InPlace
from keras_sparse_opt_torch.engines.team import team
from keras_sparse_opt_torch.storage import is_on_host, read, writable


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

    def run(self, jobs: Sequence[Job[Update]], forced: str) -> None:
        self.replayer(jobs, forced)([job.work for job in jobs])

    def replayer(self, jobs: Sequence[Job[Any]], forced: str) -> Replayer:
        with self.storage.on_device_of(jobs[0].work.variables[0]):
            replay = super().replayer(jobs, forced)

        def on_the_host(works: Sequence[Work]) -> Any:
            with keras.device("cpu"):
                return replay(works)

        return on_the_host if self.storage.other_device(jobs[0].work.variables[0]) else replay

    def call(self, launch: Call, operands: Operands, result: Result | None = None) -> Tensor:
        tensors = list(map(writable, operands.variables))
        inputs = [tensor.cpu().contiguous() for tensor in operands.inputs]
        # A gradient that is a view of a table would change under the kernel's feet.
        written = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        inputs = [t.clone() if t.untyped_storage().data_ptr() in written else t for t in inputs]
        inputs += [_memory_for(result)] if result else []
        _launch(launch, [*tensors, *inputs, *operands.histories], operands.scalars)
        # Autograd must see the write, to refuse a stale graph that saved these tensors.
        torch.autograd.graph.increment_version(tensors)
        return inputs[-1] if result else None

    def fill(self, launch: Call, operands: Operands, result: Result) -> torch.Tensor:
        new = _memory_for(result)
        inputs = [tensor.cpu().contiguous() for tensor in operands.inputs]
        tensors = [*map(read, operands.variables), *inputs, new, *operands.histories]
        _launch(launch, tensors, operands.scalars)
        return new


def _memory_for(result: Result) -> torch.Tensor:
    if result.stored is not None:
        return result.stored.contiguous()
    return torch.empty(result.shape, dtype=getattr(torch, result.dtype), device="cpu")


def _launch(launch: Call, tensors: list[torch.Tensor], scalars: list[torch.Tensor]) -> None:
    sizes = tuple([tensor.nbytes for tensor in tensors])
    launch([tensor.data_ptr() for tensor in tensors], sizes, scalars, team())
