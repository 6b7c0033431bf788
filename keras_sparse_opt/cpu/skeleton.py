"""The kernel's loop: check ids, group repeats, prefetch, sum, and call the row's step.

It knows no rule, so it is compiled once and cached on disk. Its intrinsics and
constants live in this file because numba's cache notices changes to this file alone.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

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
ID_BYTES = 6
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
ARRAYS = 18  # number of arrays: the weight and its state
FIRST_ARRAY = 19  # from here on, each array's address and the bytes in one of its rows

# What a task does. All but the first write to no array: see `Engine.read`.
WRITES, SQUARES, LOOKS_UP, SUMS, DOTS = range(5)

LANES = 8
_AHEAD = 8  # rows between a prefetch and its use
_LINE = 64
_MOST_PREFETCHED = 512  # bytes of a row; the processor's own prefetcher follows longer ones
_GOLDEN = -0x61C8864680B583EB  # 2**64 / the golden ratio, as an int64

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


def scratch_bytes(count: int, width: int) -> int:
    """The working memory that a thread needs for a task of `count` ids."""
    return (16 * width + 56 * (count + 2 * _AHEAD)) // _LINE * _LINE + 2 * _LINE


def along_row(builder: ir.IRBuilder, width: Any, body: Callable[[Any, int], None]) -> None:
    """Emits `body(column, lanes)` for whole vectors, then for the columns left over."""
    whole = builder.and_(width, _INT64(-LANES))
    for start, stop, lanes in ((_INT64(0), whole, LANES), (whole, width, 1)):
        with cgutils.for_range_slice(builder, start, stop, _INT64(lanes)) as (column, _):
            body(column, lanes)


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
def _pointer(typing: Any, address: Any, kind: Any) -> Any:
    result = numba.types.CPointer(getattr(kind, "dtype", kind))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(numba.int64, kind), generate


def _for_each_float(builder: ir.IRBuilder, item_bytes: Any, body: Callable[[Any], None]) -> None:
    """Emits `body(kind)` for float32 and for float64, and the choice between them."""
    with builder.if_else(builder.icmp_signed("==", item_bytes, _INT64(4))) as branches:
        for branch, kind in zip(branches, (ir.FloatType(), ir.DoubleType()), strict=True):
            with branch:
                body(kind)


def _lanes_at(builder: ir.IRBuilder, row: Any, kind: Any, column: Any, lanes: int) -> Any:
    start = builder.gep(builder.inttoptr(row, kind.as_pointer()), [column])
    return builder.bitcast(start, ir.VectorType(kind, lanes).as_pointer())


@intrinsic
def _add(
    typing: Any, target: Any, first: Any, second: Any, factor: Any, width: Any, item_bytes: Any
) -> Any:
    """Rows: target = first + second * factor. As a Python loop it would double the compile time."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        *rows, factor, width, item_bytes = args

        def add(kind: Any, column: Any, lanes: int) -> None:
            out, *terms = (_lanes_at(builder, row, kind, column, lanes) for row in rows)
            first, second = (builder.load(term, align=1) for term in terms)
            number, factors = builder.fptrunc(factor, kind), first.type(ir.Undefined)
            for lane in range(lanes):
                factors = builder.insert_element(factors, number, _INT32(lane))
            builder.store(builder.fadd(first, builder.fmul(second, factors)), out, align=1)

        _for_each_float(
            builder, item_bytes, lambda k: along_row(builder, width, functools.partial(add, k))
        )
        return context.get_dummy_value()

    return numba.void(*[numba.int64] * 3, numba.float64, *[numba.int64] * 2), generate


