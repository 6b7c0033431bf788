"""The operations for which Triton's own are missing, approximate, or differ between releases."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def pointer(field: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    """The address that a task holds in that field."""
    return tl.load(field).to(tl.pointer_type(kind))


@triton.jit
def _aligned(field: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    """The hint must be on the cast itself, as one on a call's result is lost."""
    return tl.multiple_of(tl.load(field).to(tl.pointer_type(kind)), 16)


@triton.jit
def load(field: tl.tensor, offsets: tl.tensor, mask: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    """Reads an array that is aligned to 16 bytes. bfloat16 comes as float32."""
    if kind == tl.bfloat16:
        bits = tl.load(_aligned(field, tl.int16) + offsets, mask, 0)
        values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = tl.load(_aligned(field, kind) + offsets, mask, 0)
    return values


@triton.jit
def store(
    field: tl.tensor, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor, kind: tl.constexpr
) -> None:
    if kind == tl.bfloat16:  # to nearest, ties to even, which the interpreter's own cast is not
        bits = values.to(tl.int32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        tl.store(_aligned(field, tl.int16) + offsets, bits.to(tl.int16), mask)
    else:
        tl.store(_aligned(field, kind) + offsets, values.to(kind), mask)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = tl.broadcast(a, b)
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def sqrt(a: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(a) if a.dtype == tl.float32 else tl.sqrt(a)


@triton.jit
def power(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = tl.broadcast(a, b)
    return libdevice.pow(a, b)


@triton.jit
def exp(a: tl.tensor) -> tl.tensor:
    return libdevice.exp(a)


@triton.jit
def log(a: tl.tensor) -> tl.tensor:
    return libdevice.log(a)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def sign(a: tl.tensor) -> tl.tensor:
    return tl.where(a > 0, 1.0, tl.where(a < 0, -1.0, a))
