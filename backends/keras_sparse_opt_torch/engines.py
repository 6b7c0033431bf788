"""The engines on torch: the CPU kernel on the tensors' addresses, and gather and scatter."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Dense
from keras_sparse_opt.core.tensors import size_of
from keras_sparse_opt.cpu.engine import NOT_ON_CPU, CpuEngine, Result
from keras_sparse_opt.runtime.engine import Engine, Job, Update
from keras_sparse_opt.runtime.interface import Storage
from keras_sparse_opt.runtime.tensor_engines import NativeEngine
from keras_sparse_opt_torch import grouping, padded
from keras_sparse_opt_torch.storage import is_on_host, read, writable
from keras_sparse_opt_torch.team import team

if TYPE_CHECKING:
    from keras_sparse_opt.cpu.launch import Launch, Operands

STRIDED = Cause("the variable's memory isn't contiguous and aligned")
_STATELESS = Cause("on torch, `stateless_apply` returns a copy of the table", "Use `apply`")


class InPlace(Engine):
    """It writes through `writable`."""

    def copy_cause(self, update: Update) -> Cause | None:
        return _STATELESS if keras_internals.stateless_scope() else None


class TorchEngine(InPlace, NativeEngine):
    def run(self, jobs: Sequence[Job], forced: str) -> None:
        """Each device's updates run in its scope, since `keras.ops` move all to the current one."""
        by_device: dict[torch.device, list[Update]] = {}
        for job in jobs:
            by_device.setdefault(read(job.update.variables[0]).device, []).append(job.update)
        for updates in by_device.values():
            with self.rows.storage.on_device_of(updates[0].variables[0]):
                self._run_on_one_device(self._with_own_scalars(updates), forced)

    def read(self, job: Job) -> torch.Tensor:
        with self.rows.storage.on_device_of(job.update.variables[0]):
            return super().read(Job(*self._with_own_scalars([job.update])))

    def step_all(self, updates: Sequence[Update]) -> None:
        grouping.run(updates, self.step)

    def _run_on_one_device(self, updates: Sequence[Update], forced: str) -> None:
        groups: dict[Any, list[Update]] = {}
        others = []
        for update in updates:
            rows, table = update.gradient, update.variables[0]
            if isinstance(rows, Dense) or is_on_host(rows.ids) or (rows.distinct and rows.inside):
                others.append(Job(update))
            elif len(rows.ids) and size_of(table):
                rows = self.rows.merge(rows, table.shape[0]) if rows.pooling else rows
                update = dataclasses.replace(update, gradient=rows)
                groups.setdefault(padded.kind_of(update), []).append(update)
        for group in groups.values():
            padded.step_together(group)
        super().run(others, forced)

    def _with_own_scalars(self, updates: Sequence[Update]) -> list[Update]:
        """Those that shared their scalars still do."""
        table, storage = updates[0].variables[0], self.rows.storage
        given = {id(update.scalars): update.scalars for update in updates}
        own = {
            k: {n: storage.to_device_of(v, table) for n, v in each.items()}
            for k, each in given.items()
        }
        return [dataclasses.replace(u, scalars=own[id(u.scalars)]) for u in updates]


class TorchCpuEngine(InPlace, CpuEngine):
    # Here the kernel is one cheap call, where the native path is dozens.
    smallest_table = 2**12
    smallest_matrix = 2**15

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def out_of_reach(self, update: Update) -> Cause | None:
        tensors = [read(variable) for variable in update.variables]
        given = update.gradient.values
        if not all(map(is_on_host, tensors)) or not (given is None or is_on_host(given)):
            return NOT_ON_CPU
        return None if all(tensor.is_contiguous() for tensor in tensors) else STRIDED

    def run(self, jobs: Sequence[Job], forced: str) -> None:
        with self.storage.on_device_of(jobs[0].update.variables[0]):
            super().run(jobs, forced)

    def call(self, launch: "Launch", operands: "Operands") -> None:
        tensors = [writable(variable) for variable in operands.variables]
        inputs = [tensor.cpu().contiguous() for tensor in operands.inputs]
        # A gradient that is a view of a table would change under the kernel's feet.
        written = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        inputs = [t.clone() if t.untyped_storage().data_ptr() in written else t for t in inputs]
        _launch(launch, tensors, inputs, operands)
        # Autograd must see the write, to refuse a stale graph that saved these tensors.
        torch.autograd.graph.increment_version(tensors)

    def fill(self, launch: "Launch", operands: "Operands", result: Result) -> torch.Tensor:
        if result.stored is None:
            new = torch.empty(result.shape, dtype=getattr(torch, result.dtype), device="cpu")
        else:
            new = result.stored.contiguous()
        inputs = [tensor.cpu().contiguous() for tensor in operands.inputs]
        _launch(launch, list(map(read, operands.variables)), [*inputs, new], operands)
        return new


def _launch(
    launch: "Launch", tensors: list[torch.Tensor], inputs: list[torch.Tensor], operands: "Operands"
) -> None:
    groups = (tensors, inputs, operands.histories)
    own, given, histories = ([(t.data_ptr(), t.nbytes) for t in group] for group in groups)
    launch(own, given, [float(scalar) for scalar in operands.scalars], histories, team())
