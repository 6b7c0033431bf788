"""Stochastic rounding of float32 weights onto a 16-bit grid.

The noise is a hash of the element's place and the step, so it needs no state and is the same on
every path, backend and replica, and after a resume.
"""

import zlib

from keras import ops

from keras_sparse_opt.core.tensors import Tensor

# For each dtype: the bits of its fraction, and its smallest spacing that float32 can divide by.
_GRIDS = {"bfloat16": (7, 2.0**-126), "float16": (10, 2.0**-24)}


def salt(seed: int, variable_index: int) -> int:
    return zlib.crc32(f"{seed}/{variable_index}".encode()) >> 2


def round_stochastically(
    weight: Tensor, dtype: str, key: Tensor, row: Tensor, column: Tensor
) -> Tensor:
    """Moves each weight to one of its two neighbours in `dtype`, keeping its expected value.

    XLA may compute `weight` anew for each use, and the copies can differ in the last bit. A spacing
    taken from one copy and applied to another would then halve or double a weight that lies at a
    power of two. So each candidate below takes its size from a single use of `weight`.
    """
    fraction_bits, finest = _GRIDS[dtype]
    levels = 2 ** (23 - fraction_bits)
    noise = _mix(_mix(_mix(key) + row) + column) & (levels - 1)
    bits = ops.view(weight, "int32")
    # The bits count a negative weight away from zero, so its noise is mirrored.
    outwards = noise ^ (ops.right_shift(bits, 31) & (levels - 1))
    normal = ops.view((bits + outwards) & -levels, "float32")
    tiny = ops.floor(weight / finest + ops.cast(noise, "float32") / levels) * finest
    # A NaN fails the comparison and stays a NaN, where the sum of its bits might overflow.
    return ops.where(ops.abs(weight) >= finest * 2**fraction_bits, normal, tiny)


def _mix(x: Tensor) -> Tensor:
    """A xorshift-multiply hash. It uses int32, as torch has no uint32 arithmetic."""
    x = (x ^ (ops.right_shift(x, 16) & 0xFFFF)) * 0x7FEB352D
    x = (x ^ (ops.right_shift(x, 15) & 0x1FFFF)) * -0x7B935975
    return x ^ (ops.right_shift(x, 16) & 0xFFFF)
