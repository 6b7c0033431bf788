"""Steps rows on an accelerator, with static shapes and few ops however many tables there are.

The host doesn't know how many rows a batch names, and `index_copy_` can't skip a place. So every
place writes one of its table's named rows, and they take those in turn. If padding all went to one
row, its writes would queue up, above all in deterministic mode.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.tensors import as_column
from keras_sparse_opt.runtime.engine import Update
from keras_sparse_opt.runtime.tensor_engines import new_values
from keras_sparse_opt_torch.storage import read, writable

_ID_BITS = 40
_OUTSIDE = 2**_ID_BITS - 1


class Runs(NamedTuple):
    """Sorted keys, whose runs of equal ones are numbered from 0.

    Attributes:
        is_first: Whether each of `keys` starts its run.
        by_key: The run of each of `keys`.
        by_position: The same, in the order in which the keys came.
    """

    keys: torch.Tensor
    is_first: torch.Tensor
    by_key: torch.Tensor
    by_position: torch.Tensor

    @classmethod
    def of(cls, keys: torch.Tensor) -> "Runs":
        keys, order = torch.sort(keys)
        is_first = torch.ones_like(keys, dtype=torch.bool)
        torch.ne(keys[1:], keys[:-1], out=is_first[1:])
        runs = is_first.cumsum(0) - 1
        return cls(keys, is_first, runs, torch.empty_like(runs).index_copy_(0, order, runs))


def kind_of(update: Update) -> tuple[object, ...]:
    """Updates of one kind, on one device, may be stepped together."""
    table, salt = read(update.variables[0]), update.salt if update.formula.rounding else None
    shared = id(update.scalars), id(update.history)
    return update.formula, table.shape[1:], table.dtype, salt, *shared


def step_together(updates: Sequence[Update]) -> None:
    """Steps several tables at once. Each update has plain rows, and at least one id."""
    tables = [[writable(variable) for variable in update.variables] for update in updates]
    rows = [update.gradient for update in updates if isinstance(update.gradient, Rows)]
    counts, sizes = [len(each.ids) for each in rows], [len(part[0]) for part in tables]
    ids = torch.cat([torch.where(r.ids < n, r.ids, -1) for r, n in zip(rows, sizes, strict=True)])
    owners = _by_place(torch.arange(len(rows), device=ids.device), counts)
    runs = Runs.of(owners << _ID_BITS | (ids.long().clamp(min=-1) & _OUTSIDE))
    values = torch.cat([each.values for each in rows]) if rows[1:] else rows[0].values
    sums = torch.zeros_like(values).index_add_(0, runs.by_position, values)

    ids = runs.keys & _OUTSIDE
    ids, sources, has_rows = in_turn(ids, runs.is_first & (ids != _OUTSIDE), counts, min(sizes))
    parts, columns = ids.split(counts), list(zip(*tables, strict=True))
    old = [
        torch.cat([array.index_select(0, part) for array, part in zip(column, parts, strict=True)])
        for column in columns
    ]
    new = new_values(updates[0], old, sums[runs.by_key[sources]], ids)
    for column, before, after in zip(columns, old, new, strict=True):
        pieces = torch.where(as_column(has_rows, after.ndim), after, before).split(counts)
        for array, part, piece in zip(column, parts, pieces, strict=True):
            array.index_copy_(0, part, piece)


def in_turn(
    ids: torch.Tensor, is_real: torch.Tensor, counts: Sequence[int], size: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Shares each table's places out among its real ones.

    Args:
        counts: The places of each table.
        size: The rows that every table has.

    Returns:
        For each place: a row, the real place that it stands for, and whether its table has any. If
        not, the row is just some row, which must be written as it is.
    """
    seen = torch.nn.functional.pad(is_real.cumsum(0), (1, 0))
    edges = torch.stack([seen[edge] for edge in itertools.accumulate(counts, initial=0)])
    before, inside = _by_place(edges[:-1], counts), _by_place(edges.diff(), counts)
    places, has_rows = torch.arange(len(ids), device=ids.device), inside > 0
    sources = torch.searchsorted(seen[1:], before + places % inside.clamp(min=1), right=True)
    sources = sources.clamp(max=len(ids) - 1)
    return torch.where(has_rows, ids[sources], places % size), sources, has_rows


def _by_place(values: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
    """Repeats each value by its count, where `repeat_interleave` needs counts on the device."""
    return torch.cat([value.expand(count) for value, count in zip(values, counts, strict=True)])
