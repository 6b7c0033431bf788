"""Rows on any torch device: in place, with static shapes, and without waiting for the device."""

import torch
from torch.nn import functional

from keras_sparse_opt.core.gradients import Pooling, Rows
from keras_sparse_opt.core.pooled import bags_of
from keras_sparse_opt.core.tensors import Variable, as_column, dtype_of
from keras_sparse_opt.runtime.row_access import RowAccess, is_inside
from keras_sparse_opt_torch import softmax
from keras_sparse_opt_torch.engines import padded
from keras_sparse_opt_torch.storage import is_on_host, read, writable


class TorchRows(RowAccess):
    sampled_losses = staticmethod(softmax.sampled_losses)

    def merge(self, rows: Rows, size: int) -> Rows:
        ids = rows.ids.long()
        if not rows.inside:
            ids = torch.where(is_inside(ids, size), ids, size)
        ordered, is_first, _, segments = padded.Runs.of(ids)
        if rows.inside and is_on_host(ids):
            distinct = ordered[is_first]
            sums = self._sums(rows, segments, len(distinct))
            return Rows(distinct, sums, distinct=True, inside=True)
        # The number of distinct ids would have to come from the device, so pad to its bound.
        count = min(len(ids), size + 1)
        distinct = ids.new_full((count,), size).index_copy_(0, segments, ids)
        sums = self._sums(rows, segments, count)
        sums.masked_fill_(as_column(distinct == size, sums.ndim), 0)
        return Rows(distinct, sums, distinct=True)

    def sum_into(self, values: torch.Tensor, ids: torch.Tensor, size: int) -> torch.Tensor:
        return _sum_into(values, torch.where(is_inside(ids, size), ids, size), size + 1)[:size]

    def _sums(self, rows: Rows, places: torch.Tensor, size: int) -> torch.Tensor:
        if rows.pooling:
            return self.sum_rows(rows, places, size)
        return _sum_into(rows.values, places, size)

    def pool(
        self, matrix: torch.Tensor, ids: torch.Tensor, pooling: Pooling, dtype: str
    ) -> torch.Tensor:
        if pooling.is_single or dtype_of(matrix) != dtype:  # its sums would be rounded to 16 bits
            return super().pool(matrix, ids, pooling, dtype)
        # It wants each bag's ids together. Those outside go to one more bag, which is cut off.
        inside = is_inside(ids, len(matrix))
        bags, order = torch.where(inside, bags_of(ids, pooling), pooling.size).sort(stable=True)
        starts = torch.searchsorted(bags, torch.arange(pooling.size + 1, device=bags.device))
        ids = torch.where(inside, ids, 0).long()[order]
        weights = None if pooling.weights is None else pooling.weights[order]
        return functional.embedding_bag(
            ids, matrix, starts, mode="sum", per_sample_weights=weights
        )[:-1]

    def take(self, tensor: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """Gathers by `index_select`. ONNX and LiteRT refuse Keras's `take` for integers."""
        return tensor.index_select(0, ids.reshape(-1)).reshape(*ids.shape, *tensor.shape[1:])

    def top_k(
        self, matrix: torch.Tensor, k: int, ids: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        values, places = torch.topk(matrix, k)  # Keras sorts whole rows, which no converter takes
        return values, places if ids is None else ids.gather(1, places)

    def gather(self, variable: Variable, rows: Rows) -> torch.Tensor:
        ids = rows.ids if rows.inside else rows.ids.clamp(0, variable.shape[0] - 1)
        return read(variable).index_select(0, ids)

    def scatter(self, variable: Variable, rows: Rows, values: torch.Tensor) -> None:
        table, ids = writable(variable), rows.ids.long()
        if len(ids) and not rows.inside:
            size = len(table)
            ids, sources, has_rows = padded.in_turn(ids, is_inside(ids, size), [len(ids)], size)
            values = torch.where(as_column(has_rows, values.ndim), values[sources], table[ids])
        table.index_copy_(0, ids, values)


def _sum_into(values: torch.Tensor, ids: torch.Tensor, size: int) -> torch.Tensor:
    # index_add_ is deterministic on the CPU, and on a GPU when torch is asked to be.
    return values.new_zeros((size, *values.shape[1:])).index_add_(0, ids, values)
