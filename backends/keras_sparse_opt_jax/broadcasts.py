"""Tells when the gradient of a look-up's result is a broadcast, as it is behind a sum or a mean."""

from typing import Any

import jax

from keras_sparse_opt.core.pooled import Spread
from keras_sparse_opt_jax.equations import CALLS, equation_of, inlined, is_zero


@jax.jit
def keras_sparse_opt_spread(values: jax.Array, bags: jax.Array) -> jax.Array:
    """Each id's row of the bags' gradients. Its name makes it plain in a trace."""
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


def _is_where(equation: Any) -> bool:
    return equation.primitive.name in CALLS and equation.params.get("name") == "_where"


def _before_broadcast(value: Any) -> Any:
    """What was broadcast to give the value, at the same rank."""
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
