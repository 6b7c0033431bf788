"""The engine that gathers and scatters rows in place, on any device."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Dense
from keras_sparse_opt.core.tensors import size_of
from keras_sparse_opt.rules.formula import Formula
from keras_sparse_opt.runtime.engine import Engine, Read, Update, Work
from keras_sparse_opt.runtime.tensor_engines import NativeEngine, new_values, step
from keras_sparse_opt_torch.engines import padded
from keras_sparse_opt_torch.storage import is_on_host, read, writable

STRIDED = Cause("the variable's memory isn't contiguous and aligned")
_STATELESS = Cause("on torch, `stateless_apply` returns a copy of the table", "Use `apply`")

_SMALL = 2**15  # elements; above this, the extra copy costs more than the launches


class InPlace(Engine):
    """An engine that writes the variables in place, through `writable`."""

    def copy_cause(self, update: Update) -> Cause | None:
        return _STATELESS if keras_internals.stateless_scope() else None


class TorchEngine(InPlace, NativeEngine):
    def run(self, updates: Sequence[Update], forced: str) -> None:
        """Runs each device's updates in its scope, as `keras.ops` move all to the current one."""
        by_device: dict[torch.device, list[Update]] = {}
        for update in updates:
            by_device.setdefault(read(update.variables[0]).device, []).append(update)
        for group in by_device.values():
            with self.rows.storage.on_device_of(group[0].variables[0]):
                self._run_on_one_device(self._with_own_scalars(group), forced)

    def read(self, work: Read) -> torch.Tensor:
        with self.rows.storage.on_device_of(work.variables[0]):
            return super().read(*self._with_own_scalars([work]))

    def _run_on_one_device(self, updates: Sequence[Update], forced: str) -> None:
        groups: dict[Any, list[Update]] = {}
        others = []
        for update in updates:
            rows, table = update.gradient, update.variables[0]
            if isinstance(rows, Dense) or is_on_host(rows.ids) or (rows.distinct and rows.inside):
                others.append(self._summed(update, forced))
            elif len(rows.ids) and size_of(table):
                rows = self.rows.merge(rows, table.shape[0]) if rows.pooling else rows
                update = dataclasses.replace(update, gradient=rows)
                groups.setdefault(padded.kind_of(update), []).append(update)
        for group in groups.values():
            padded.step_together(group)
        _step_grouped(others, functools.partial(step, self.rows))

    def _with_own_scalars(self, works: Sequence[Work]) -> list[Any]:
        """Moves the scalars to the tables' device. Works that shared theirs still do."""
        table, storage = works[0].variables[0], self.rows.storage
        given = {id(work.scalars): work.scalars for work in works}
        moved = {
            k: {n: storage.to_device_of(v, table) for n, v in each.items()}
            for k, each in given.items()
        }
        return [dataclasses.replace(work, scalars=moved[id(work.scalars)]) for work in works]


def _step_grouped(updates: Sequence[Update], generic: Callable[[Update], None]) -> None:
    """Steps many small dense variables at once, so that the launches don't grow with their number.

    torch's `_foreach` ops can't express every rule, so the rule runs once on the variables laid end
    to end, and one `_foreach_copy_` writes the results back.
    """
    groups: dict[Any, list[tuple[Update, list[torch.Tensor]]]] = {}
    for update in updates:
        formula, gradient = update.formula, update.gradient
        has_rows = update.table or any(array.per_row for array in formula.arrays)
        is_whole = isinstance(gradient, Dense) and gradient.mask is None and not has_rows
        if is_whole and isinstance(formula, Formula) and gradient.values.numel() <= _SMALL:
            tensors = [writable(variable) for variable in update.variables]
            key = (formula.has_weight_decay, formula.has_limit, tensors[0].dtype)
            groups.setdefault(key, []).append((update, tensors))
        else:
            generic(update)
    for group in groups.values():
        columns = list(zip(*(tensors for _, tensors in group), strict=True))
        flat_gradient = _flat([update.gradient.values for update, _ in group])
        new = new_values(group[0][0], [_flat(column) for column in columns], flat_gradient)
        targets = [tensor for column in columns for tensor in column]
        sources = [
            piece
            for value, column in zip(new, columns, strict=True)
            for piece in torch._utils._unflatten_dense_tensors(value, column)
        ]
        torch._foreach_copy_(targets, sources)


def _flat(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch._utils._flatten_dense_tensors(tensors)
