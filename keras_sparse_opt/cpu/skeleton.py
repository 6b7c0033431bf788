"""The kernel's loop: check ids, group repeats, sum, and call the row's step.

It knows no rule, so it is compiled once and cached on disk. Its intrinsics and
constants live in this file because numba's cache notices changes to this file alone.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import caching, cgutils
from numba.extending import intrinsic

# The fields of a call, in int64: the tasks' address, number and size, the address of the working
# memory and each thread's share of it, and two counters.
TASKS, TASK_COUNT, TASK_BYTES, SCRATCH, SCRATCH_BYTES, NEXT_TASK, NEXT_THREAD = range(7)

# The fields of a task, in int64.
STEP = 0  # address of the function that steps one row or reads it; 0 to read it as it is stored
SCALARS = 1  # address of the formula's scalars, in float64
SALT = 2
ROWS = 3  # rows in the table
WIDTH = 4  # elements in a row
IDS = 5  # address of the ids
ID_BYTES = 6  # 0 for consecutive rows, the first of which is IDS itself
VALUES = 7  # address of the gradient's rows, or of those that a look-up or a sum fills
VALUE_BYTES = 8
COUNT = 9  # number of ids
PART = 10  # the task takes share PART, out of PARTS, of the rows or of the bags
PARTS = 11
HISTORY = 12  # its address, if the formula has one
MODE = 13  # one of those below
BAG_COUNT = 14  # the rows of VALUES
BAGS = 15  # address of each id's row of VALUES, in int32; 0 if equal runs of ids share one
WEIGHTS = 16  # address of each id's weight, or 0
NUMBERS = 17  # address of the one number for each id that DOTS and SQUARES fill
FIRST_ARRAY = 18  # from here on, for the weight and its state: an address, and the bytes of a row

# What a task does. All but the first write to no array: see `Engine.read`.
WRITES, SQUARES, LOOKS_UP, SUMS, DOTS = range(5)

LANES = 8
_BLOCKS = (64, 16, 4, 1)  # the columns that are summed at once
_DIGIT = 12  # the most bits that one pass of the sort takes
_AHEAD = 16  # rows between a prefetch and its use
LINE = 64
_MOST_PREFETCHED = 512  # bytes of a row; the processor's own prefetcher follows longer ones
_GOLDEN = 0x9E3779B1  # 2**32 / the golden ratio
_SAMPLE = 512  # ids, by which the rows are shared out
_SCANNED = 2048  # ids that are selected from at once, while they are in the cache
_FLAGS = 64  # those that are tested at once

_INT32, _INT64, _FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()


def scratch_bytes(count: int, width: int) -> int:
    """The working memory that a thread needs for a task of `count` ids."""
    return (16 * width + (4 << _DIGIT) + 40 * (count + 3 * _AHEAD)) // LINE * LINE + 2 * LINE


def along_row(
    builder: ir.IRBuilder,
    width: Any,
    body: Callable[[Any, int], None],
    sizes: tuple[int, ...] = (LANES, 1),
) -> None:
    """Emits `body(column, lanes)` for whole vectors of each size, on the columns left over."""
    start = _INT64(0)
    for lanes in sizes:
        stop = builder.and_(width, _INT64(-lanes))
        with cgutils.for_range_slice(builder, start, stop, _INT64(lanes)) as (column, _):
            body(column, lanes)
        start = stop


def lane_totals(builder: ir.IRBuilder, kind: Any) -> dict[int, Any]:
    """Zeros to add to along a row, by the number of lanes."""
    zeros = {lanes: ir.VectorType(kind, lanes)([0.0] * lanes) for lanes in (LANES, 1)}
    return {lanes: cgutils.alloca_once_value(builder, zero) for lanes, zero in zeros.items()}


def summed(builder: ir.IRBuilder, totals: dict[int, Any]) -> Any:
    terms = [
        builder.extract_element(builder.load(total), _INT32(lane))
        for lanes, total in totals.items()
        for lane in range(lanes)
    ]
    while len(terms) > 1:  # in pairs, to keep the chain of additions short
        terms = [*terms[2:], builder.fadd(*terms[:2])]
    return terms[0]


@intrinsic
def pointer(typing: Any, address: Any, kind: Any) -> Any:
    result = numba.types.CPointer(getattr(kind, "dtype", kind))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(numba.int64, kind), generate


def on_words(emit: Callable[..., Any]) -> Any:
    """Makes an intrinsic of a function that takes a builder and int64s, and may return one."""
    result = numba.void if emit.__annotations__["return"] is None else numba.int64

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit(builder, *args) or context.get_dummy_value()

    @functools.wraps(emit)
    def typing(context: Any, *kinds: Any) -> Any:
        return result(*[numba.int64] * len(kinds)), generate

    return intrinsic(typing)


def _for_each_float(builder: ir.IRBuilder, item_bytes: Any, body: Callable[[Any], None]) -> None:
    """Emits `body(kind)` for float32 and for float64, and the choice between them."""
    with builder.if_else(builder.icmp_signed("==", item_bytes, _INT64(4))) as branches:
        for branch, kind in zip(branches, (ir.FloatType(), ir.DoubleType()), strict=True):
            with branch:
                body(kind)


def _lanes_at(builder: ir.IRBuilder, row: Any, kind: Any, column: Any, lanes: int) -> Any:
    start = builder.gep(builder.inttoptr(row, kind.as_pointer()), [column])
    return builder.bitcast(start, ir.VectorType(kind, lanes).as_pointer())


def emit_prefetch(builder: ir.IRBuilder, address: Any) -> None:
    bytes_at = ir.IntType(8).as_pointer()
    kind = ir.FunctionType(ir.VoidType(), [bytes_at, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, bytes_at), *map(_INT32, (0, 3, 1))])


prefetch = on_words(emit_prefetch)


@on_words
def _prefetch_row(builder: Any, address: Any, length: Any) -> None:
    """Prefetches each line of a row."""
    most = _INT64(_MOST_PREFETCHED)
    length = builder.select(builder.icmp_signed("<", length, most), length, most)
    last = builder.add(address, builder.sub(length, _INT64(1)))
    with cgutils.for_range_slice(builder, _INT64(0), length, _INT64(LINE)) as (offset, _):
        emit_prefetch(builder, builder.add(address, offset))
    emit_prefetch(builder, last)


def _emit_sum(builder: Any, kind: Any, operands: tuple[Any, ...], scales: Any = None) -> None:
    """Stores at `target` the row `first`, plus `count` rows of a matrix, each times its weight.

    All but the last two operands are addresses. `weights` may be 0, and `indices` are int32, with
    `_AHEAD` more to prefetch. A block of columns stays in registers while it is summed.

    Args:
        scales: If the matrix has int8 codes, the address of the float32 that divides each row.
    """
    target, first, matrix, indices, weights, count, width = operands
    stored, item_bytes = (kind, 4 << (kind != _FLOAT)) if scales is None else (ir.IntType(8), 1)
    stride = builder.mul(width, _INT64(item_bytes))
    # Codes take less time a row. The working memory goes on beyond the indices, whatever it holds.
    distance = _INT64(_AHEAD if scales is None else 3 * _AHEAD)
    indices = builder.inttoptr(indices, _INT32.as_pointer())
    is_weighted = builder.icmp_signed("!=", weights, _INT64(0))
    one = builder.ptrtoint(cgutils.alloca_once_value(builder, kind(1)), _INT64)
    factors = builder.select(is_weighted, weights, one)

    def index_at(place: Any) -> Any:
        return builder.sext(builder.load(builder.gep(indices, [place])), _INT64)

    def load(row: Any, kind: Any, column: Any, lanes: int) -> Any:
        return builder.load(_lanes_at(builder, row, kind, column, lanes), align=1)

    def add_block(column: Any, lanes: int) -> None:
        total = cgutils.alloca_once_value(builder, load(first, kind, column, lanes))
        offset = builder.mul(column, _INT64(item_bytes))
        with cgutils.for_range(builder, count) as loop:
            index, later = index_at(loop.index), index_at(builder.add(loop.index, distance))
            ahead = builder.add(matrix, builder.add(builder.mul(later, stride), offset))
            for line in range(0, lanes * item_bytes, LINE):
                emit_prefetch(builder, builder.add(ahead, _INT64(line)))
            weight = load(factors, kind, builder.select(is_weighted, loop.index, _INT64(0)), 1)
            row = load(builder.add(matrix, builder.mul(index, stride)), stored, column, lanes)
            if scales is not None:
                emit_prefetch(builder, builder.add(scales, builder.mul(later, _INT64(4))))
                weight = builder.fdiv(weight, load(scales, kind, index, 1))
                row = builder.sitofp(row, ir.VectorType(kind, lanes))
            weight = builder.shuffle_vector(weight, weight, ir.VectorType(_INT32, lanes)(None))
            builder.store(builder.fadd(builder.load(total), builder.fmul(row, weight)), total)
        builder.store(builder.load(total), _lanes_at(builder, target, kind, column, lanes), 1)

    blocks = _BLOCKS[-2:] if kind != _FLOAT else _BLOCKS if scales is None else (32, *_BLOCKS[1:])
    along_row(builder, width, add_block, blocks)


@on_words
def _sum_rows(
    builder: Any, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any, item_bytes: Any
) -> None:
    """Takes the operands of `_emit_sum`."""
    _for_each_float(
        builder, item_bytes, lambda kind: _emit_sum(builder, kind, (a, b, c, d, e, f, g))
    )


@on_words
def _sum_codes(
    builder: Any, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any, scales: Any
) -> None:
    _emit_sum(builder, _FLOAT, (a, b, c, d, e, f, g), scales)


@on_words
def _dot(builder: Any, target: Any, first: Any, second: Any, width: Any, item_bytes: Any) -> None:
    """Stores the dot product of two rows at `target`."""

    def dot(kind: Any) -> None:
        def add(column: Any, lanes: int) -> None:
            terms = (_lanes_at(builder, row, kind, column, lanes) for row in (first, second))
            product = builder.fmul(*(builder.load(term, align=1) for term in terms))
            builder.store(builder.fadd(builder.load(totals[lanes]), product), totals[lanes])

        totals = lane_totals(builder, kind)
        along_row(builder, width, add)
        builder.store(summed(builder, totals), builder.inttoptr(target, kind.as_pointer()))

    _for_each_float(builder, item_bytes, dot)


@on_words
def _copy(builder: Any, target: Any, source: Any, words: Any) -> None:
    def copy(column: Any, lanes: int) -> None:
        new, old = (_lanes_at(builder, row, _INT32, column, lanes) for row in (target, source))
        builder.store(builder.load(old, align=1), new, 1)

    along_row(builder, words, copy, _BLOCKS[1:])


@on_words
def _dequantize(builder: Any, target: Any, codes: Any, width: Any, scale: Any) -> None:
    """Stores a row of int8 codes as float32, with the rounding that `_emit_sum` has."""
    divisor = builder.load(_lanes_at(builder, scale, _FLOAT, _INT64(0), 1), align=1)
    factor = builder.fdiv(divisor.type([1.0]), divisor)

    def convert(column: Any, lanes: int) -> None:
        row = builder.load(_lanes_at(builder, codes, ir.IntType(8), column, lanes), align=1)
        factors = builder.shuffle_vector(factor, factor, ir.VectorType(_INT32, lanes)(None))
        row = builder.fmul(builder.sitofp(row, factors.type), factors)
        builder.store(row, _lanes_at(builder, target, _FLOAT, column, lanes), 1)

    along_row(builder, width, convert, _BLOCKS[1:])


@on_words
def _as_bits(builder: Any, address: Any) -> Any:
    """Packs `_FLAGS` bytes into one bit each, which is set unless the byte is zero."""
    kind = ir.VectorType(ir.IntType(8), _FLAGS)
    flags = builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)
    return builder.bitcast(builder.icmp_unsigned("!=", flags, kind(None)), _INT64)


@on_words
def _lowest_bit(builder: Any, bits: Any) -> Any:
    return builder.cttz(bits, cgutils.true_bit)


@on_words
def increment(builder: Any, address: Any) -> Any:
    pointer = builder.inttoptr(address, _INT64.as_pointer())
    return builder.atomic_rmw("add", pointer, _INT64(1), "seq_cst")


@on_words
def _call(builder: Any, task: Any, row: Any, gradient: Any, later: Any, its_gradient: Any) -> None:
    """Calls the task's step, as `emit.row_step` describes."""
    kind = ir.FunctionType(ir.VoidType(), [_INT64] * 5).as_pointer()
    fields = builder.inttoptr(task, kind.as_pointer())
    builder.call(
        builder.load(builder.gep(fields, [_INT64(STEP)])),
        [task, row, gradient, later, its_gradient],
    )