@intrinsic
def _dot(typing: Any, target: Any, first: Any, second: Any, width: Any, item_bytes: Any) -> Any:
    """Stores the dot product of two rows at `target`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target, *rows, width, item_bytes = args

        def dot(kind: Any) -> None:
            def add(column: Any, lanes: int) -> None:
                terms = (_lanes_at(builder, row, kind, column, lanes) for row in rows)
                product = builder.fmul(*(builder.load(term, align=1) for term in terms))
                builder.store(builder.fadd(builder.load(totals[lanes]), product), totals[lanes])

            totals = lane_totals(builder, kind)
            along_row(builder, width, add)
            builder.store(summed(builder, totals), builder.inttoptr(target, kind.as_pointer()))

        _for_each_float(builder, item_bytes, dot)
        return context.get_dummy_value()

    return numba.void(*[numba.int64] * 5), generate


@intrinsic
def _prefetch(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], pointer), *map(_INT32, (0, 3, 1))])
        return context.get_dummy_value()

    return numba.void(numba.int64), generate


@intrinsic
def _increment(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[0], _INT64.as_pointer())
        return builder.atomic_rmw("add", pointer, _INT64(1), "seq_cst")

    return numba.int64(numba.int64), generate


@intrinsic
def _call(typing: Any, function: Any, task: Any, row: Any, gradient: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [_INT64] * 3)
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])
        return context.get_dummy_value()

    return numba.void(*[numba.int64] * 4), generate


_inner = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


@_inner
def _select(task: Any, rows: Any, positions: Any) -> int:
    """Lists the task's share of the ids that are in the table. Returns their number."""
    narrow, wide = _pointer(task[IDS], np.int32), _pointer(task[IDS], np.int64)
    is_wide, size, part, parts = task[ID_BYTES] == 8, task[ROWS], task[PART], task[PARTS]
    taken = 0
    for position in range(task[COUNT]):
        row = wide[position] if is_wide else narrow[position]
        # Sixteen neighbours share an owner, so that threads seldom write to one cache line.
        owner = ((((row >> 4) * _GOLDEN >> 40) & 0xFFFFFF) * parts) >> 24
        rows[taken] = row
        positions[taken] = position
        taken += (owner == part) & (row >= 0) & (row < size)
    return taken


@_inner
def _group(taken: int, rows: Any, positions: Any, ends: Any, order: Any, spare: int) -> int:
    """Packs the distinct rows into `rows`, and their positions, row by row, into `order`.

    `ends[i]` becomes the end of row i's run in `order`. Returns the number of distinct rows.
    """
    groups, slots = _pointer(spare, np.int32), _pointer(spare + 4 * taken, np.int32)
    bits = 4
    while (1 << bits) < 4 * taken:
        bits += 1
    mask = (1 << bits) - 1
    for slot in range(mask + 1):
        slots[slot] = -1
    distinct = 0
    for i in range(taken):
        row = rows[i]
        slot = (row * _GOLDEN >> (64 - bits)) & mask
        while slots[slot] >= 0 and rows[slots[slot]] != row:
            slot = (slot + 1) & mask
        if slots[slot] < 0:
            slots[slot] = distinct
            rows[distinct] = row
            ends[distinct] = 0
            distinct += 1
        groups[i] = slots[slot]
        ends[groups[i]] += 1
    start = 0
    for i in range(distinct):
        start, ends[i] = start + ends[i], start
    for i in range(taken):
        order[ends[groups[i]]] = positions[i]
        ends[groups[i]] += 1
    return distinct


@_inner
def _prefetch_row(address: int, length: int) -> None:
    line = address & -_LINE
    end = address + (length if length < _MOST_PREFETCHED else _MOST_PREFETCHED)
    while line < end:
        _prefetch(line)
        line += _LINE


@_inner
def _prefetch_arrays(task: Any, row: int) -> None:
    for column in range(FIRST_ARRAY, FIRST_ARRAY + 2 * task[ARRAYS], 2):
        _prefetch_row(task[column] + row * task[column + 1], task[column + 1])


@_inner
def _look_up(address: int, rows: Any) -> None:
    """A negative id wraps. The framework's look-up has dealt with any outside, so those clamp."""
    task = _pointer(address, np.int64)
    narrow, wide = _pointer(task[IDS], np.int32), _pointer(task[IDS], np.int64)
    count, size, stride = task[COUNT], task[ROWS], task[WIDTH] * task[VALUE_BYTES]
    for i in range(count + _AHEAD):
        row = 0 if i >= count else wide[i] if task[ID_BYTES] == 8 else narrow[i]
        row = row + size if row < 0 else row
        rows[i] = 0 if row < 0 else row if row < size else size - 1
    for i in range(count):
        _prefetch_arrays(task, rows[i + _AHEAD])
        _call(task[STEP], address, rows[i], task[VALUES] + i * stride)


