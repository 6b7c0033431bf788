"""Splits the kernel's work into tasks, and runs them on a team of threads."""

import collections
import contextlib
import math
from collections.abc import Sequence

import numpy as np

from keras_sparse_opt.cpu import skeleton
from keras_sparse_opt.cpu.call import Team, data_of
from keras_sparse_opt.cpu.skeleton import BAG_COUNT, COUNT, WIDTH

_CHUNK = 2**14  # distinct ids in one task

# A schedule is made before its addresses are known. Until then, each is the number of a piece of
# memory, above an offset. The first three are none, the call's own words and the working memory.
_OFFSET_BITS, _OWN, _SCRATCH, _FIRST_GIVEN = 44, 1, 2, 3
_HEAD = skeleton.NEXT_THREAD + 1
_ADDRESSES = [
    *(skeleton.SCALARS, skeleton.IDS, skeleton.VALUES, skeleton.HISTORY),
    *(skeleton.BAGS, skeleton.WEIGHTS, skeleton.NUMBERS),
]

# Working memory that no call is using. A compiled step's callback starts with no thread-locals.
_spare = collections.deque[np.ndarray]()


def address_of(place: int) -> int:
    """Stands for the address at that place among those that `Schedule.run` gets."""
    return _FIRST_GIVEN + place << _OFFSET_BITS


def address_of_scalar(place: int) -> int:
    return (_OWN << _OFFSET_BITS) + 8 * (_HEAD + place)


class Schedule:
    """The words of a call, for any memory of the same sizes: its fields, scalars and tasks."""

    def __init__(
        self,
        tasks: Sequence[list[int]],
        distinct: Sequence[bool],
        scalars: int,
        team_size: int,
        grain: int,
    ) -> None:
        """Takes one task a table, and for each whether its ids are known to be distinct."""
        # A row takes a cache line at least. Bags with no ids at all still get their sums of zero.
        costs = [max(task[COUNT], task[BAG_COUNT]) * max(task[WIDTH], 16) for task in tasks]
        self.threads = max(1, min(team_size, sum(costs) // grain))
        # Two tasks a thread even out uneven shares and late starts.
        each = sum(costs) / (2 * self.threads if self.threads > 1 else 1)
        pieces = [
            piece
            for task, cost, is_distinct in zip(tasks, costs, distinct, strict=True)
            if cost
            for piece in (_by_range if is_distinct else _by_owner)(task, math.ceil(cost / each))
        ]
        share = max((skeleton.scratch_bytes(p[COUNT], p[WIDTH]) for p in pieces), default=0)
        length, self.scratch_bytes = len(tasks[0]), share * team_size
        head = [address_of_scalar(scalars), len(pieces), 8 * length, _SCRATCH << _OFFSET_BITS]
        words = [*head, share, 0, 0, *[0] * scalars, *(word for p in pieces for word in p)]
        columns = [*_ADDRESSES, *range(skeleton.FIRST_ARRAY, length, 2)]
        starts = _HEAD + scalars + length * np.arange(len(pieces))
        self.places = np.append(starts[:, None] + columns, [skeleton.TASKS, skeleton.SCRATCH])
        self.words = np.array(words, "int64")
        self.sources = self.words[self.places] >> _OFFSET_BITS
        self.offsets = self.words[self.places] & 2**_OFFSET_BITS - 1

    def run(self, addresses: Sequence[int], scalars: Sequence[float], team: Team) -> None:
        scratch, words = _working_memory(self.scratch_bytes), self.words.copy()
        address = data_of(words)
        known = np.array([0, address, data_of(scratch), *addresses], "int64")
        words[self.places] = known[self.sources] + self.offsets
        words.view("float64")[_HEAD : _HEAD + len(scalars)] = scalars
        if self.threads == 1:
            skeleton.work.ctypes(address)
        else:
            team.run(skeleton.work.address, address, self.threads)
        _spare.append(scratch)


def _working_memory(size: int) -> np.ndarray:
    with contextlib.suppress(IndexError):
        if (spare := _spare.pop()).nbytes >= size:
            return spare
    return np.empty(size // 8, "int64")


def _by_owner(task: list[int], parts: int) -> list[list[int]]:
    """Splits a task by id or by bag, so that no two pieces write to one row."""
    pieces = [task.copy() for _ in range(parts)]
    for part, piece in enumerate(pieces):
        piece[skeleton.PART], piece[skeleton.PARTS] = part, parts
    return pieces


def _by_range(task: list[int], parts: int) -> list[list[int]]:
    chunk = min(_CHUNK, math.ceil(task[COUNT] / parts))
    pieces = []
    for start in range(0, task[COUNT], chunk):
        pieces.append(piece := task.copy())
        piece[skeleton.IDS] += start * (task[skeleton.ID_BYTES] or 1)
        piece[skeleton.VALUES] += start * task[WIDTH] * task[skeleton.VALUE_BYTES]
        piece[COUNT] = piece[BAG_COUNT] = min(chunk, task[COUNT] - start)
    return pieces