_inner = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
# Some functions with one caller compile faster as part of it, since LLVM then sees them once.
_inlined = numba.njit(inline="always")


@_inner
def _clear(address: int, length: int) -> None:
    words = pointer(address, np.int32)
    for i in range(length // 4):
        words[i] = 0


class _Scratch(NamedTuple):
    """The addresses of a thread's working memory for one task.

    Attributes:
        spare: One row.
        zeros: A row of zeros, which also serves as the indices of one row and those after it.
        keys: Each id above its position, and then `other` for their sort, which counts in `starts`.
        rows: For each key its row, and in `bags` and `weights` its bag and weight.
        ends: Where each run of keys ends.
        flags: A byte for each id, and `_FLAGS` more.
    """

    spare: int
    zeros: int
    starts: int
    keys: int
    other: int
    weights: int
    rows: int
    bags: int
    ends: int
    flags: int


@_inner
def _laid_out(task: Any, spare: int) -> _Scratch:
    zeros, starts = spare + 8 * task[WIDTH], spare + 16 * task[WIDTH] + 4 * _AHEAD + 8
    _clear(zeros, starts - zeros)
    keys, room = starts + (4 << _DIGIT), 4 * (task[COUNT] + 2 * _AHEAD)
    other, weights, rows = keys + 2 * room, keys + 4 * room, keys + 6 * room
    bags, ends, flags = rows + room, rows + 2 * room, rows + 3 * room
    return _Scratch(spare, zeros, starts, keys, other, weights, rows, bags, ends, flags)


@_inner
def _flagged(flags: int, count: int, places: Any) -> int:
    """Lists the places of the bytes that are set, and returns how many there are.

    The loops that set the bytes can then be vectorised, and this one visits the set ones alone.
    """
    for i in range(_FLAGS):
        pointer(flags, np.uint8)[count + i] = 0
    taken = 0
    for start in range(0, count, _FLAGS):
        bits = _as_bits(flags + start)
        while bits:
            places[taken] = start + _lowest_bit(bits)
            bits &= bits - 1
            taken += 1
    return taken


@_inner
def _keys_of_flagged(task: Any, at: _Scratch, first: int, count: int, keys: Any, low: int) -> int:
    """Lists each flagged id from position `first` on, less `low`, above its position.

    Returns how many there are.
    """
    narrow, wide = pointer(task[IDS], np.int32), pointer(task[IDS], np.int64)
    places = pointer(at.rows, np.int32)
    is_wide, taken = task[ID_BYTES] == 8, _flagged(at.flags, count, places)
    for i in range(taken):
        position = first + places[i]
        keys[i] = (wide[position] if is_wide else narrow[position]) - low << 32 | position
    return taken


@_inlined
def _own_rows(task: Any, at: _Scratch) -> tuple[int, int]:
    """Returns the task's range of rows. All tasks cut the table at the quantiles of one sample.

    The last rows go first: where ids are numbered by frequency, those have the fewest repeats.
    """
    size, parts, part = task[ROWS], task[PARTS], task[PARTS] - 1 - task[PART]
    if parts == 1:
        return 0, size
    narrow, wide = pointer(task[IDS], np.int32), pointer(task[IDS], np.int64)
    keys, count, taken = pointer(at.keys, np.int64), task[COUNT], 0
    for i in range(min(count, _SAMPLE)):
        position = (i * _GOLDEN & 0xFFFFFFFF) * count >> 32
        row = wide[position] if task[ID_BYTES] == 8 else narrow[position]
        keys[taken] = row << 32
        taken += 0 <= row < size
    keys[taken] = 0  # so that no sample is empty
    keys, taken = _sorted(at, taken + 1, size), taken + 1
    low, high = keys[taken * part // parts] >> 32, keys[taken * (part + 1) // parts] >> 32
    return low * (part > 0), high if part + 1 < parts else size


@_inlined
def _select(task: Any, at: _Scratch, low: int, high: int) -> int:
    """Lists the keys of the ids in a range of rows. Returns how many."""
    flags, taken = pointer(at.flags, np.uint8), 0
    for first in range(0, task[COUNT], _SCANNED):
        count = min(_SCANNED, task[COUNT] - first)
        if task[ID_BYTES] == 8:
            wide = pointer(task[IDS] + 8 * first, np.int64)
            for i in range(count):
                flags[i] = np.uint64(wide[i] - low) < np.uint64(high - low)
        else:
            narrow = pointer(task[IDS] + 4 * first, np.int32)
            for i in range(count):
                flags[i] = np.uint32(narrow[i] - low) < np.uint32(high - low)
        keys = pointer(at.keys + 8 * taken, np.int64)
        taken += _keys_of_flagged(task, at, first, count, keys, low)
    return taken


@_inner
def _sorted(at: _Scratch, count: int, size: int) -> Any:
    """A radix sort of the keys by row, which keeps repeats in order. Returns the sorted keys.

    Unlike a hash table it has no branch to mispredict, and it puts the rows in memory's order. It
    loads four keys before it stores any, so that their loads can overlap.
    """
    bits, most = 1, _DIGIT if count >> _DIGIT else 9
    while size - 1 >> bits:
        bits += 1
    passes = -(-bits // most)
    digit = -(-bits // passes)
    mask = (1 << digit) - 1
    source, target, starts = at.keys, at.other, pointer(at.starts, np.int32)
    for shift in range(32, 32 + bits, digit):
        keys, spare = pointer(source, np.int64), pointer(target, np.int64)
        keys[count] = keys[count + 1] = keys[count + 2] = -1  # these stay last
        for value in range(mask + 1):
            starts[value] = 0
        for i in range(0, count, 4):
            a, b, c, d = keys[i], keys[i + 1], keys[i + 2], keys[i + 3]
            starts[a >> shift & mask] += 1
            starts[b >> shift & mask] += 1
            starts[c >> shift & mask] += 1
            starts[d >> shift & mask] += 1
        start = 0
        for value in range(mask + 1):
            start, starts[value] = start + starts[value], start
        for i in range(0, count, 4):
            a, b, c, d = keys[i], keys[i + 1], keys[i + 2], keys[i + 3]
            p, q = _next(starts, a >> shift & mask), _next(starts, b >> shift & mask)
            r, s = _next(starts, c >> shift & mask), _next(starts, d >> shift & mask)
            for place in (p, q, r, s):  # a store by itself would wait for its line
                prefetch(target + 8 * place + 8)
            spare[p], spare[q], spare[r], spare[s] = a, b, c, d
        source, target = target, source
    return pointer(source, np.int64)


@_inner
def _next(starts: Any, value: int) -> int:
    place = starts[value]
    starts[value] = place + 1
    return place


@_inner
def _look_up(address: int, rows: Any) -> None:
    """A negative id wraps. The framework's look-up has dealt with any outside, so those clamp."""
    task = pointer(address, np.int64)
    narrow, wide = pointer(task[IDS], np.int32), pointer(task[IDS], np.int64)
    count, size, stride = task[COUNT], task[ROWS], task[WIDTH] * task[VALUE_BYTES]
    for i in range(count + _AHEAD):
        row = 0 if i >= count else wide[i] if task[ID_BYTES] == 8 else narrow[i]
        row = row + size if row < 0 else row
        rows[i] = 0 if row < 0 else row if row < size else size - 1
    for i in range(count):
        _call(address, rows[i], task[VALUES] + i * stride, rows[i + _AHEAD], 0)


@_inlined
def _note_bags(task: Any, keys: Any, count: int, bags: Any, weights: int) -> None:
    """Lists the bag of each key, and its weight if there are any."""
    given, share = pointer(task[BAGS], np.int32), task[BAG_COUNT] / task[COUNT]
    if task[BAGS]:
        for i in range(count):
            bags[i] = given[np.int32(keys[i])]
    else:  # a division, but faster
        for i in range(count):
            bags[i] = np.int32((np.int32(keys[i]) + 0.5) * share)
    if not task[WEIGHTS]:
        return
    source, target = pointer(task[WEIGHTS], np.int32), pointer(weights, np.int32)
    words = task[VALUE_BYTES] // 4
    for word in range(words):
        for i in range(count):
            target[i * words + word] = source[np.int32(keys[i]) * words + word]


@_inlined
def _note_runs(values: Any, count: int, at: _Scratch, is_singly: bool) -> int:
    """Lists where each run of equal values ends, or each single value. Returns their number."""
    flags, ends = pointer(at.flags, np.uint8), pointer(at.ends, np.int32)
    flags[0], flags[count] = 0, count > 0
    for i in range(1, count):
        flags[i] = is_singly | (values[i] != values[i - 1])
    return _flagged(at.flags, count + 1, ends)


@_inlined
def _select_bags(task: Any, at: _Scratch) -> int:
    """Selects the ids in a share of the bags, and clears those bags' sums."""
    narrow, wide = pointer(task[IDS], np.int32), pointer(task[IDS], np.int64)
    bags, is_listed, is_wide = pointer(task[BAGS], np.int32), task[BAGS] != 0, task[ID_BYTES] == 8
    size, count, stride = task[ROWS], task[BAG_COUNT], task[WIDTH] * task[VALUE_BYTES]
    low, high = count * task[PART] // task[PARTS], count * (task[PART] + 1) // task[PARTS]
    if task[MODE] == SUMS:
        _clear(task[VALUES] + low * stride, (high - low) * stride)
    run, flags = task[COUNT] // count, pointer(at.flags, np.uint8)
    first, length = (0, task[COUNT]) if is_listed else (low * run, (high - low) * run)
    for i in range(length):
        row = wide[first + i] if is_wide else narrow[first + i]
        flags[i] = np.uint64(row) < np.uint64(size)
    for i in range(length * is_listed):
        flags[i] &= (bags[i] >= low) & (bags[i] < high)
    return _keys_of_flagged(task, at, first, length, pointer(at.keys, np.int64), np.int64(0))


@_inner
def _list_runs(task: Any, at: _Scratch, keys: Any, count: int, by: int, is_singly: bool) -> int:
    """Takes the keys apart, and finds the runs in the list at `by`. Returns their number."""
    rows, bags = pointer(at.rows, np.int32), pointer(at.bags, np.int32)
    ends = pointer(at.ends, np.int32)
    _note_bags(task, keys, count, bags, at.weights)
    for i in range(count):
        rows[i] = keys[i] >> 32
    runs = _note_runs(pointer(by, np.int32), count, at, is_singly)
    for i in range(_AHEAD):  # so that looking ahead needs no test
        rows[count + i] = bags[count + i] = 0
        ends[runs + i] = count
    return runs


@_inlined
def _by_row(address: int, at: _Scratch) -> None:
    """Sums each row's gradient, and then steps the row or takes the square of that sum."""
    task, keys = pointer(address, np.int64), pointer(at.keys, np.int64)
    if task[ID_BYTES]:
        low, high = _own_rows(task, at)
        taken = _select(task, at, low, high)
        keys = _sorted(at, taken, max(high - low, 1))
    else:
        low, taken = task[IDS], task[COUNT]
        for position in range(taken):
            keys[position] = position << 32 | position
    runs = _list_runs(task, at, keys, taken, at.rows, np.bool_(False))
    rows, bags = pointer(at.rows, np.int32), pointer(at.bags, np.int32)
    ends, start = pointer(at.ends, np.int32), 0
    width, item, values, writes = task[WIDTH], task[VALUE_BYTES], task[VALUES], task[MODE] == WRITES
    stride, is_weighted = width * item, task[WEIGHTS] != 0
    for i in range(runs):
        later = values + bags[start + _AHEAD] * stride
        count, gradient = ends[i] - start, values + bags[start] * stride
        if stride > 0 and (is_weighted or count > 1):  # catching up has no gradient
            gradient, weights = at.spare, (at.weights + start * item) * is_weighted
            _sum_rows(gradient, at.zeros, values, at.bags + 4 * start, weights, count, width, item)
        if writes:
            _call(address, low + rows[start], gradient, low + rows[ends[i + _AHEAD - 1]], later)
        else:
            _prefetch_row(later, stride)
            _dot(task[NUMBERS] + np.int32(keys[start]) * item, gradient, gradient, width, item)
        start = ends[i]


@_inner
def _scales_of(task: Any) -> int:
    """Returns the address of the scales if the task reads int8 codes by itself, and else 0."""
    return task[FIRST_ARRAY + 2] if task[FIRST_ARRAY + 1] == task[WIDTH] and not task[STEP] else 0


@_inlined
def _by_bag(address: int, at: _Scratch) -> None:
    """Adds each bag's rows to its sum, or takes each row's product with its bag's gradient."""
    task, keys = pointer(address, np.int64), pointer(at.keys, np.int64)
    is_singly, scales = task[MODE] == DOTS or task[STEP] != 0, _scales_of(task)
    runs = _list_runs(task, at, keys, _select_bags(task, at), at.bags, is_singly)
    rows, bags = pointer(at.rows, np.int32), pointer(at.bags, np.int32)
    ends, start = pointer(at.ends, np.int32), 0
    width, item, is_weighted = task[WIDTH], task[VALUE_BYTES], task[WEIGHTS] != 0
    for i in range(runs):
        total, later = task[VALUES] + bags[start] * width * item, rows[ends[i + _AHEAD - 1]]
        matrix, indices = task[FIRST_ARRAY], at.rows + 4 * start
        row = matrix + rows[start] * width * item
        if task[STEP]:  # the row that it gives is then a matrix of its own
            _call(address, rows[start], at.spare, later, 0)
            row, matrix, indices = at.spare, at.spare, at.zeros
        elif is_singly:
            _prefetch_row(matrix + later * width * item, width * item)
        if task[MODE] == SUMS:
            weights, count = (at.weights + start * item) * is_weighted, ends[i] - start
            if scales:
                _sum_codes(total, total, matrix, indices, weights, count, width, scales)
            else:
                _sum_rows(total, total, matrix, indices, weights, count, width, item)
        else:
            _dot(task[NUMBERS] + np.int32(keys[start]) * item, total, row, width, item)
        start = ends[i]


@_inner
def _sum_full_bags(task: Any, at: _Scratch) -> bool:
    """`_by_bag` for equal runs of stored rows. It declines if an id is outside the table."""
    narrow, wide = pointer(task[IDS], np.int32), pointer(task[IDS], np.int64)
    count, width, item = task[BAG_COUNT], task[WIDTH], task[VALUE_BYTES]
    low, high = count * task[PART] // task[PARTS], count * (task[PART] + 1) // task[PARTS]
    run, rows, is_wide = task[COUNT] // count, pointer(at.rows, np.int32), task[ID_BYTES] == 8
    length, size, outside = (high - low) * run, np.uint64(task[ROWS]), False
    for i in range(length):
        row = wide[low * run + i] if is_wide else narrow[low * run + i]
        rows[i] = row
        outside |= bool(np.uint64(row) >= size)
    if outside:
        return False
    _clear(at.rows + 4 * length, 4 * _AHEAD)
    matrix, scales = task[FIRST_ARRAY], _scales_of(task)
    if scales and run == 1 and not task[WEIGHTS]:
        totals = task[VALUES] + 4 * low * width
        for i in range(length):
            row, later = rows[i], rows[i + 3 * _AHEAD]
            prefetch(matrix + later * width)
            prefetch(matrix + later * width + width - 1)
            prefetch(scales + 4 * later)
            _dequantize(totals + 4 * i * width, matrix + row * width, width, scales + 4 * row)
        return True
    for bag in range(low, high):
        weights = (task[WEIGHTS] + bag * run * item) * (task[WEIGHTS] != 0)
        total, indices = task[VALUES] + bag * width * item, at.rows + 4 * (bag - low) * run
        if scales:
            _sum_codes(total, at.zeros, matrix, indices, weights, run, width, scales)
        else:
            _sum_rows(total, at.zeros, matrix, indices, weights, run, width, item)
    return True


@_inner
def _copy_rows(task: Any, at: _Scratch) -> None:
    """`_by_bag` for bags of one id, with no weight and no step."""
    narrow, wide = pointer(task[IDS], np.int32), pointer(task[IDS], np.int64)
    count, stride, rows = task[COUNT], task[WIDTH] * task[VALUE_BYTES], pointer(at.keys, np.int64)
    low, high = count * task[PART] // task[PARTS], count * (task[PART] + 1) // task[PARTS]
    for i in range(low, high + 2 * _AHEAD):
        row = -1 if i >= high else wide[i] if task[ID_BYTES] == 8 else narrow[i]
        rows[i - low] = task[FIRST_ARRAY] + row * stride if 0 <= row < task[ROWS] else at.zeros
    for i in range(high - low):
        _prefetch_row(rows[i + 2 * _AHEAD], stride)
        _copy(task[VALUES] + (low + i) * stride, rows[i], stride // 4)


def _work(call_address: Any) -> None:
    """Runs the call's tasks until none is left. Any number of threads may do so at once."""
    call = pointer(call_address, np.int64)
    spare = call[SCRATCH] + call[SCRATCH_BYTES] * increment(call_address + 8 * NEXT_THREAD)
    while True:
        index = increment(call_address + 8 * NEXT_TASK)
        if index >= call[TASK_COUNT]:
            return
        address = call[TASKS] + index * call[TASK_BYTES]
        task = pointer(address, np.int64)
        if task[MODE] == LOOKS_UP:
            _look_up(address, pointer(spare, np.int64))
            continue
        at, has_runs = _laid_out(task, spare), task[MODE] == SUMS and not (task[BAGS] or task[STEP])
        if task[MODE] < SUMS:
            _by_row(address, at)
        elif (
            has_runs and task[COUNT] == task[BAG_COUNT] and not (task[WEIGHTS] or _scales_of(task))
        ):
            _copy_rows(task, at)
        elif not (has_runs and _sum_full_bags(task, at)):
            _by_bag(address, at)


def compiled(function: Callable[[Any], None]) -> Any:
    """A C function of one address, which is cached on disk."""
    compile_it = functools.partial(numba.cfunc, numba.void(numba.int64), error_model="numpy")
    try:
        return compile_it(cache=True)(function)
    except Exception:  # the cache is damaged, or it can't be written
        with contextlib.suppress(RuntimeError, OSError):
            caching.FunctionCache(function).flush()  # so that the next process fills it anew
        return compile_it()(function)


work = compiled(_work)
