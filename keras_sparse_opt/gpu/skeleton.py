"""The kernels' loops: check ids, sum repeats, and call the step of a tile of rows.

One launch serves many tables, each a *task*. Their ids lie end to end in *places*, padded to whole
tiles. Repeats are summed with no atomics, and so in a fixed order:

1. `make_keys` adds each table's base to its ids, and the caller sorts the keys stably.
2. The places are cut into *chunks*. Where a run of one key enters a chunk from the one before,
   `sum_chunks` sums its part of that chunk.
3. `join_chunks` adds up those sums for each run, many chunks at a time.
4. `step_sorted` sums the run's first chunk, adds that total and steps the row.

So an id that comes n times costs about `CHUNK + n / (CHUNK * JOINED)` trips to memory in a row.
"""

import triton
import triton.language as tl

from keras_sparse_opt.gpu import lanes

# The fields of a task, in int64.
START = tl.constexpr(0)  # its first place
BASE = tl.constexpr(1)  # the key of its row 0
SALT = tl.constexpr(2)
ROWS = tl.constexpr(3)  # rows in the table
COUNT = tl.constexpr(4)  # number of ids
IDS = tl.constexpr(5)  # their address
ID_BYTES = tl.constexpr(6)  # 1 if they are a flag for each row, and 0 to take every row
VALUES = tl.constexpr(7)  # address of the gradient's rows
BAG_COUNT = tl.constexpr(8)  # the rows of VALUES
RUN = tl.constexpr(9)  # the ids that share one of them, unless there are BAGS
BAGS = tl.constexpr(10)  # address of each id's row of VALUES, in int32, or 0
WEIGHTS = tl.constexpr(11)  # address of each id's weight, or 0
HISTORY = tl.constexpr(12)  # its address, if the formula has one
FIRST_ARRAY = tl.constexpr(13)  # the arrays' addresses, then each scalar's bits or address

CHUNK = tl.constexpr(32)
JOINED = tl.constexpr(64)

# A kernel is compiled once, whatever these are.
_kernel = triton.jit(do_not_specialize=["task_count", "fields"])


@triton.jit
def _task_at(
    tasks: tl.tensor, task_count: tl.tensor, fields: tl.tensor, place: tl.tensor
) -> tl.tensor:
    low, high = task_count * 0, task_count
    while high - low > 1:
        middle = (low + high) // 2
        is_reached = tl.load(tasks + middle * fields + START) <= place
        low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle)
    return tasks + low * fields


@triton.jit
def _number(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.int32)


@triton.jit
def _ids_at(
    task: tl.tensor, position: tl.tensor, mask: tl.tensor, other: tl.constexpr
) -> tl.tensor:
    size = tl.load(task + ID_BYTES)
    if size == 8:
        ids = tl.load(lanes.pointer(task + IDS, tl.int64) + position, mask, other)
    elif size == 4:
        ids = tl.load(lanes.pointer(task + IDS, tl.int32) + position, mask, other).to(tl.int64)
    else:
        flags = tl.load(lanes.pointer(task + IDS, tl.int8) + position, mask & (size == 1), 1)
        ids = tl.where(mask & (flags != 0), position, other).to(tl.int64)
    return ids


