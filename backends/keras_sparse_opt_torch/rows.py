"""Rows on any torch device: in place, with static shapes, and without waiting for the device."""

import torch

from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.tensors import Variable, as_column
from keras_sparse_opt.runtime.row_access import RowAccess, is_inside, redirect_outside_ids
from keras_sparse_opt_torch.storage import is_on_host, read, writable


class TorchRows(RowAccess):
    def merge(self, rows: Rows, size: int) -> Rows:
        ids = rows.ids.long()
        if not rows.inside:
            ids = torch.where(is_inside(ids, size), ids, size)
        ordered, order = torch.sort(ids)
        first = torch.ones_like(ordered, dtype=torch.bool)
        torch.ne(ordered[1:], ordered[:-1], out=first[1:])
        segments = torch.empty_like(order).index_copy_(0, order, torch.cumsum(first, 0) - 1)
        if rows.inside and is_on_host(ids):
            distinct = ordered[first]
            sums = _sum_into(rows.values, segments, len(distinct))
            return Rows(distinct, sums, distinct=True, inside=True)
        # The number of distinct ids would have to come from the device, so pad to its bound.
        count = min(len(ids), size + 1)
        distinct = ids.new_full((count,), size).index_copy_(0, segments, ids)
        sums = _sum_into(rows.values, segments, count)
        sums.masked_fill_(as_column(distinct == size, sums.ndim), 0)
        return Rows(distinct, sums, distinct=True)

    def sum_into(self, values: torch.Tensor, ids: torch.Tensor, size: int) -> torch.Tensor:
        return _sum_into(values, torch.where(is_inside(ids, size), ids, size), size + 1)[:size]

    def gather(self, variable: Variable, rows: Rows) -> torch.Tensor:
        ids = rows.ids if rows.inside else rows.ids.clamp(0, variable.shape[0] - 1)
        return read(variable).index_select(0, ids)

    def scatter(self, variable: Variable, rows: Rows, values: torch.Tensor) -> None:
        ids, values = redirect_outside_ids(read(variable), rows, values)
        writable(variable).index_copy_(0, ids.long(), values)


def _sum_into(values: torch.Tensor, ids: torch.Tensor, size: int) -> torch.Tensor:
    # index_add_ is deterministic on the CPU, and on a GPU when torch is asked to be.
    return values.new_zeros((size, *values.shape[1:])).index_add_(0, ids, values)
