"""Finds and admits keys on the CPU, in one call. `tables/key_table.py` describes the variables.

Threads search for the keys. One thread then admits the others in the batch's order, so the rows
don't depend on the number of threads.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir

from keras_sparse_opt.core.key_format import BUCKET, COUNTS, FINGERPRINTS, REFUSED, TABULATION
from keras_sparse_opt.cpu import pages, threads
from keras_sparse_opt.cpu.call import Call, Team
from keras_sparse_opt.cpu.skeleton import compiled, increment, on_words, pointer, prefetch

_TASK = 2**8  # keys, whose buckets stay in the first cache between a prefetch and its use
_KEYS_PER_THREAD = 2**13
_NONE = -2  # in place of a row, until a key's last chance of one has gone
# A key's four hashes as two words, so that one sum gives the two of its buckets or of its count.
_PAIRED = np.ascontiguousarray(TABULATION.view("<i8").T)

# The fields of a call, in int64. All from `_HASHES` on are addresses, or 0 for what it lacks.
_NEXT_TASK, _REFUSALS, _KEY_COUNT, _MIN_COUNT, _TICKS, _HASHES, _PARTS = range(7)
_SLOTS, _LAST_USED, _WAITING, _TOTALS, _KEYS, _OWNERS, _ROWS, _STARTS, _LISTS = range(7, 16)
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
        scratch = np.empty(3 * count + count // _TASK + 1, "int32")  # the starts and the lists
        fields = np.zeros(_LISTS + 1, "int64")
        fields[_KEY_COUNT:_SLOTS] = count, *self.numbers
        fields[_SLOTS:][: len(variables)], fields[_KEYS:][: len(inputs)] = variables, inputs
        fields[_ROWS:] = addresses[-1], (starts := scratch.ctypes.data), starts + 8 * count
        if (helpers := min(count // _KEYS_PER_THREAD, team.size)) > 1:
            team.run(_search.address, fields.ctypes.data, helpers)
        _look_up.ctypes(fields.ctypes.data)
        if fields[_REFUSALS]:
            self.warn()


@_inner
def _hashes(table: int, key: int) -> tuple[int, int]:
    words, total = pointer(table, np.int64), 0
    for byte in range(8):
        total += words[256 * byte + (key >> 8 * byte & 255)]
    return total & 0xFFFFFFFF, total >> 32


@_inner
def _owner(owners: int, i: int) -> int:
    return pointer(owners, np.int32)[i] if owners else 0


@on_words
def _place_in(builder: Any, bucket: Any, key: Any) -> Any:
    """Returns a key's first place in the bucket at an address, or else 64. It has no branch."""
    keys, lanes = ir.VectorType(key.type, BUCKET), ir.VectorType(ir.IntType(32), BUCKET)
    wanted = builder.shuffle_vector(
        builder.insert_element(keys(None), key, key.type(0)), keys(None), lanes(None)
    )
    found = builder.load(builder.inttoptr(bucket, keys.as_pointer()), align=4)
    bits = builder.bitcast(builder.icmp_signed("==", found, wanted), ir.IntType(BUCKET))
    return builder.cttz(builder.zext(bits, key.type), ir.IntType(1)(0))