@triton.jit
def _is_inside(task: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return (ids >= 0) & (ids < tl.load(task + ROWS))


@triton.jit
def _weights_at(
    task: tl.tensor, position: tl.tensor, mask: tl.tensor, real: tl.constexpr
) -> tl.tensor:
    is_weighted = tl.load(task + WEIGHTS) != 0
    return tl.load(lanes.pointer(task + WEIGHTS, real) + position, mask & is_weighted, 1.0)


@triton.jit
def _bag_rows(
    task: tl.tensor,
    position: tl.tensor,
    mask: tl.tensor,
    column: tl.tensor,
    real: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    """The row of VALUES for the id at each position, or zeros."""
    is_listed = tl.load(task + BAGS) != 0
    listed = tl.load(lanes.pointer(task + BAGS, tl.int32) + position, mask & is_listed, 0)
    bag = tl.where(is_listed, listed, position // _number(task + RUN))
    mask = mask & (bag >= 0) & (bag < _number(task + BAG_COUNT))
    return lanes.load(
        task + VALUES, bag.to(tl.int64) * width + column, mask & (column < width), real
    )


@triton.jit
def _gradients(
    task: tl.tensor,
    order: tl.tensor,
    place: tl.tensor,
    mask: tl.tensor,
    column: tl.tensor,
    real: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    """Loads the gradients of the ids that were sorted to these places."""
    position = tl.load(order + place, mask, 0).to(tl.int32) - _number(task + START)
    rows = _bag_rows(task, position, mask, column, real, width)
    return rows * _weights_at(task, position, mask, real)


@_kernel
def make_keys(
    tasks: tl.tensor, task_count: tl.tensor, fields: tl.tensor, keys: tl.tensor, tile: tl.constexpr
) -> None:
    """Padding, and ids outside the table, get the key after that of its last row."""
    first = tl.program_id(0) * tile
    task, place = _task_at(tasks, task_count, fields, first), first + tl.arange(0, tile)
    position = place - _number(task + START)
    ids = _ids_at(task, position, position < _number(task + COUNT), -1)
    key = tl.load(task + BASE) + tl.where(_is_inside(task, ids), ids, tl.load(task + ROWS))
    tl.store(keys + place, key.to(tl.int32))


@_kernel
def sum_chunks(
    tasks: tl.tensor,
    task_count: tl.tensor,
    fields: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    sums: tl.tensor,
    real: tl.constexpr,
    width: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    chunk = tl.program_id(0)
    first = chunk * CHUNK
    key = tl.load(keys + first)
    if key == tl.load(keys + first - 1, first > 0, -1):
        task = _task_at(tasks, task_count, fields, first)
        if _is_inside(task, key - tl.load(task + BASE)):
            place = first + tl.arange(0, CHUNK)[:, None]
            column = tl.program_id(1) * columns + tl.arange(0, columns)
            is_own = tl.load(keys + place) == key
            total = tl.sum(_gradients(task, order, place, is_own, column[None, :], real, width), 0)
            tl.store(sums + chunk.to(tl.int64) * width + column, total, column < width)


@_kernel
def join_chunks(
    tasks: tl.tensor,
    task_count: tl.tensor,
    fields: tl.tensor,
    keys: tl.tensor,
    sums: tl.tensor,
    real: tl.constexpr,
    width: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """The total goes to the first chunk that the run enters."""
    chunk, last = tl.program_id(0), tl.num_programs(0) - 1
    first = chunk * CHUNK
    key = tl.load(keys + first)
    is_entered = key == tl.load(keys + first - 1, chunk > 0, -1)
    is_first = key != tl.load(keys + first - CHUNK - 1, chunk > 1, -1)
    goes_on = key == tl.load(keys + first + CHUNK, chunk < last, -1)
    if is_entered & is_first & goes_on:
        task = _task_at(tasks, task_count, fields, first)
        if _is_inside(task, key - tl.load(task + BASE)):
            column = tl.program_id(1) * columns + tl.arange(0, columns)
            terms, start = tl.zeros((JOINED, columns), real), chunk.to(tl.int64)
            while goes_on:
                others = start + tl.arange(0, JOINED)[:, None]
                is_own = key == tl.load(keys + others * CHUNK, others <= last, -1)
                mask = is_own & (column[None, :] < width)
                terms += tl.load(sums + others * width + column[None, :], mask, 0.0)
                start += JOINED
                goes_on = key == tl.load(keys + start * CHUNK, start <= last, -1)
            tl.store(sums + chunk.to(tl.int64) * width + column, tl.sum(terms, 0), column < width)


@_kernel
def step_sorted(
    tasks: tl.tensor,
    task_count: tl.tensor,
    fields: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    sums: tl.tensor,
    result: tl.tensor,
    step: tl.constexpr,
    real: tl.constexpr,
    width: tl.constexpr,
    columns: tl.constexpr,
    tile: tl.constexpr,
    squares: tl.constexpr,
) -> None:
    """The first place of each run takes the step. With `squares` it gives its squared norm."""
    first = tl.program_id(0) * tile
    task = _task_at(tasks, task_count, fields, first)
    place, column = first + tl.arange(0, tile)[:, None], tl.arange(0, columns)[None, :]
    key, end = tl.load(keys + place), _number(task + START) + _number(task + COUNT)
    row = key - tl.load(task + BASE)
    is_row = _is_inside(task, row) & (key != tl.load(keys + place - 1, place > 0, -1))
    gradient = _gradients(task, order, place, is_row, column, real, width)

    later = place + 1
    goes_on = is_row & (key == tl.load(keys + later, later < end, -1))
    in_chunk = goes_on & (later % CHUNK != 0)
    while tl.max(in_chunk.to(tl.int32)) > 0:
        gradient += _gradients(task, order, later, in_chunk, column, real, width)
        later += in_chunk.to(tl.int32)
        goes_on = goes_on & (key == tl.load(keys + later, later < end, -1))
        in_chunk = goes_on & (later % CHUNK != 0)
    offsets = (later // CHUNK).to(tl.int64) * width + column
    gradient += tl.load(sums + offsets, goes_on & (column < width), 0.0)

    if squares:
        tl.store(result + place, tl.sum(gradient * gradient, 1)[:, None])
    else:
        step(task, row, column, is_row, gradient)


@_kernel
def step_listed(
    tasks: tl.tensor,
    task_count: tl.tensor,
    fields: tl.tensor,
    step: tl.constexpr,
    real: tl.constexpr,
    width: tl.constexpr,
    columns: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Steps rows that are named once at most, as those of a dense gradient are."""
    first = tl.program_id(0) * tile
    task, column = _task_at(tasks, task_count, fields, first), tl.arange(0, columns)[None, :]
    position = first - _number(task + START) + tl.arange(0, tile)[:, None]
    row = _ids_at(task, position, position < _number(task + COUNT), -1)
    is_row = _is_inside(task, row)
    mask = is_row & (position < _number(task + BAG_COUNT)) & (column < width)
    gradient = lanes.load(task + VALUES, position.to(tl.int64) * width + column, mask, real)
    step(task, row, column, is_row, gradient)


@triton.jit
def look_up(
    task: tl.tensor,
    read: tl.constexpr,
    stored: tl.constexpr,
    width: tl.constexpr,
    columns: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Overwrites VALUES. A negative id wraps, and one outside the table leaves its row as it is."""
    position = tl.program_id(0) * tile + tl.arange(0, tile)[:, None]
    column, is_id = tl.arange(0, columns)[None, :], position < _number(task + COUNT)
    row = _ids_at(task, position, is_id, 0)
    row = tl.where(row < 0, row + tl.load(task + ROWS), row)
    is_row = is_id & _is_inside(task, row)
    offsets, rows = position.to(tl.int64) * width + column, read(task, row, column, is_row, 0)
    lanes.store(task + VALUES, offsets, rows, is_row & (column < width), stored)


@triton.jit
def dot(
    task: tl.tensor,
    result: tl.tensor,
    read: tl.constexpr,
    real: tl.constexpr,
    width: tl.constexpr,
    columns: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    position = tl.program_id(0) * tile + tl.arange(0, tile)[:, None]
    column, is_id = tl.arange(0, columns)[None, :], position < _number(task + COUNT)
    row = _ids_at(task, position, is_id, -1)
    is_row = _is_inside(task, row)
    terms = read(task, row, column, is_row, 0) * _bag_rows(
        task, position, is_row, column, real, width
    )
    total = tl.sum(tl.where(is_row & (column < width), terms, 0.0), 1)
    tl.store(result + position, total[:, None], is_id)


@triton.jit
def pool(
    task: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    result: tl.tensor,
    read: tl.constexpr,
    real: tl.constexpr,
    width: tl.constexpr,
    columns: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Sums one bag a program. With BAGS, `order` lists its positions from `starts` on."""
    bag, is_listed, run = tl.program_id(0), tl.load(task + BAGS) != 0, _number(task + RUN)
    first = tl.where(is_listed, tl.load(starts + bag, is_listed, 0).to(tl.int32), bag * run)
    end = tl.where(is_listed, tl.load(starts + bag + 1, is_listed, 0).to(tl.int32), first + run)
    column, terms = tl.arange(0, columns)[None, :], tl.zeros((tile, columns), real)
    while first < end:
        place = first + tl.arange(0, tile)[:, None]
        listed = tl.load(order + place, is_listed & (place < end), 0).to(tl.int32)
        position = tl.where(is_listed, listed, place)
        row = _ids_at(task, position, place < end, -1)
        is_row = _is_inside(task, row)
        rows = read(task, row, column, is_row, 0) * _weights_at(task, position, is_row, real)
        terms += tl.where(is_row, rows, 0.0)
        first += tile
    tl.store(result + bag.to(tl.int64) * width + column, tl.sum(terms, 0)[None, :], column < width)
