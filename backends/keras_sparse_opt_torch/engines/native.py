"""The engine that gathers and scatters rows in place, on any device."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Dense
from keras_sparse_opt.core.tensors import size_of
from keras_sparse_opt.runtime.engine import Engine, Job, Kind, Read, Update
from keras_sparse_opt.runtime.tensor_engines import NativeEngine
from keras_sparse_opt_torch.engines import grouping, padded
from keras_sparse_opt_torch.storage import is_on_host, read

STRIDED = Cause("the variable's memory isn't contiguous and aligned")
_STATELESS = Cause("on torch, `stateless_apply` returns a copy of the table", "Use `apply`")


class InPlace(Engine):
    """It writes through `writable`."""

    def copy_cause(self, update: Update) -> Cause | None:
        return _STATELESS if keras_internals.stateless_scope() else None


class TorchEngine(InPlace, NativeEngine):
    def run(self, jobs: Sequence[Job[Update]], forced: str) -> None:
        """Each device's updates run in its scope, since `keras.ops` move all to the current one."""
        by_device: dict[torch.device, list[Update]] = {}
        for job in jobs:
            by_device.setdefault(read(job.work.variables[0]).device, []).append(job.work)
        for updates in by_device.values():
            with self.rows.storage.on_device_of(updates[0].variables[0]):
                self._run_on_one_device(self._with_own_scalars(updates), forced)

    def read(self, job: Job[Read]) -> torch.Tensor:
        with self.rows.storage.on_device_of(job.work.variables[0]):
            return super().read(Job(*self._with_own_scalars([job.work])))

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

    def _with_own_scalars(self, works: Sequence[Kind]) -> list[Kind]:
        """Moves the scalars to the tables' device. Works that shared theirs still do."""
        table, storage = works[0].variables[0], self.rows.storage
        given = {id(work.scalars): work.scalars for work in works}
        own = {
            k: {n: storage.to_device_of(v, table) for n, v in each.items()}
            for k, each in given.items()
        }
        return [dataclasses.replace(work, scalars=own[id(work.scalars)]) for work in works]
