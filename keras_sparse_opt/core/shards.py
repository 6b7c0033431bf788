"""Which of a sharded table's rows are where."""

import itertools
from typing import Any, NamedTuple

from keras_sparse_opt.core.tensors import Tensor, Variable

_SHARD, _NUMBER = "_keras_sparse_opt_shard", "_keras_sparse_opt_number"
_numbers = itertools.count()


class Shard(NamedTuple):
    """One share of `size` rows, which are dealt out to the `shards` a `block` at a time.

    A *row* is numbered in the whole table, and its *place* in its shard. The methods take arrays
    or tensors of those.
    """

    size: int
    block: int = 1
    number: Any = 0
    shards: int = 1

    def owners(self, rows: Tensor) -> Tensor:
        return (rows // self.block if self.block > 1 else rows) % self.shards

    def places(self, rows: Tensor) -> Tensor:
        turns = rows // (self.block * self.shards)
        return turns * self.block + rows % self.block if self.block > 1 else turns

    def rows(self, places: Tensor) -> Tensor:
        return (places // self.block * self.shards + self.number) * self.block + places % self.block

    def count_below(self, row: int) -> int:
        """Returns how many of its rows come before a row."""
        turns, rest = divmod(row, self.block * self.shards)
        return turns * self.block + min(max(rest - self.number * self.block, 0), self.block)


def shard_of(variable: Any) -> Shard | None:
    """Returns what a sharded variable stores. After those rows it may have some that are unused.

    On JAX it stores all the shards, so this says only how many rows are real, and in `block` how
    many a device has.
    """
    return getattr(variable, _SHARD, None)


def set_shard(variable: Variable, shard: Shard | None) -> Variable:
    if shard:
        setattr(variable, _SHARD, shard)
    return variable


def number_of(variable: Variable) -> int:
    """Numbers variables in the order of the first calls for them, as paths may vary by process."""
    if not hasattr(variable, _NUMBER):
        setattr(variable, _NUMBER, next(_numbers))
    return getattr(variable, _NUMBER)


def is_local(variable: Variable) -> bool:
    """Whether the variable has this process's rows alone, under their places."""
    return (shard_of(variable) or Shard(0)).shards > 1


def whole_shape(array: Any) -> tuple[int, ...]:
    shard = shard_of(array)
    return (shard.size, *array.shape[1:]) if shard else tuple(array.shape)


def own_places(variable: Variable, rows: Tensor) -> tuple[Any, Tensor]:
    """Returns an index for those of some rows that the variable stores, and their places in it."""
    if not ((shard := shard_of(variable)) and is_local(variable)):
        return ..., rows
    is_own = shard.owners(rows) == shard.number
    return is_own, shard.places(rows[is_own])
