"""Goes over the scores of all classes a slice at a time, so that few are held at once."""

import functools
import math
from collections.abc import Callable
from typing import Any

from keras import ops

from keras_sparse_opt.core.tensors import Tensor, dtype_of
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.runtime.row_access import is_inside
from keras_sparse_opt.tables.id_maps import IdMap
from keras_sparse_opt.tables.table import Table

LOWEST = -1e30  # a score that counts for nothing, and unlike -inf makes no NaN
_SCORES = 2**22  # in one slice
_CLASSES = 2**16  # in one, if the batch's size is a symbol of an export


def scores_of(hidden: Tensor, rows: Tensor, offsets: Tensor | None, dtype: str) -> Tensor:
    """The product is in the dtype of `hidden`, and the rest in `dtype`."""
    scores = ops.cast(ops.matmul(hidden, ops.transpose(ops.cast(rows, hidden.dtype))), dtype)
    return scores if offsets is None else scores + ops.cast(offsets, dtype)


class AllClasses:
    """The scores of a matrix of hidden vectors. `bias` is a table of one column, or `None`."""

    def __init__(
        self, hidden: Tensor, table: Table, bias: Table | None, id_map: IdMap, dtype: str
    ) -> None:
        self.hidden, self.size, self.id_map, self.dtype = hidden, id_map.size, id_map, dtype
        self._vectors, self._biases = table.scanner(), bias and bias.scanner()

    def scores(self, first: Any = 0, count: Any = None, offsets: Tensor | None = None) -> Tensor:
        """Returns the scores of `count` classes from `first` on, or by default of all."""
        count = self.size if count is None else count
        if self.id_map.id_shape:  # a row that has no key is no class
            is_used = self.id_map.is_in_use(ops.arange(0, count, dtype="int32") + first)
            offsets = ops.where(is_used, 0.0 if offsets is None else offsets, LOWEST)
        if self._biases:
            biases = ops.cast(self._biases(first, count)[:, 0], self.dtype)
            offsets = biases if offsets is None else ops.cast(offsets, self.dtype) + biases
        return scores_of(self.hidden, self._vectors(first, count), offsets, self.dtype)

    def log_normaliser(self) -> Tensor:
        def add(total: Tensor, scores: Tensor, first: Tensor) -> Tensor:
            return ops.logsumexp(ops.stack([total, ops.logsumexp(scores, axis=1)]), axis=0)

        return self._fold(add, ops.zeros_like(self.hidden[:, 0], self.dtype) + LOWEST, 1)

    def top_k(self, k: int, classes: int, left_out: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the best scores and their rows, or -inf and -1 where too few are left.

        Args:
            classes: The rows from this one on are left out for all.
            left_out: A matrix that has for each vector its other such rows, or -1.
        """
        top_k = current_backend().rows.top_k

        def merge(best: tuple[Tensor, Tensor], scores: Tensor, first: Tensor) -> Any:
            if classes < self.size:
                is_class = ops.arange(0, ops.shape(scores)[1], dtype="int32") + first < classes
                scores = ops.where(is_class, scores, LOWEST)
            values, ids = top_k(scores if left_out is None else _less(scores, left_out - first), k)
            ids = ops.concatenate([best[1], ops.cast(ids, "int32") + first], axis=1)
            return top_k(ops.concatenate([best[0], values], axis=1), k, ids)

        zeros = ops.tile(ops.zeros_like(self.hidden[:, :1], self.dtype), (1, k))
        scores, ids = self._fold(merge, (zeros + LOWEST, ops.cast(zeros, "int32")), k)
        is_none = scores < LOWEST / 2
        return ops.where(is_none, -math.inf, scores), ops.where(is_none, -1, ids)

    def _fold(self, function: Callable[[Any, Tensor, Tensor], Any], state: Any, least: int) -> Any:
        """Folds `function(state, scores, first_class)` over the slices, which may overlap."""
        size, count = self.size, ops.shape(self.hidden)[0]
        is_symbol = not (isinstance(count, int) or ops.is_tensor(count))
        if ops.is_tensor(count):
            length = ops.clip(_SCORES // ops.maximum(count, 1), least, size)
        elif (length := max(_CLASSES if is_symbol else _SCORES // max(count, 1), least)) >= size:
            return function(state, self.scores(), 0)

        def step(index: Tensor, state: Any) -> Any:
            first = (ops.minimum if ops.is_tensor(index) else min)(index * length, size - length)
            is_repeated = ops.arange(0, length, dtype="int32") < index * length - first
            return function(
                state, self.scores(first, length, ops.where(is_repeated, LOWEST, 0.0)), first
            )

        slices = (size + length - 1) // length
        if is_symbol:  # ONNX's converter takes no loop that reads the batch
            return functools.reduce(lambda state, index: step(index, state), range(slices), state)
        return ops.fori_loop(0, slices, current_backend().control.recomputed(step), state)


def _less(scores: Tensor, columns: Tensor) -> Tensor:
    """Lowers each row's scores at its own columns, so that they count for nothing."""
    rows, length = ops.cumsum(ops.ones_like(columns), axis=0) - 1, ops.shape(scores)[1]
    # One more column takes those outside. LiteRT has no scatter that adds.
    places = ops.stack([rows, ops.where(is_inside(columns, length), columns, length)], axis=-1)
    lowest = ops.reshape(ops.zeros_like(columns, dtype_of(scores)) + LOWEST, (-1,))
    padded = ops.pad(scores, [(0, 0), (0, 1)])
    return ops.scatter_update(padded, ops.reshape(places, (-1, 2)), lowest)[:, :-1]