@_inner
def _find(slots: int, key: int, starts: Any, i: int) -> int:
    for start in (starts[2 * i], starts[2 * i + 1]):
        place = _place_in(slots + 8 * start, key)
        if place < BUCKET:
            return start + place
    return _NONE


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
    owner = _owner(fields[_OWNERS], i)
    part = pointer(fields[_PARTS] + 32 * owner, np.int64)
    bucket, fingerprint = _hashes(fields[_HASHES] + 8 * 8 * 256, key)
    start = part[_FIRST_COUNT] + bucket % (part[_COUNT_PLACES] // BUCKET) * BUCKET
    fingerprint %= FINGERPRINTS
    place, count = _entry(waiting, start, fingerprint, totals[0])
    if count + 1 < fields[_MIN_COUNT]:
        waiting[place] = fingerprint * COUNTS + count + 1
    elif _claim(slots, key, starts, i, part[_FIRST_ROW] + part[_CAPACITY]) == _NONE:
        waiting[place] = fingerprint * COUNTS + REFUSED
        fields[_REFUSALS] += count != REFUSED
        totals[1 + owner] = min(totals[1 + owner] + (count != REFUSED), 2**31 - 1)
    elif count:
        waiting[place] = 0


@_inner
def _probe(fields: Any, listed: Any, count: int, choice: int) -> int:
    """Searches one bucket of each listed key. Lists those that aren't there, and counts them."""
    slots, keys = fields[_SLOTS], pointer(fields[_KEYS], np.int64)
    rows, starts = pointer(fields[_ROWS], np.int32), pointer(fields[_STARTS], np.int32)
    last_used, left = fields[_LAST_USED], 0
    for at in range(count):
        i = listed[at]
        place = _place_in(slots + 8 * starts[2 * i + choice], keys[i])
        missed = -(place >> 6)  # a mask of all bits, as a branch on it couldn't be foreseen
        rows[i], listed[left] = (starts[2 * i + choice] + place) & ~missed | _NONE & missed, i
        left -= missed
        second = slots + 8 * starts[2 * i + 1]
        prefetch((last_used + 4 * rows[i]) & ~missed | second & missed)
        prefetch(slots & ~missed | (second + 64) & missed)
    return left


@_inner
def _locate(fields: Any, begin: int, end: int, listed: Any) -> int:
    """Works out each key's two buckets. Lists the keys that aren't padding, and counts them."""
    slots, table, parts, owners = fields[_SLOTS], fields[_HASHES], fields[_PARTS], fields[_OWNERS]
    rows, starts = pointer(fields[_ROWS], np.int32), pointer(fields[_STARTS], np.int32)
    keys, count = pointer(fields[_KEYS], np.int64), 0
    for i in range(begin, end):
        key, part = keys[i], pointer(parts + 32 * _owner(owners, i), np.int64)
        first, step = _hashes(table, key)
        start, buckets = part[_FIRST_ROW], np.int64(np.uint32(part[_CAPACITY] - 1)) // BUCKET + 1
        first = np.uint32(first) % np.uint32(buckets)
        second = first + 1 + np.uint32(step) % np.uint32(buckets - 1 if buckets > 1 else 1)
        second = second - buckets if second >= buckets else second
        starts[2 * i], starts[2 * i + 1] = start + first * BUCKET, start + second * BUCKET
        prefetch(slots + 8 * (start + first * BUCKET))
        prefetch(slots + 8 * (start + first * BUCKET) + 64)
        rows[i], listed[count] = -1, i
        count += key != 0
    return count


@_inner
def _search_tasks(address: Any) -> None:
    """Finds the keys that have a row, and marks those as used. Each task lists its other keys."""
    fields = pointer(address, np.int64)
    rows, last_used = pointer(fields[_ROWS], np.int32), fields[_LAST_USED]
    clock = pointer(fields[_TOTALS], np.int32)[0] + fields[_TICKS] if last_used else 0
    while True:
        task = increment(address)
        begin, end = task * _TASK, min((task + 1) * _TASK, fields[_KEY_COUNT])
        if end <= begin:
            return
        header = fields[_LISTS] + 4 * task * (_TASK + 1)  # for the length of the list after it
        listed = pointer(header + 4, np.int32)
        count = _probe(fields, listed, _locate(fields, begin, end, listed), 0)
        count = _probe(fields, listed, count, 1)
        for i in range(begin, end if last_used else begin):
            # Threads would fight over a common key's line, so an age that is right isn't written.
            age = last_used + 4 * max(rows[i], 0)
            is_stale = (rows[i] >= 0) & (pointer(age, np.int32)[0] != clock)
            pointer(age if is_stale else header, np.int32)[0] = clock
        pointer(header, np.int32)[0] = count


@compiled
def _search(address: Any) -> None:
    _search_tasks(address)


@compiled
def _look_up(address: Any) -> None:
    """Ends any search, admits the keys that are due, and gives the rest their fallback rows."""
    _search_tasks(address)
    fields = pointer(address, np.int64)
    slots, keys = fields[_SLOTS], pointer(fields[_KEYS], np.int64)
    rows, starts = pointer(fields[_ROWS], np.int32), pointer(fields[_STARTS], np.int32)
    last_used, totals = pointer(fields[_LAST_USED], np.int32), pointer(fields[_TOTALS], np.int32)
    listed, count, trains = pointer(fields[_LISTS], np.int32), 0, fields[_LAST_USED] != 0
    for header in range(0, -(-fields[_KEY_COUNT] // _TASK) * (_TASK + 1), _TASK + 1):
        for at in range(header + 1, header + 1 + listed[header]):
            listed[count], count = listed[at], count + 1
    if trains:
        totals[0] += fields[_TICKS]
    for at in range(count if trains else 0):
        if _find(slots, keys[listed[at]], starts, listed[at]) == _NONE:
            _admit(fields, keys[listed[at]], listed[at])
    for at in range(count):  # any sight in this batch may have admitted a key
        i = listed[at]
        rows[i] = _find(slots, keys[i], starts, i) if trains else _NONE
        if rows[i] == _NONE:
            part = pointer(fields[_PARTS] + 32 * _owner(fields[_OWNERS], i), np.int64)
            rows[i] = part[_FIRST_ROW] + part[_CAPACITY]
        else:
            last_used[rows[i]] = totals[0]
