"""Finds and admits keys on the CPU, in one call. `tables/key_table.py` describes the variables.

Threads search for the keys. One thread then admits the others in the batch's order, so the rows
don't depend on the number of threads.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np

from keras_sparse_opt.core.key_format import BUCKET, COUNTS, FINGERPRINTS, REFUSED, TABULATION
from keras_sparse_opt.cpu import pages, threads
from keras_sparse_opt.cpu.call import Call, Team
from keras_sparse_opt.cpu.skeleton import compiled, increment, pointer, prefetch

_AHEAD = 12  # keys between a prefetch and its use
_TASK, _KEYS_PER_THREAD = 2**10, 2**12
_NONE = -2  # in place of a row, until a key's last chance of one has gone
# A key's four hashes as two words, so that one sum gives the two of its buckets or of its count.
_PAIRED = np.ascontiguousarray(TABULATION.view("<i8").T)

# The fields of a call, in int64. All from `_HASHES` on are addresses, or 0 for what it lacks.
_NEXT_TASK, _REFUSALS, _KEY_COUNT, _MIN_COUNT, _TICKS, _HASHES, _PARTS = range(7)
_SLOTS, _LAST_USED, _WAITING, _TOTALS, _KEYS, _OWNERS, _ROWS, _STARTS = range(7, 15)
_FIRST_ROW, _CAPACITY, _FIRST_COUNT, _COUNT_PLACES = range(4)  # the fields of a part

_inner = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


class KeyCall(Call):
    """Takes the variables, or just the keys if it doesn't train, and then the batch's keys.

    Args:
        parts: `KeyTable.parts`. If there are several, each key's part follows the keys.
    """

    def __init__(
        self, parts: np.ndarray, min_count: int, ticks: bool, warn: Callable[[], None]
    ) -> None:
        self.parts, self.warn = np.array(parts, "int64"), warn
        self.numbers = [min_count, int(ticks), _PAIRED.ctypes.data, self.parts.ctypes.data]
        self.slot_bytes = 8 * BUCKET * -(-int(self.parts[-1, :2].sum()) // BUCKET)

    def __call__(
        self,
        addresses: list[int],
        sizes: tuple[int, ...],
        scalars: Sequence[Any],
        team: Team | None = None,
    ) -> None:
        first, count = -2 - (len(self.parts) > 1), sizes[-1] // 4
        variables, inputs, team = addresses[:first], addresses[first:-1], team or threads.own_team()
        if sizes[first:-1] != (8 * count, 4 * count)[: len(inputs)] or sizes[0] != self.slot_bytes:
            raise ValueError(f"Expected keys of two int32s each. Received: memory of {sizes} bytes")
        pages.enlarge(zip(variables, sizes, strict=False))
        starts = np.empty(2 * count, "int32")
        memory = [*[*variables, 0, 0, 0][:4], *[*inputs, 0][:2], addresses[-1], starts.ctypes.data]
        fields = np.array([0, 0, count, *self.numbers, *memory], "int64")
        if (helpers := min(count // _KEYS_PER_THREAD, team.size)) > 1:
            team.run(_search.address, fields.ctypes.data, helpers)
        _look_up.ctypes(fields.ctypes.data)
        if fields[_REFUSALS]:
            self.warn()


@_inner
def _hashes(fields: Any, key: int, pair: int) -> tuple[int, int]:
    table, total = pointer(fields[_HASHES] + pair * 8 * 8 * 256, np.int64), 0
    for byte in range(8):
        total += table[256 * byte + (key >> 8 * byte & 255)]
    return total & 0xFFFFFFFF, total >> 32


@_inner
def _owner(fields: Any, i: int) -> int:
    return pointer(fields[_OWNERS], np.int32)[i] if fields[_OWNERS] else 0


@_inner
def _part(fields: Any, i: int) -> Any:
    return pointer(fields[_PARTS] + 32 * _owner(fields, i), np.int64)


@_inner
def _find(slots: Any, key: int, starts: Any, i: int) -> int:
    """Returns a key's row. It has no branch, so that it compares a bucket at a time."""
    found = 0
    for start in (starts[2 * i], starts[2 * i + 1]):
        for place in range(BUCKET):
            found |= (start + place + 1) * (slots[start + place] == key)
    return found - 1 if found else _NONE


@_inner
def _claim(slots: Any, key: int, starts: Any, i: int, end: int) -> int:
    """Takes the first free place of the emptier bucket, before the row `end`."""
    most, row = 0, _NONE
    for start in (starts[2 * i], starts[2 * i + 1]):
        free, first = 0, 0
        for place in range(min(start + BUCKET, end) - 1, start - 1, -1):
            if slots[place] == 0:
                free, first = free + 1, place
        if free > most:
            most, row = free, first
    if most:
        slots[row] = key
    return row


