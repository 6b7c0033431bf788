"""Finds and admits keys on the CPU, in one call. `layers/key_table.py` describes the variables."""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np

from keras_sparse_opt.core.key_format import BUCKET, COUNTS, FINGERPRINTS, REFUSED, TABULATION
from keras_sparse_opt.cpu import pages
from keras_sparse_opt.cpu.call import Call, Team
from keras_sparse_opt.cpu.skeleton import compiled, pointer, prefetch

_AHEAD = 12  # keys between a prefetch and its use
_NONE = -2  # in place of a row, until a key's last chance of one has gone
_CLOCK, _NO_ROOM = range(2)

_inner = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


class KeyCall(Call):
    """Takes the table's variables, or just its keys if it doesn't train, then the batch's keys."""

    def __init__(
        self, capacity: int, min_count: int, ticks: bool, warn: Callable[[], None]
    ) -> None:
        self.numbers, self.warn = [capacity, min_count, int(ticks), TABULATION.ctypes.data], warn

    def __call__(
        self,
        addresses: list[int],
        sizes: tuple[int, ...],
        scalars: Sequence[Any],
        team: Team | None = None,
    ) -> None:
        (slots, *others, keys, rows), count = addresses, sizes[-1] // 4
        if sizes[-2] != 8 * count or sizes[0] != 8 * BUCKET * -(-self.numbers[0] // BUCKET):
            raise ValueError(f"Expected keys of two int32s each. Received: memory of {sizes} bytes")
        pages.enlarge(zip(addresses[:-2], sizes, strict=False))
        scratch, waiting = np.empty(2 * (count + _AHEAD), "int32"), sizes[2] // 4 if others else 0
        given = [slots, *(others or [0] * 3), waiting, keys, rows, count, scratch.ctypes.data]
        fields = np.array([0, *self.numbers, *given], "int64")
        _work.ctypes(fields.ctypes.data)
        if fields[0]:
            self.warn()


@_inner
def _hash(tabulation: Any, key: int, which: int) -> int:
    total = 0
    for byte in range(8):
        total += tabulation[(256 * byte + (key >> 8 * byte & 255)) * 4 + which]
    return total


@_inner
def _find(slots: Any, key: int, starts: Any, i: int) -> int:
    """Returns a key's row. It has no branch, so that it compares a bucket at a time."""
    found = 0
    for start in (starts[2 * i], starts[2 * i + 1]):
        for place in range(BUCKET):
            found |= (start + place + 1) * (slots[start + place] == key)
    return found - 1 if found else _NONE


@_inner
def _claim(slots: Any, key: int, starts: Any, i: int, capacity: int) -> int:
    """The first free place of the emptier bucket."""
    most, row = 0, _NONE
    for start in (starts[2 * i], starts[2 * i + 1]):
        free, first = 0, 0
        for place in range(min(start + BUCKET, capacity) - 1, start - 1, -1):
            if slots[place] == 0:
                free, first = free + 1, place
        if free > most:
            most, row = free, first
    if most:
        slots[row] = key
    return row


@_inner
def _entry(waiting: Any, start: int, fingerprint: int, clock: int) -> tuple[int, int]:
    """The place of a key's count, and that count. A new key takes a free place, or another's."""
    place = start + (fingerprint + clock) % BUCKET
    for at in range(start + BUCKET - 1, start - 1, -1):
        if waiting[at] == 0:
            place = at
        elif waiting[at] // COUNTS == fingerprint:
            return at, waiting[at] % COUNTS
    return place, 0


@_inner
def _admit(fields: Any, key: int, i: int) -> int:
    """Counts one more sight of a key that has no row, and gives it one if that is due."""
    capacity, min_count, tabulation = fields[1], fields[2], pointer(fields[4], np.int32)
    slots, starts = pointer(fields[5], np.int64), pointer(fields[13], np.int32)
    waiting, totals = pointer(fields[7], np.int32), pointer(fields[8], np.int32)
    start = _hash(tabulation, key, 2) % (fields[9] // BUCKET) * BUCKET
    fingerprint = _hash(tabulation, key, 3) % FINGERPRINTS
    place, count = _entry(waiting, start, fingerprint, totals[_CLOCK])
    if count + 1 < min_count:
        waiting[place] = fingerprint * COUNTS + count + 1
        return _NONE
    row = _claim(slots, key, starts, i, capacity)
    if row == _NONE:
        waiting[place] = fingerprint * COUNTS + REFUSED
        fields[0] += count != REFUSED
    elif count:
        waiting[place] = 0
    return row


def _look_up(address: Any) -> None:
    """Gives keys their rows, from the fields that `KeyCall` lists. The first counts refusals."""
    fields = pointer(address, np.int64)
    capacity, tabulation, count = fields[1], pointer(fields[4], np.int32), fields[12]
    slots, keys = pointer(fields[5], np.int64), pointer(fields[10], np.int64)
    rows, starts = pointer(fields[11], np.int32), pointer(fields[13], np.int32)
    buckets, trains = np.uint32(-(-capacity // BUCKET)), fields[6] != 0
    others = np.uint32(buckets - 1 if buckets > 1 else 1)
    for i in range(count + _AHEAD):
        key = keys[i] if i < count else 0
        first = np.uint32(_hash(tabulation, key, 0)) % buckets
        second = first + 1 + np.uint32(_hash(tabulation, key, 1)) % others
        starts[2 * i] = first * BUCKET
        starts[2 * i + 1] = (second - buckets if second >= buckets else second) * BUCKET
    last_used, totals = pointer(fields[6], np.int32), pointer(fields[8], np.int32)
    if trains:
        totals[_CLOCK] += fields[3]
    for i in range(count):
        for later in (starts[2 * (i + _AHEAD)], starts[2 * (i + _AHEAD) + 1]):
            prefetch(fields[5] + 8 * later)
            prefetch(fields[5] + 8 * later + 64)
        row = _find(slots, keys[i], starts, i) if keys[i] else -1
        rows[i] = _admit(fields, keys[i], i) if trains and row == _NONE else row
        if trains and rows[i] >= 0:
            prefetch(fields[6] + 4 * rows[i])
    for i in range(count):
        if trains and rows[i] == _NONE:  # a later sight in this batch may have admitted it
            rows[i] = _find(slots, keys[i], starts, i)
        if rows[i] == _NONE:
            rows[i] = capacity
        elif trains and rows[i] >= 0:
            last_used[rows[i]] = totals[_CLOCK]
    if trains:
        totals[_NO_ROOM] = min(totals[_NO_ROOM] + fields[0], 2**31 - 1)


_work = compiled(_look_up)
