"""Finds and admits keys on the CPU, in one call. `tables/key_table.py` describes the variables.

Threads search for the keys. One thread then admits the others, and gives them the rows that the
tensor ops would, so those depend neither on the threads nor on the device. If that leaves a key
without room, or a batch fills much of the table, it takes them one by one, which packs more evenly.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir

from keras_sparse_opt.core.key_format import BUCKET, COUNTS, FINGERPRINTS, REFUSED, TABULATION
from keras_sparse_opt.cpu import pages
from keras_sparse_opt.cpu.call import Call, Team
from keras_sparse_opt.cpu.skeleton import compiled, increment, on_words, pointer, prefetch
from keras_sparse_opt.cpu.team import own_team

_TASK = 2**8  # keys, whose buckets stay in the first cache between a prefetch and its use
_KEYS_PER_THREAD, _FEW = 2**13, 2**12
_NONE = -2  # in place of a row, until a key's last chance of one has gone
# A key's four hashes as two words, so that one sum gives the two of its buckets or of its count.
_PAIRED = np.ascontiguousarray(TABULATION.view("<i8").T)

# The fields of a call, in int64. All from `_HASHES` on are addresses, or 0 for what it lacks.
_NEXT_TASK, _REFUSALS, _KEY_COUNT, _MIN_COUNT, _MOST_TOGETHER, _TICKS, _HASHES, _PARTS = range(8)
_SLOTS, _LAST_USED, _WAITING, _TOTALS, _KEYS, _OWNERS, _ROWS, _STARTS, _LISTS = range(8, 17)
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
        most = max(int(self.parts[:, _CAPACITY].sum()) // BUCKET, _FEW)  # one key a bucket
        self.numbers = [min_count, most, int(ticks), _PAIRED.ctypes.data, self.parts.ctypes.data]
        self.slot_bytes = 8 * BUCKET * -(-int(self.parts[-1, :2].sum()) // BUCKET)

    def __call__(
        self,
        addresses: list[int],
        sizes: tuple[int, ...],
        scalars: Sequence[Any],
        team: Team | None = None,
    ) -> None:
        first, count = -2 - (len(self.parts) > 1), sizes[-1] // 4
        variables, inputs, team = addresses[:first], addresses[first:-1], team or own_team()
        if sizes[first:-1] != (8 * count, 4 * count)[: len(inputs)] or sizes[0] != self.slot_bytes:
            raise ValueError(f"Expected keys of two int32s each. Received: memory of {sizes} bytes")
        pages.enlarge(zip(variables, sizes, strict=False))
        scratch = np.empty(5 * count + count // _TASK + 1, "int32")  # the starts and the lists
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
def _end(fields: Any, i: int) -> int:
    """Returns the end of a key's part, which is its fallback row."""
    part = pointer(fields[_PARTS] + 32 * _owner(fields[_OWNERS], i), np.int64)
    return part[_FIRST_ROW] + part[_CAPACITY]


@_inner
def _free_row(fields: Any, i: int) -> int:
    """Returns the first free row of the emptier of a key's buckets."""
    slots, starts = pointer(fields[_SLOTS], np.int64), pointer(fields[_STARTS], np.int32)
    most, row, end = 0, _NONE, _end(fields, i)
    for start in (starts[2 * i], starts[2 * i + 1]):
        free, first = 0, 0
        for place in range(min(start + BUCKET, end) - 1, start - 1, -1):
            if slots[place] == 0:
                free, first = free + 1, place
        if free > most:
            most, row = free, first
    return row