@_inner
def _entry(waiting: Any, start: int, fingerprint: int, clock: int) -> tuple[int, int]:
    """Returns a key's place among the counts, which may be another's, and its count so far."""
    place = start + (fingerprint + clock) % BUCKET
    for at in range(start + BUCKET - 1, start - 1, -1):
        if waiting[at] == 0:
            place = at
        elif waiting[at] // COUNTS == fingerprint:
            return at, waiting[at] % COUNTS
    return place, 0


@_inner
def _admit(fields: Any, key: int, i: int) -> None:
    """Counts one more sight of a key that has no row, and gives it one if that is due."""
    slots, starts = pointer(fields[_SLOTS], np.int64), pointer(fields[_STARTS], np.int32)
    waiting, totals = pointer(fields[_WAITING], np.int32), pointer(fields[_TOTALS], np.int32)
    part, (bucket, fingerprint) = _part(fields, i), _hashes(fields, key, 1)
    start = part[_FIRST_COUNT] + bucket % (part[_COUNT_PLACES] // BUCKET) * BUCKET
    fingerprint %= FINGERPRINTS
    place, count = _entry(waiting, start, fingerprint, totals[0])
    if count + 1 < fields[_MIN_COUNT]:
        waiting[place] = fingerprint * COUNTS + count + 1
    elif _claim(slots, key, starts, i, part[_FIRST_ROW] + part[_CAPACITY]) == _NONE:
        waiting[place] = fingerprint * COUNTS + REFUSED
        fields[_REFUSALS] += count != REFUSED
        total = 1 + _owner(fields, i)
        totals[total] = min(totals[total] + (count != REFUSED), 2**31 - 1)
    elif count:
        waiting[place] = 0


@_inner
def _search_tasks(address: Any) -> None:
    """Finds the keys that have a row, and marks those rows as used, until no task is left."""
    fields = pointer(address, np.int64)
    slots, keys = pointer(fields[_SLOTS], np.int64), pointer(fields[_KEYS], np.int64)
    rows, starts = pointer(fields[_ROWS], np.int32), pointer(fields[_STARTS], np.int32)
    last_used, trains = pointer(fields[_LAST_USED], np.int32), fields[_LAST_USED] != 0
    clock = pointer(fields[_TOTALS], np.int32)[0] + fields[_TICKS] if trains else 0
    while True:
        begin = increment(address) * _TASK
        end = min(begin + _TASK, fields[_KEY_COUNT])
        if end <= begin:
            return
        for i in range(begin, end):
            part, (first, step) = _part(fields, i), _hashes(fields, keys[i], 0)
            buckets = np.uint32((part[_CAPACITY] + BUCKET - 1) // BUCKET)
            first = np.uint32(first) % buckets
            second = first + 1 + np.uint32(step) % np.uint32(buckets - (buckets > 1))
            second = second - buckets if second >= buckets else second
            starts[2 * i] = part[_FIRST_ROW] + first * BUCKET
            starts[2 * i + 1] = part[_FIRST_ROW] + second * BUCKET
        for i in range(begin, end):
            later = 2 * min(i + _AHEAD, end - 1)
            for start in (starts[later], starts[later + 1]):
                prefetch(fields[_SLOTS] + 8 * start)
                prefetch(fields[_SLOTS] + 8 * start + 64)
            rows[i] = _find(slots, keys[i], starts, i) if keys[i] else -1
            if trains:
                prefetch(fields[_LAST_USED] + 4 * rows[i])
        for i in range(begin, end if trains else begin):
            if rows[i] >= 0 and last_used[rows[i]] != clock:  # threads share a common key's line
                last_used[rows[i]] = clock


@compiled
def _search(address: Any) -> None:
    _search_tasks(address)


@compiled
def _look_up(address: Any) -> None:
    """Ends any search, admits the keys that are due, and gives the rest their fallback rows."""
    _search_tasks(address)
    fields = pointer(address, np.int64)
    slots, keys = pointer(fields[_SLOTS], np.int64), pointer(fields[_KEYS], np.int64)
    rows, starts = pointer(fields[_ROWS], np.int32), pointer(fields[_STARTS], np.int32)
    last_used, totals = pointer(fields[_LAST_USED], np.int32), pointer(fields[_TOTALS], np.int32)
    trains = fields[_LAST_USED] != 0
    if trains:
        totals[0] += fields[_TICKS]
    for i in range(fields[_KEY_COUNT] if trains else 0):
        if rows[i] == _NONE and _find(slots, keys[i], starts, i) == _NONE:
            _admit(fields, keys[i], i)
    for i in range(fields[_KEY_COUNT]):
        if rows[i] == _NONE:  # any sight in this batch may have admitted it
            part, row = _part(fields, i), _find(slots, keys[i], starts, i) if trains else _NONE
            rows[i] = part[_FIRST_ROW] + part[_CAPACITY] if row == _NONE else row
            if row != _NONE:
                last_used[row] = totals[0]
