"""Splits the kernel's work into tasks, and runs them on a team of threads."""

import math
import threading
from collections.abc import Sequence

import numba
import numpy as np

from keras_sparse_opt.cpu import skeleton
from keras_sparse_opt.cpu.skeleton import BAG_COUNT, COUNT, WIDTH
from keras_sparse_opt.cpu.team import Team, run_in_python_threads

_ELEMENTS_PER_THREAD = 2**17  # less than this isn't worth waking a thread for
_CHUNK = 2**14  # distinct ids in one task

_local = threading.local()


def run(tasks: Sequence[list[int]], distinct: Sequence[bool], team: Team | None) -> None:
    """Takes one task a table, and for each whether its ids are known to be distinct."""
    team = team or Team(numba.config.NUMBA_NUM_THREADS, run_in_python_threads)
    # A row takes a cache line at least. Bags with no ids at all still get their sums of zero.
    costs = [max(task[COUNT], task[BAG_COUNT]) * max(task[WIDTH], 16) for task in tasks]
    if not (total := sum(costs)):
        return
    count = max(1, min(team.size, total // _ELEMENTS_PER_THREAD))
    # Two tasks a thread even out uneven shares and late starts.
    task_cost = total / (2 * count if count > 1 else 1)
    pieces = [
        piece
        for task, cost, is_distinct in zip(tasks, costs, distinct, strict=True)
        if cost
        for piece in (_by_range if is_distinct else _by_owner)(task, math.ceil(cost / task_cost))
    ]
    share = max(skeleton.scratch_bytes(piece[COUNT], piece[WIDTH]) for piece in pieces)
    scratch = getattr(_local, "scratch", None)
    if scratch is None or scratch.nbytes < share * team.size:
        scratch = _local.scratch = np.empty(share * team.size // 8, "int64")
    table = np.array(pieces, "int64")
    fields = [table.ctypes.data, len(table), table.strides[0], scratch.ctypes.data, share, 0, 0]
    call = np.array(fields, "int64")
    if count == 1:
        skeleton.work.ctypes(call.ctypes.data)
    else:
        team.run(skeleton.work.address, call.ctypes.data, count)


def _by_owner(task: list[int], parts: int) -> list[list[int]]:
    """All repeats of an id go to one piece, or all ids of a bag, so no two write to one row."""
    pieces = [task.copy() for _ in range(parts)]
    for part, piece in enumerate(pieces):
        piece[skeleton.PART], piece[skeleton.PARTS] = part, parts
    return pieces


def _by_range(task: list[int], parts: int) -> list[list[int]]:
    chunk = min(_CHUNK, math.ceil(task[COUNT] / parts))
    pieces = []
    for start in range(0, task[COUNT], chunk):
        pieces.append(piece := task.copy())
        piece[skeleton.IDS] += start * task[skeleton.ID_BYTES]
        piece[skeleton.VALUES] += start * task[WIDTH] * task[skeleton.VALUE_BYTES]
        piece[COUNT] = piece[BAG_COUNT] = min(chunk, task[COUNT] - start)
    return pieces
