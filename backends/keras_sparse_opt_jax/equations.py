"""Reads the equations that made a tracer, such as the broadcast in a pooled gradient.

Private API: `tracer.parent`, the equation that made a tracer, with its `in_tracers`, and
`tracer.val`. Where they are missing, nothing is recognised.
"""

import math
from typing import Any

import jax
import numpy as np
from jax.extend import core

from keras_sparse_opt.core.pooled import Spread

CALLS = ("jit", "pjit", "remat2", "checkpoint")
CUTS = ("split", "unstack")


def equation_of(value: Any) -> Any:
    equation = getattr(value, "parent", None) if isinstance(value, jax.core.Tracer) else None
    return None if equation is None or equation.effects else equation


def inlined(value: Any) -> Any:
    """A call's result, traced again in the open, where its equations can be seen.

    It is `None` for a plainly dense one, so that a large body isn't traced for each gradient.
    """
    call = equation_of(value)
    body, output = call.params["jaxpr"], call.outvars.index(value.val)
    # Until JAX merged the two classes, a jit's body was closed and a checkpoint's was not.
    jaxpr = body if isinstance(body, core.Jaxpr) else body.jaxpr
    makers = [e for e in jaxpr.eqns if any(v is jaxpr.outvars[output] for v in e.outvars)]
    if any(each.primitive.name in ("dot_general", "transpose", "reduce_sum") for each in makers):
        return None
    body = body if isinstance(body, core.ClosedJaxpr) else core.ClosedJaxpr(body, [])
    return core.jaxpr_as_fun(body)(*call.in_tracers)[output]


def is_zero(value: Any) -> bool:
    if isinstance(literal := getattr(value, "val", None), core.Literal):
        return not np.any(literal.val)
    equation = equation_of(value)
    is_copy = equation and equation.primitive.name in ("broadcast_in_dim", "convert_element_type")
    return bool(is_copy) and is_zero(equation.in_tracers[0])


def scalar_in(value: Any) -> Any:
    """The one number that fills `value`, if it is known to be so filled."""
    if value.size == 1:
        return value
    equation = equation_of(value)
    name = equation.primitive.name if equation else None
    if name not in ("broadcast_in_dim", "convert_element_type"):
        return None
    number = scalar_in(equation.in_tracers[0])
    return None if number is None else number.astype(value.dtype)


@jax.jit
def keras_sparse_opt_spread(values: jax.Array, bags: jax.Array) -> jax.Array:
    """Returns each id's row of the bags' gradients, under a name that a trace shows."""
    return values.at[bags].get(mode="promise_in_bounds", wrap_negative_indices=False)


def spread_of(value: Any) -> Spread | None:
    if (equation := equation_of(value)) is None:
        return None
    name, inputs = equation.primitive.name, equation.in_tracers
    if name in CALLS and equation.params.get("name") == keras_sparse_opt_spread.__name__:
        return Spread(*inputs) if [each.ndim for each in inputs] == [2, 1] else None
    if _is_where(equation):
        return spread_of(inlined(value))
    if name == "broadcast_in_dim":
        source = _before_broadcast(value)
        return Spread.of(source, value.shape) if source.shape[:-1] != value.shape[:-1] else None
    if name == "convert_element_type" and (spread := spread_of(inputs[0])):
        is_exact = spread.weights is None  # or the products would be rounded
        return spread._replace(values=spread.values.astype(value.dtype)) if is_exact else None
    if name == "mul":
        for rows, other in (inputs, inputs[::-1]):
            if rows.shape == value.shape and (factors := _for_each_id(other)) is not None:
                return (spread := spread_of(rows)) and spread.weighted(factors)
    is_mask = name == "select_n" and inputs[0].dtype == bool and is_zero(inputs[1])
    if is_mask and (mask := _for_each_id(inputs[0])) is not None:
        return (spread := spread_of(inputs[2])) and spread.masked(mask)
    return None


def uncut(rows: Any) -> tuple[jax.Array, np.ndarray] | None:
    """Finds the gradient of a `stack` or `concatenate` that a matrix was cut from.

    It returns that with the matrix's width, and the place in it of each row. An outer product
    doesn't count, as XLA works out its pieces and never writes it whole.
    """
    piece, width = rows, rows.shape[1]
    while (cut := equation_of(piece)) and _keeps_order(cut):
        piece = cut.in_tracers[0]
    if not (cut and cut.primitive.name in CUTS and piece.size == rows.size != 0):
        return None
    if any(map(jax.export.is_symbolic_dim, cut.in_tracers[0].shape)):
        return None
    (whole,), runs = cut.in_tracers, math.prod(piece.shape[: cut.params["axis"]])
    maker, sizes = equation_of(whole), [each.aval.size // runs for each in cut.outvars]
    is_outer = maker and maker.primitive.name == "dot_general" and maker.in_tracers[0].size == runs
    start, length = sum(sizes[: cut.outvars.index(piece.val)]), piece.size // runs
    if is_outer or any(size % width for size in (start, length, sum(sizes))):
        return None
    offsets = np.add.outer(sum(sizes) * np.arange(runs), np.arange(start, start + length, width))
    return whole.reshape(-1, width), (offsets // width).astype("int32").ravel()


def _keeps_order(equation: Any) -> bool:
    if equation.primitive.name == "reshape":
        return equation.params["dimensions"] is None
    return equation.primitive.name in ("squeeze", "broadcast_in_dim")


def _is_where(equation: Any) -> bool:
    return equation.primitive.name in CALLS and equation.params.get("name") == "_where"


def _before_broadcast(value: Any) -> Any:
    """Returns the array that was broadcast to give the value, at the same rank."""
    equation = equation_of(value)
    if equation and _is_where(equation) and value.dtype == bool:  # the mask that it has kept
        return _before_broadcast(inlined(value))
    if equation is None or equation.primitive.name != "broadcast_in_dim":
        return value
    source = _before_broadcast(equation.in_tracers[0])
    sizes = dict(zip(equation.params["broadcast_dimensions"], source.shape, strict=True))
    return source.reshape([sizes.get(axis, 1) for axis in range(value.ndim)])


def _for_each_id(value: Any) -> Any:
    """The value without its last axis, if it is known to be the same all along that."""
    source = _before_broadcast(value)
    if source.ndim == 0:
        return source
    return source[..., 0] if source.shape[-1] == 1 else None
