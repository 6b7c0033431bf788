"""Goes over the scores of all classes a slice at a time, so that few are held at once."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops

from keras_sparse_opt.core.tensors import Tensor
from keras_sparse_opt.runtime import backend

LOWEST = -1e30  # a score that counts for nothing, and unlike -inf makes no NaN
_SCORES = 2**22  # in one slice
_CLASSES = 2**16  # in one, if the batch's size is a symbol of an export


def scores_of(hidden: Tensor, rows: Tensor, offsets: Tensor | None, dtype: str) -> Tensor:
    """The product is in the dtype of `hidden`, and the rest in `dtype`."""
    scores = ops.cast(ops.matmul(hidden, ops.transpose(ops.cast(rows, hidden.dtype))), dtype)
    return scores if offsets is None else scores + ops.cast(offsets, dtype)


class AllClasses(NamedTuple):
    """`hidden` is a matrix, and `biases` has one column."""

    hidden: Tensor
    table: Tensor
    biases: Tensor | None
    dtype: str

    def scores(self) -> Tensor:
        offsets = None if self.biases is None else self.biases[:, 0]
        return scores_of(self.hidden, self.table, offsets, self.dtype)

    def log_normaliser(self) -> Tensor:
        def add(total: Tensor, scores: Tensor, first: Tensor) -> Tensor:
            return ops.logsumexp(ops.stack([total, ops.logsumexp(scores, axis=1)]), axis=0)

        return self._fold(add, ops.zeros_like(self.hidden[:, 0], self.dtype) + LOWEST, 1)

    def top_k(self, k: int) -> tuple[Tensor, Tensor]:
        top_k = backend.current().rows.top_k

        def merge(best: tuple[Tensor, Tensor], scores: Tensor, first: Tensor) -> Any:
            values, ids = top_k(scores, k)
            ids = ops.concatenate([best[1], ops.cast(ids, "int32") + first], axis=1)
            return top_k(ops.concatenate([best[0], values], axis=1), k, ids)

        zeros = ops.tile(ops.zeros_like(self.hidden[:, :1], self.dtype), (1, k))
        return self._fold(merge, (zeros + LOWEST, ops.cast(zeros, "int32")), k)

    def _fold(self, function: Callable[[Any, Tensor, Tensor], Any], state: Any, least: int) -> Any:
        """`function` takes the state, a slice's scores and its first class. Slices may overlap."""
        (size, width), count = self.table.shape, ops.shape(self.hidden)[0]
        is_symbol = not (isinstance(count, int) or ops.is_tensor(count))
        if ops.is_tensor(count):
            length = ops.clip(_SCORES // ops.maximum(count, 1), least, size)
        elif (length := max(_CLASSES if is_symbol else _SCORES // max(count, 1), least)) >= size:
            return function(state, self.scores(), 0)

        def step(index: Tensor, state: Any) -> Any:
            first = (ops.minimum if ops.is_tensor(index) else min)(index * length, size - length)
            is_repeated = ops.arange(0, length, dtype="int32") < index * length - first
            offsets = ops.where(is_repeated, LOWEST, 0.0)
            if self.biases is not None:
                own = ops.slice(self.biases, (first, 0), (length, 1))[:, 0]
                offsets = ops.cast(offsets, self.dtype) + ops.cast(own, self.dtype)
            rows = ops.slice(self.table, (first, 0), (length, width))
            return function(state, scores_of(self.hidden, rows, offsets, self.dtype), first)

        slices = (size + length - 1) // length
        if is_symbol:  # ONNX's converter takes no loop that reads the batch
            return functools.reduce(lambda state, index: step(index, state), range(slices), state)
        return ops.fori_loop(0, slices, backend.current().control.recomputed(step), state)
