"""Hashes blocks of rows at the speed of memory, and marks those whose hash is new.

Each pair of words is mixed with random keys, and gives the two halves of their 128-bit product. A
fingerprint is a polynomial in the sums of those over each cache line. As the keys are random, no
pattern of weights favours a collision.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir

from keras_sparse_opt.cpu.skeleton import compiled, increment, on_words, pointer, prefetch
from keras_sparse_opt.cpu.team import own_team

_TASK_BYTES = 2**20
_AHEAD = 2048  # bytes between a prefetch and its use
_FIRST_ARRAY = 6
_KEYS = 9  # one for each word of a line, and the polynomial's

_inner = numba.njit(inline="always")


def new_keys(random: np.random.Generator) -> np.ndarray:
    return np.frombuffer(random.bytes(8 * _KEYS), "int64")


def compare(
    arrays: Sequence[np.ndarray],
    length: int,
    keys: np.ndarray,
    fingerprints: np.ndarray,
    is_changed: np.ndarray,
) -> None:
    """Renews the fingerprint of each `length` rows of all arrays, and marks it if it differs."""
    arrays = [np.ascontiguousarray(array) for array in arrays]
    tasks, team = sum(array.nbytes for array in arrays) // _TASK_BYTES + 1, own_team()
    fields = [0, len(fingerprints), -(-len(fingerprints) // tasks)]
    fields += [each.ctypes.data for each in (keys, fingerprints, is_changed)]
    for array in arrays:
        fields += [array.ctypes.data, length * array.nbytes // len(array), array.nbytes]
    words = np.array([*fields, 0], "int64")
    team.run(_work.address, words.ctypes.data, min(tasks, team.size))


@on_words
def _folded_product(builder: Any, first: Any, second: Any) -> Any:
    narrow, wide = ir.IntType(64), ir.IntType(128)
    product = builder.mul(*(builder.zext(each, wide) for each in (first, second)))
    halves = product, builder.lshr(product, wide(64))
    return builder.xor(*(builder.trunc(half, narrow) for half in halves))


@_inner
def _of_line(words: Any, keys: Any) -> int:
    total = 0
    for at in range(0, 8, 2):
        total += _folded_product(words[at] ^ keys[at], words[at + 1] ^ keys[at + 1])
    return total


@_inner
def _of_block(fields: Any, block: int) -> int:
    keys, total, place = pointer(fields[3], np.int64), 0, _FIRST_ARRAY
    factor = keys[_KEYS - 1] | 1
    while fields[place]:
        at = fields[place] + block * fields[place + 1]
        end = min(at + fields[place + 1], fields[place] + fields[place + 2])
        while at + 64 <= end:
            prefetch(at + _AHEAD)
            total, at = total * factor + _of_line(pointer(at, np.int64), keys), at + 64
        while at < end:
            is_wide = at + 4 <= end
            word = pointer(at, np.int32)[0] if is_wide else np.int32(pointer(at, np.uint8)[0])
            total = total * factor + _folded_product(word ^ keys[0], keys[1])
            at += 4 if is_wide else 1
        place += 3
    return total


def _compare(address: Any) -> None:
    """Renews fingerprints. The fields: the next task, the blocks in all and in a task, the rest."""
    fields = pointer(address, np.int64)
    fingerprints, is_changed = pointer(fields[4], np.int64), pointer(fields[5], np.uint8)
    while True:
        first = increment(address) * fields[2]
        if first >= fields[1]:
            return
        for block in range(first, min(first + fields[2], fields[1])):
            new = _of_block(fields, block)
            if fingerprints[block] != new:
                fingerprints[block], is_changed[block] = new, 1


_work = compiled(_compare)