@_inner
def _insert(fields: Any, i: int, turn: int) -> int:
    """Puts a key among those that take a bucket's free rows in this turn, in the order of keys.

    Each of those has in place of its age -1 less its turn and twice its place in the batch.
    Returns the place of the key that is left over, or -1.
    """
    slots, keys = pointer(fields[_SLOTS], np.int64), pointer(fields[_KEYS], np.int64)
    ages, first = pointer(fields[_LAST_USED], np.int32), pointer(fields[_ROWS], np.int32)[i]
    for row in range(first, min(first // BUCKET * BUCKET + BUCKET, _end(fields, i))):
        other = -1 - ages[row]
        is_rival = other >= 0 and other & 1 == turn
        if slots[row] == 0 or (is_rival and slots[row] ^ 2**31 >= keys[i] ^ 2**31):
            is_last = slots[row] == 0 or slots[row] == keys[i]
            slots[row], ages[row], i = keys[i], -1 - turn - 2 * i, other >> 1
            if is_last:
                return -1
    return i


@_inner
def _place_together(fields: Any, due: Any, left: Any, count: int) -> None:
    """All keys choose a bucket at once, and those left over choose again. It places all or none."""
    slots, ages = pointer(fields[_SLOTS], np.int64), pointer(fields[_LAST_USED], np.int32)
    rows, starts = pointer(fields[_ROWS], np.int32), pointer(fields[_STARTS], np.int32)
    waiting = 0
    for at in range(count):
        left[waiting] = due[at]
        waiting += _free_row(fields, due[at]) != _NONE
    for turn in range(2):
        for at in range(waiting):
            rows[left[at]] = _free_row(fields, left[at])
        tried, waiting = waiting, 0
        for at in range(tried):
            left[waiting] = left[at] if rows[left[at]] == _NONE else _insert(fields, left[at], turn)
            waiting += left[waiting] >= 0
    for at in range(2 * count if waiting else 0):
        start = starts[2 * due[at >> 1] + (at & 1)]
        for row in range(start, min(start + BUCKET, _end(fields, due[at >> 1]))):
            if ages[row] < 0:
                slots[row] = ages[row] = 0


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
def _count_of(fields: Any, i: int) -> tuple[int, int, int]:
    """Returns a key's place among the counts, its count so far, and its entry for a count of 0."""
    part = pointer(fields[_PARTS] + 32 * _owner(fields[_OWNERS], i), np.int64)
    key, clock = pointer(fields[_KEYS], np.int64)[i], pointer(fields[_TOTALS], np.int32)[0]
    bucket, fingerprint = _hashes(fields[_HASHES] + 8 * 8 * 256, key)
    start = part[_FIRST_COUNT] + bucket % (part[_COUNT_PLACES] // BUCKET) * BUCKET
    fingerprint %= FINGERPRINTS
    place, count = _entry(pointer(fields[_WAITING], np.int32), start, fingerprint, clock)
    return place, count, fingerprint * COUNTS


@_inner
def _admit(fields: Any, listed: Any, count: int) -> None:
    """Counts one more sight of each listed key, and gives a row to those that are due one."""
    slots, keys = pointer(fields[_SLOTS], np.int64), pointer(fields[_KEYS], np.int64)
    waiting, totals = pointer(fields[_WAITING], np.int32), pointer(fields[_TOTALS], np.int32)
    address, taken = fields[_LISTS] + 4 * count, 0
    due, starts = pointer(address, np.int32), pointer(fields[_STARTS], np.int32)
    for at in range(count):
        place, sights, entry = _count_of(fields, listed[at])
        if sights + 1 < fields[_MIN_COUNT]:
            waiting[place] = entry + sights + 1
        else:
            due[taken], taken = listed[at], taken + 1
    if taken <= fields[_MOST_TOGETHER]:
        _place_together(fields, due, pointer(address + 4 * taken, np.int32), taken)
    for at in range(taken):
        i, owner = due[at], _owner(fields[_OWNERS], due[at])
        place, sights, entry = _count_of(fields, i)
        row = _find(fields[_SLOTS], keys[i], starts, i)
        row = _free_row(fields, i) if row == _NONE else row
        if row == _NONE:
            waiting[place] = entry + REFUSED
            fields[_REFUSALS] += sights != REFUSED
            totals[1 + owner] = min(totals[1 + owner] + (sights != REFUSED), 2**31 - 1)
        else:
            slots[row], waiting[place] = keys[i], 0 if sights else waiting[place]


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
        _admit(fields, listed, count)
    for at in range(count):  # any sight in this batch may have admitted a key
        i = listed[at]
        rows[i] = _find(slots, keys[i], starts, i) if trains else _NONE
        if rows[i] == _NONE:
            rows[i] = _end(fields, i)
        else:
            last_used[rows[i]] = totals[0]