@_inner
def _bag_of(task: Any, position: int, run: int) -> int:
    if task[BAGS]:
        return _pointer(task[BAGS], np.int32)[position]
    return position if run == 1 else int(np.uint32(position) // np.uint32(run))


@_inner
def _weight_of(task: Any, position: int) -> float:
    if not task[WEIGHTS]:
        return 1.0
    if task[VALUE_BYTES] == 4:
        return _pointer(task[WEIGHTS], np.float32)[position]
    return _pointer(task[WEIGHTS], np.float64)[position]


@_inner
def _clear(address: int, length: int) -> None:
    words = _pointer(address, np.int32)
    for i in range(length // 4):
        words[i] = 0


@_inner
def _pool(address: int, spare: int, rows: Any, positions: Any, bags: Any) -> None:
    """SUMS or DOTS, for the task's share of the bags."""
    task = _pointer(address, np.int64)
    narrow, wide = _pointer(task[IDS], np.int32), _pointer(task[IDS], np.int64)
    width, item, size, count = task[WIDTH], task[VALUE_BYTES], task[ROWS], task[BAG_COUNT]
    low, high = count * task[PART] // task[PARTS], count * (task[PART] + 1) // task[PARTS]
    run, stride, is_wide, taken = task[COUNT] // count, width * item, task[ID_BYTES] == 8, 0
    start, stop = (0, task[COUNT]) if task[BAGS] else (low * run, high * run)
    for position in range(start, stop):
        row, bag = wide[position] if is_wide else narrow[position], _bag_of(task, position, run)
        rows[taken], positions[taken], bags[taken] = row, position, bag
        taken += (row >= 0) & (row < size) & (bag >= low) & (bag < high)
    for i in range(_AHEAD):
        rows[taken + i] = 0

    if task[MODE] == SUMS:
        _clear(task[VALUES] + low * stride, (high - low) * stride)
    for i in range(taken):
        _prefetch_arrays(task, rows[i + _AHEAD])
        row, own = task[FIRST_ARRAY] + rows[i] * stride, task[VALUES] + bags[i] * stride
        if task[STEP]:
            _call(task[STEP], address, rows[i], spare)
            row = spare
        if task[MODE] == SUMS:
            _add(own, own, row, _weight_of(task, positions[i]), width, item)
        else:
            _dot(task[NUMBERS] + positions[i] * item, own, row, width, item)


@_inner
def _by_row(address: int, total: int, base: int, room: int) -> None:
    """WRITES or SQUARES, which take the summed gradient of each of the task's rows."""
    task = _pointer(address, np.int64)
    rows, positions = _pointer(base, np.int64), _pointer(base + 8 * room, np.int32)
    ends, order = _pointer(base + 12 * room, np.int32), _pointer(base + 16 * room, np.int32)
    taken = _select(task, rows, positions)
    distinct = _group(taken, rows, positions, ends, order, base + 20 * room)
    run, bags = task[COUNT] // task[BAG_COUNT], positions
    for j in range(taken):
        bags[j] = _bag_of(task, order[j], run)
    for i in range(_AHEAD):  # so that looking ahead needs no test
        rows[distinct + i] = bags[taken + i] = 0

    width, item, values = task[WIDTH], task[VALUE_BYTES], task[VALUES]
    stride, zeros, start, writes = width * item, total + 8 * width, 0, task[MODE] == WRITES
    _clear(zeros, stride)
    for i in range(distinct):
        if writes:
            _prefetch_arrays(task, rows[i + _AHEAD])
        gradient = zeros
        for j in range(start, ends[i]):
            _prefetch_row(values + bags[j + _AHEAD] * stride, stride)
            if j == start and not task[WEIGHTS]:
                gradient = values + bags[j] * stride
            else:
                term = values + bags[j] * stride
                _add(total, gradient, term, _weight_of(task, order[j]), width, item)
                gradient = total
        if writes:
            _call(task[STEP], address, rows[i], gradient)
        else:
            _dot(task[NUMBERS] + order[start] * item, gradient, gradient, width, item)
        start = ends[i]


def _work(call_address: Any) -> None:
    """Runs the call's tasks until none is left. Any number of threads may do so at once."""
    call = _pointer(call_address, np.int64)
    spare = call[SCRATCH] + call[SCRATCH_BYTES] * _increment(call_address + 8 * NEXT_THREAD)
    while True:
        index = _increment(call_address + 8 * NEXT_TASK)
        if index >= call[TASK_COUNT]:
            return
        address = call[TASKS] + index * call[TASK_BYTES]
        task = _pointer(address, np.int64)
        room, base = task[COUNT] + 2 * _AHEAD, spare + 16 * task[WIDTH]  # after two spare rows
        if task[MODE] == LOOKS_UP:
            _look_up(address, _pointer(base, np.int64))
        elif task[MODE] in (SUMS, DOTS):
            positions, bags = (
                _pointer(base + 8 * room, np.int32),
                _pointer(base + 12 * room, np.int32),
            )
            _pool(address, spare, _pointer(base, np.int64), positions, bags)
        else:
            _by_row(address, spare, base, room)


_compile = functools.partial(numba.cfunc, numba.void(numba.int64), error_model="numpy")
try:
    work = _compile(cache=True)(_work)
except Exception:  # the cache is damaged, or it can't be written
    work = _compile()(_work)
    with contextlib.suppress(RuntimeError, OSError):
        caching.FunctionCache(_work).flush()  # so that the next process fills it anew
