"""Exchanges rows between the ranks of `DistributedDataParallel`.

Private API: DDP's list of parameters to ignore.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Dense, Gradient, Rows
from keras_sparse_opt.core.shards import is_local
from keras_sparse_opt.core.tensors import Tensor, Variable, compute_dtype
from keras_sparse_opt.runtime.interface import Control, Replicas
from keras_sparse_opt.runtime.patches import Patches
from keras_sparse_opt.runtime.row_access import RowAccess
from keras_sparse_opt_torch.shards import IGNORED, is_distributed, named_parameters
from keras_sparse_opt_torch.storage import read

NOT_SET_UP = Cause(
    "`DistributedDataParallel` exchanges whole gradients",
    "Call `kso.attach(model)` or `kso.exchange_rows(model)` after `compile`",
    "large",
)
_NONE, _DENSE = -1, -2  # in place of a count of rows


@dataclasses.dataclass
class _Member:
    """A table that DDP ignores. `watched` is true from `scale_loss` to its backward pass."""

    group: Any
    watched: bool = False

    def end_watch(self) -> bool:
        """Returns whether it was watched."""
        was_watched, self.watched = self.watched, False
        return was_watched

    def average_unwatched(self, gradient: torch.Tensor) -> torch.Tensor | None:
        """Does DDP's job, so that the ranks stay in step under any other optimizer."""
        if self.end_watch():
            return None
        total = gradient.to_dense() / dist.get_world_size(self.group)
        dist.all_reduce(total, group=self.group)
        return total.to_sparse(gradient.sparse_dim()) if gradient.is_sparse else total


_members = WeakIdKeyDictionary()


class TorchReplicas(Replicas):
    def __init__(self, rows: RowAccess) -> None:
        self.rows = rows

    def exchange(
        self, gradients: Sequence[Gradient | None], variables: Sequence[Variable]
    ) -> Sequence[Gradient | None]:
        with torch.no_grad():
            return _exchange(self.rows, gradients, variables)

    def on_each(self, function: Callable[[], None], variables: Sequence[Variable]) -> None:
        with torch.no_grad():
            function()

    def run_if_all(
        self,
        control: Control,
        flag: Tensor,
        function: Callable[[], None],
        variables: Sequence[Variable],
    ) -> Tensor:
        flag = _on_all_ranks(flag, variables)
        return super().run_if_all(control, flag, function, variables)

    def see_different_batches(self) -> bool:
        return is_distributed() and dist.get_world_size() > 1

    def spans_processes(self, variable: Variable) -> bool:
        return is_distributed()

    def is_chief(self, variable: Variable) -> bool:
        return not is_distributed() or dist.get_rank() == 0

    def wait_for_all(self, variable: Variable) -> None:
        if is_distributed():
            dist.barrier()

    def needs_set_up(self) -> bool:
        return is_distributed()

    def exchange_rows(
        self, model: keras.Model, tables: Sequence[Variable], patches: Patches
    ) -> None:
        _set_up(model, [table.value for table in tables if not is_local(table)], patches)


def expect(parameter: torch.Tensor) -> bool:
    """Notes that an exchange will follow this backward pass, if the parameter takes part in one."""
    if member := _members.get(parameter):
        member.watched = True
    return member is not None


def _set_up(model: keras.Model, tables: Sequence[torch.Tensor], patches: Patches) -> None:
    tables = [table for table in tables if table not in _members]
    if not is_distributed() or not tables:
        return
    if keras_internals.ddp_model(model) is not None:
        raise ValueError(
            "Expected a model that has not run yet. Received: one that `DistributedDataParallel` "
            "wraps already. Call `kso.exchange_rows` before `fit`, `evaluate` and `predict`."
        )
    group = None
    if distribution := keras.distribution.distribution():
        group = distribution.device_mesh.backend_mesh.get_group(distribution.batch_dim_name)
    for table in tables:
        member = _members[table] = _Member(group)
        patches.on_undo(_members.pop, table)
        patches.on_undo(table.register_hook(member.average_unwatched).remove)
    named = named_parameters(model).items()
    ignored = [name for name, parameter in named if parameter in _members]
    patches.set(model, IGNORED, [*getattr(model, IGNORED, ()), *ignored])
    patches.on_undo(keras_internals.drop_ddp, model)  # it would go on ignoring the tables
    if not any(p.requires_grad and p not in _members for _, p in named):
        # DDP refuses a model with nothing left to exchange, so the model stands in for it.
        keras_internals.skip_ddp(model)
        tables = [variable.value for variable in model.weights if not is_local(variable)]
    for table in tables:
        dist.broadcast(table.detach(), group=group, group_src=0)


