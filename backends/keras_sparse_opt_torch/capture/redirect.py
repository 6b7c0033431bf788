"""Carries one table's rows past the dense backward pass of its look-ups.

A pre-hook on each look-up takes its rows and returns `None`, which skips the dense backward. A hook
on the table then delivers them. Both are for one backward pass alone.

Private API: the id of the running backward pass, a handle's dict of hooks and a tensor's version.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch

from keras_sparse_opt.core import keras_internals, pooled
from keras_sparse_opt.core.gradients import Pooling, Rows
from keras_sparse_opt.core.tensors import dtype_of
from keras_sparse_opt_torch import bags
from keras_sparse_opt_torch.capture import pooled_gradient
from keras_sparse_opt_torch.storage import copy_of, on_device_of

pass_id: Any = getattr(torch._C, "_current_graph_task_id", None)


class Lookup(NamedTuple):
    """An autograd node that reads rows.

    Attributes:
        ids: `None` for the node of `TorchBags.pool`, which keeps its own.
        padding: An id that gets no gradient.
        mean: The node of a mean over its result, if there is one.
        sums: It has summed along the rows of `ids`, a matrix of ids that are all in the table.
    """

    node: Any
    ids: torch.Tensor | None = None
    padding: int | None = None
    mean: Any = None
    sums: bool = False


class RowRedirect:
    """One table's hooks, which Dynamo must not compile.

    Attributes:
        no_rows: An empty gradient. It is cached, so `deliver` must hand on another.
    """

    def __init__(self, parameter: torch.Tensor, lookups: list[Lookup], handles: list[Any]) -> None:
        self.parameter, self.pass_id, self.handles = parameter, pass_id(), handles
        self.shape, self.device = parameter.shape, parameter.device  # a guard may watch each use
        self.no_rows = _no_rows(self.shape, parameter.dtype, self.device)
        self.parts: list[Rows] = []
        self.from_means: dict[Any, tuple[torch.Tensor, int]] = {}
        for lookup in lookups:
            handles.append(lookup.node.register_prehook(functools.partial(self.take, lookup)))
            if lookup.mean and self._may_pool(lookup):
                handle = lookup.mean.register_hook(functools.partial(self.note, lookup.mean))
                is_alone = len(handle.hooks_dict_ref()) == 1  # another may have changed the result
                handles.append(handle) if is_alone else handle.remove()
        handles.append(parameter.register_hook(self.deliver))

    @torch.compiler.disable
    def note(self, mean: Any, results: tuple[torch.Tensor | None], _: Any) -> None:
        if results[0] is not None:
            self.from_means[mean] = results[0], results[0]._version

    @torch.compiler.disable
    def take(self, lookup: Lookup, gradients: tuple[torch.Tensor | None]) -> tuple[None] | None:
        (gradient,), (node, ids, padding, *_) = gradients, lookup
        if pass_id() != self.pass_id or gradient is None or gradient.layout != torch.strided:
            return None
        # Copies, as the caller may refill its ids, and other tables may get this same gradient.
        if ids is None:
            rows = bags.take(node, copy_of(gradient))
            assert rows.pooling
            rows.ids, weights = copy_of(rows.ids), rows.pooling.weights
            rows.pooling = rows.pooling._replace(
                weights=None if weights is None else copy_of(weights)
            )
            self.parts.append(rows)
            return None
        ids, row = copy_of(ids, self.device, torch.int64), self.shape[1:]
        if lookup.sums:
            pooling = Pooling(len(ids)) if ids.shape[1] > 1 else None
            rows = Rows(ids.view(-1), copy_of(gradient), inside=True, pooling=pooling)
        elif padding is not None:  # a gradient of zero would still step the padding row
            rows = Rows(ids[is_real := ids != padding], gradient[is_real])
        elif (source := self._before_broadcast(lookup, gradient)) is not None:
            rows = _spread(ids, copy_of(source))
        else:
            rows = Rows(ids.view(-1), copy_of(gradient).view(ids.numel(), *row))
        self.parts.append(rows)
        return (None,)

    def _may_pool(self, lookup: Lookup) -> bool:
        if lookup.ids is None or len(self.shape) != 2:
            return False
        return lookup.ids.numel() * self.shape[1] > pooled.SMALL_BATCH

    def _before_broadcast(self, lookup: Lookup, gradient: torch.Tensor) -> torch.Tensor | None:
        """A sum's gradient has a stride of zero. A mean's has been written out, by that node."""
        result, version = self.from_means.pop(lookup.mean, (gradient, -1))
        if not self._may_pool(lookup):
            return None
        axes = {axis for axis, stride in enumerate(gradient.stride()) if stride == 0}
        if result is gradient and gradient._version == version:
            axes.update(
                (axis - 2**64 * (axis >= 2**63)) % gradient.ndim for axis in lookup.mean._saved_dim
            )
        axes.discard(gradient.ndim - 1)
        first = tuple(slice(1 if axis in axes else None) for axis in range(gradient.ndim))
        return gradient[first] if axes else None

    @torch.compiler.disable
    def deliver(self, gradient: torch.Tensor) -> torch.Tensor | None:
        if pass_id() != self.pass_id:
            return None
        if not self.parts:
            return gradient.clone() if gradient.is_sparse else None
        parts, self.parts = self.parts, []
        is_rows = gradient.is_sparse and gradient.sparse_dim() == 1
        if is_rows and gradient._nnz():  # joined, as adding would sum 16-bit repeats in 16 bits
            parts.append(Rows(gradient._indices()[0], gradient._values()))
        rows = _joined(parts) if parts[1:] else parts[0]
        if rows.pooling is None or not is_rows or self.parameter.grad is not None:
            filled = pooled_gradient.filled(self.parameter, rows)
            return filled if is_rows else gradient + filled
        # `autograd.grad` returns this very tensor. `backward` makes a new one of its contents.
        self.result = pooled_gradient.holding(self.no_rows.clone(), rows)
        self.handles.append(self.parameter.register_post_accumulate_grad_hook(self.keep))
        return self.result

    @torch.compiler.disable
    def keep(self, parameter: torch.Tensor) -> None:
        if pass_id() == self.pass_id:
            pooled_gradient.set_as_grad(parameter, vars(self).pop("result"))


@functools.lru_cache(1024)
def _no_rows(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    ids = torch.empty((1, 0), dtype=torch.int64, device=device)
    values = ids.new_empty((0, *shape[1:]), dtype=dtype)
    return torch.sparse_coo_tensor(ids, values, shape, check_invariants=False)


def _spread(ids: torch.Tensor, source: torch.Tensor) -> Rows:
    """`source` broadcasts against the ids. The look-up has checked that they are in the table."""
    if source.shape[:-1] == (*ids.shape[:-1], 1):  # equal runs, which need no list of bags
        values = source.view(-1, source.shape[-1])
        return Rows(ids.view(-1), values, inside=True, pooling=Pooling(len(values)))
    with keras_internals.x64(), on_device_of(source):
        spread = pooled.Spread.of(source, (*ids.shape, source.shape[-1]))
        return dataclasses.replace(spread.at(ids, dtype_of(source)), inside=True)


def _joined(parts: list[Rows]) -> Rows:
    with keras_internals.x64(), on_device_of(parts[0].values):
        return pooled.joined(parts)
