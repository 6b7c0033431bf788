"""Goes over the scores of all classes a slice at a time, so that few are held at once."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from keras_sparse_opt.core.shards import Shard, shard_of
from keras_sparse_opt.core.tensors import Tensor, dtype_of
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.runtime.row_access import is_inside
from keras_sparse_opt.tables.id_maps import IdMap
from keras_sparse_opt.tables.key_table import is_padding
from keras_sparse_opt.tables.table import Scanner, Table, scanner_of

LOWEST = -1e30  # a score that counts for nothing, and unlike -inf makes no NaN
_SCORES = 2**22  # in one slice
_CLASSES = 2**16  # in one, if the batch's size is a symbol of an export


def scores_of(hidden: Tensor, rows: Tensor, offsets: Tensor | None, dtype: str) -> Tensor:
    """The product is in the dtype of `hidden`, and the rest in `dtype`."""
    scores = ops.cast(ops.matmul(hidden, ops.transpose(ops.cast(rows, hidden.dtype))), dtype)
    if offsets is not None:
        scores += ops.cast(offsets, dtype)  # in place on torch, which fuses nothing
    return scores


@dataclasses.dataclass
class AllClasses:
    """The scores of a matrix of hidden vectors, against `size` classes.

    Attributes:
        vectors: Takes a first class and a count, as `biases` does if there are any.
        is_class: Takes a vector of rows, if some may be no class.
    """

    hidden: Tensor
    vectors: Scanner
    biases: Scanner | None
    is_class: Callable[[Tensor], Tensor] | None
    size: int
    dtype: str

    @classmethod
    def of(cls, hidden: Tensor, table: Table, bias: Table | None, id_map: IdMap, dtype: str) -> Any:
        """`bias` is a table of one column."""
        if shard_of(table.variable):
            return _InShards(hidden, table, bias, id_map, dtype)
        is_class = id_map.is_in_use if id_map.id_shape else None
        biases = bias.scanner() if bias else None
        return cls(hidden, table.scanner(), biases, is_class, id_map.size, dtype)

    def scores(self, first: Any = 0, count: Any = None, offsets: Tensor | None = None) -> Tensor:
        """Returns the scores of `count` classes from `first` on, or by default of all."""
        count = self.size if count is None else count
        if self.is_class:
            is_class = self.is_class(ops.arange(0, count, dtype="int32") + first)
            offsets = ops.where(is_class, 0.0 if offsets is None else offsets, LOWEST)
        if self.biases:
            biases = ops.cast(self.biases(first, count)[:, 0], self.dtype)
            offsets = biases if offsets is None else ops.cast(offsets, self.dtype) + biases
        return scores_of(self.hidden, self.vectors(first, count), offsets, self.dtype)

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


@dataclasses.dataclass
class _InShards:
    """`AllClasses` for a sharded table. Each shard scores all the examples, which then merge."""

    hidden: Tensor
    table: Table
    bias: Table | None
    id_map: IdMap
    dtype: str

    def scores(self) -> Tensor:
        def scores(classes: AllClasses, shard: Shard) -> list[Tensor]:
            return [classes.scores()]

        (each,), shard = self._on_each(scores, self.id_map.size), shard_of(self.table.variable)
        assert shard
        count, examples, length = each.shape
        blocks = ops.reshape(each, (count, examples, length // shard.block, shard.block))
        joined = ops.reshape(ops.transpose(blocks, (1, 2, 0, 3)), (examples, count * length))
        return joined[:, : shard.size]

    def log_normaliser(self) -> Tensor:
        def log_normaliser(classes: AllClasses, shard: Shard) -> list[Tensor]:
            return [classes.log_normaliser()]

        return ops.logsumexp(self._on_each(log_normaliser, self.id_map.size)[0], axis=0)

    def top_k(self, k: int, limit: int, left_out: Tensor | None) -> tuple[Tensor, Tensor]:
        def top_k(classes: AllClasses, shard: Shard, rows: Tensor) -> list[Tensor]:
            is_own = (rows >= 0) & ops.equal(shard.owners(rows), shard.number)
            places = ops.where(is_own, shard.places(rows), -1)
            scores, places = classes.top_k(min(k, classes.size), classes.size, places)
            return [scores, ops.where(places < 0, -1, shard.rows(places))]

        top_k.__name__ += f" {k}"
        none = ops.full((self.hidden.shape[0], 1), -1, "int32")
        each = self._on_each(top_k, limit, none if left_out is None else left_out)
        scores, rows = (ops.concatenate(list(part), axis=1) for part in each)
        return current_backend().rows.top_k(scores, k, rows)

    def _on_each(self, function: Callable[..., Any], limit: int, *given: Tensor) -> Any:
        """Stacks each shard's `function(classes, shard, *given)`, for the rows below `limit`."""
        variables = [table.variable for table in (self.table, self.bias) if table]

        @functools.wraps(function)
        def on_shard(shard: Shard, arrays: Sequence[Tensor], hidden: Tensor, *rest: Tensor) -> Any:
            def is_class(places: Tensor) -> Tensor:
                rows, is_used = shard.rows(places), places >= 0
                if self.id_map.id_shape:  # the last row is the fallback
                    is_used = ~is_padding(current_backend().rows.take(arrays[-1], places))
                return (rows < limit) & (is_used | ops.equal(rows, shard.size - 1))

            biases = scanner_of(arrays[1]) if self.bias else None
            own = hidden, scanner_of(arrays[0]), biases, is_class, len(arrays[0]), self.dtype
            return function(AllClasses(*own), shard, *rest)

        variables += self.id_map.row_arrays()[:1]
        backend = current_backend()
        return backend.control.uncompiled(
            backend.shards.on_each, on_shard, variables, self.hidden, *given
        )


def _less(scores: Tensor, columns: Tensor) -> Tensor:
    """Lowers each row's scores at its own columns, so that they count for nothing."""
    rows, length = ops.cumsum(ops.ones_like(columns), axis=0) - 1, ops.shape(scores)[1]
    # One more column takes those outside. LiteRT has no scatter that adds.
    places = ops.stack([rows, ops.where(is_inside(columns, length), columns, length)], axis=-1)
    lowest = ops.reshape(ops.zeros_like(columns, dtype_of(scores)) + LOWEST, (-1,))
    padded = ops.pad(scores, [(0, 0), (0, 1)])
    return ops.scatter_update(padded, ops.reshape(places, (-1, 2)), lowest)[:, :-1]