def _members_among(parameters: Sequence[torch.Tensor]) -> dict[int, _Member]:
    """Returns the members by position, and stops watching them, as the step has come."""
    found = {i: _members[p] for i, p in enumerate(parameters) if p in _members} if _members else {}
    for member in found.values():
        member.end_watch()
    return found


def _on_all_ranks(flag: torch.Tensor, variables: Sequence[Variable]) -> torch.Tensor:
    """DDP's own gradients are the same on all ranks. Only those that it ignores can differ."""
    members = list(_members_among([read(variable) for variable in variables]).values())
    if not (members or any(map(is_local, variables))):
        return flag
    agreed = flag.to(torch.int32)
    dist.all_reduce(agreed, dist.ReduceOp.MIN, group=members[0].group if members else None)
    return agreed.bool()


def _exchange(
    access: RowAccess, gradients: Sequence[Gradient | None], variables: Sequence[Variable]
) -> Sequence[Gradient | None]:
    """Averages the gradients of the tables that DDP ignores."""
    if not (members := list(_members_among([read(variable) for variable in variables]))):
        return gradients
    gradients = list(gradients)
    sizes = []
    for i in members:
        gradient = gradients[i]
        if isinstance(gradient, Rows):
            gradient = gradients[i] = access.merge(gradient, variables[i].shape[0])
        sizes.append(
            len(gradient.ids) if isinstance(gradient, Rows) else _DENSE if gradient else _NONE
        )
    first = variables[members[0]].value
    group = _members[first].group
    all_sizes = _gathered(torch.tensor(sizes, device=first.device), group).T.tolist()
    for i, counts in zip(members, all_sizes, strict=True):
        if _DENSE in counts:
            gradients[i] = _dense_mean(access, gradients[i], variables[i], group)
        elif max(counts) != _NONE:
            gradients[i] = _row_mean(gradients[i], variables[i], counts, group)
    return gradients


def _gathered(tensor: torch.Tensor, group: Any) -> torch.Tensor:
    result = tensor.new_empty((dist.get_world_size(group), *tensor.shape))
    dist.all_gather(list(result.unbind()), tensor, group=group)
    return result


def _dense_mean(access: RowAccess, local: Gradient | None, variable: Variable, group: Any) -> Dense:
    if local is None:
        values = torch.zeros_like(variable.value, dtype=getattr(torch, compute_dtype(variable)))
    else:
        values = access.densify(local, variable) if isinstance(local, Rows) else local.values
    values = values / dist.get_world_size(group)
    dist.all_reduce(values, group=group)
    return Dense(values, cause=local.cause if local else None)


def _row_mean(local: Gradient | None, variable: Variable, counts: list[int], group: Any) -> Rows:
    table, longest = variable.value, max(counts)
    ids = table.new_zeros(longest, dtype=torch.int64)
    dtype = getattr(torch, compute_dtype(variable))
    values = table.new_zeros((longest, *table.shape[1:]), dtype=dtype)
    if isinstance(local, Rows):
        ids[: len(local.ids)] = local.ids
        torch.div(local.values, len(counts), out=values[: len(local.ids)])
    ids, values = (
        torch.cat([part[: max(count, 0)] for part, count in zip(parts, counts, strict=True)])
        for parts in (_gathered(ids, group), _gathered(values, group))
    )
    return Rows(ids, values, inside=bool(table.is_cpu and (ids < len(table)).all()))
