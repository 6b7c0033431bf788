"""Stochastic rounding of float32 weights onto a 16-bit grid.

The noise is a hash of the element's place and the step, so it needs no state and is the same on
every path, backend and replica, and after a resume.
"""

import zlib

from keras import ops

from keras_sparse_opt.tensors import Tensor

# For each dtype: the bits of its fraction, and its smallest spacing that float32 can divide by.
_GRIDS = {"bfloat16": (7, 2.0**-126), "float16": (10, 2.0**-24)}


def salt(seed: int, variable_index: int) -> int:
    return zlib.crc32(f"{seed}/{variable_index}".encode()) >> 2


def round_stochastically(
    weight: Tensor, dtype: str, key: Tensor, row: Tensor, column: Tensor
) -> Tensor:
    """Moves each weight to one of its two neighbours in `dtype`, keeping its expected value."""
    fraction_bits, finest = _GRIDS[dtype]
    levels = 2 ** (23 - fraction_bits)
    noise = _mix(_mix(_mix(key) + row) + column) & (levels - 1)
    power_of_two = ops.view(ops.view(weight, "int32") & 0x7F800000, "float32")
    # The upper bound keeps an infinite weight from turning into NaN.
    spacing = ops.clip(power_of_two * 2.0**-fraction_bits, finest, 2.0**120)
    return ops.floor(weight / spacing + ops.cast(noise, "float32") / levels) * spacing


def _mix(x: Tensor) -> Tensor:
    """A xorshift-multiply hash. It uses int32, as torch has no uint32 arithmetic."""
    x = (x ^ (ops.right_shift(x, 16) & 0xFFFF)) * 0x7FEB352D
    x = (x ^ (ops.right_shift(x, 15) & 0x1FFFF)) * -0x7B935975
    return x ^ (ops.right_shift(x, 16) & 0xFFFF)
