"""Hashes blocks of rows at the speed of memory, and marks those whose hash is new.

A fingerprint sums, over each pair of words, the two halves of their 128-bit product, once each word
is mixed with a key for its place. The seed is random, so no pattern of weights favours a collision.
"""

from collections.abc import Sequence
from concurrent import futures
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from keras_sparse_opt.cpu.skeleton import compiled, pointer

_BYTES_PER_THREAD = 2**21
_STRIDES = -0x61C8864680B583EB, 0x2545F4914F6CDD1D  # odd, and with no pattern in their bits
_FIRST_ARRAY = 5


def compare(
    arrays: Sequence[np.ndarray],
    length: int,
    seed: int,
    fingerprints: np.ndarray,
    is_changed: np.ndarray,
) -> None:
    """Renews the fingerprint of each `length` rows of all arrays, and marks it if it differs."""
    arrays = [np.ascontiguousarray(array) for array in arrays]
    fields = [seed, fingerprints.ctypes.data, is_changed.ctypes.data]
    for array in arrays:
        fields += [array.ctypes.data, length * array.nbytes // len(array), array.nbytes]
    most = sum(array.nbytes for array in arrays) // _BYTES_PER_THREAD
    threads = max(1, min(numba.config.NUMBA_NUM_THREADS, most))
    edges = [len(fingerprints) * part // threads for part in range(threads + 1)]
    first, *others = (np.array([*edges[i : i + 2], *fields, 0]) for i in range(threads))
    with futures.ThreadPoolExecutor(threads) as pool:
        helpers = [pool.submit(_work.ctypes, task.ctypes.data) for task in others]
        _work.ctypes(first.ctypes.data)
    for helper in helpers:
        helper.result()


@intrinsic
def _folded_product(typing: Any, first: Any, second: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        narrow, wide = ir.IntType(64), ir.IntType(128)
        product = builder.mul(*(builder.zext(each, wide) for each in args))
        halves = product, builder.lshr(product, wide(64))
        return builder.xor(*(builder.trunc(half, narrow) for half in halves))

    return numba.int64(numba.int64, numba.int64), generate


def _compare(address: Any) -> None:
    """Its fields: the range of blocks, the seed, the two results, each array's three, and 0."""
    fields = pointer(address, np.int64)
    fingerprints, is_changed = pointer(fields[3], np.int64), pointer(fields[4], np.uint8)
    seed = fields[2]
    other_seed = _folded_product(seed, _STRIDES[0])
    for block in range(fields[0], fields[1]):
        total, key, other_key, place = 0, seed, other_seed, _FIRST_ARRAY
        while fields[place]:
            offset = block * fields[place + 1]
            size = min(fields[place + 1], fields[place + 2] - offset)
            words = pointer(fields[place] + offset, np.int64)
            for pair in range(size >> 4):
                total += _folded_product(words[2 * pair] ^ key, words[2 * pair + 1] ^ other_key)
                key, other_key = key + _STRIDES[0], other_key + _STRIDES[1]
            if size & 15:
                rest, even, odd = pointer(fields[place] + offset + (size & -16), np.uint8), 0, 0
                for byte in range(size & 15):
                    even, odd = odd, even << 8 | np.int64(rest[byte])
                total += _folded_product(even ^ key, odd ^ other_key)
                key, other_key = key + _STRIDES[0], other_key + _STRIDES[1]
            place += 3
        if fingerprints[block] != total:
            fingerprints[block], is_changed[block] = total, 1


_work = compiled(_compare)
