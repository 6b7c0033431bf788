"""Reads the equations that made a tracer.

Private API: `tracer.parent`, the equation that made a tracer, with its `in_tracers`, and
`tracer.val`. Where they are missing, nothing is recognised.
"""

from typing import Any

import jax
import numpy as np
from jax.extend import core

CALLS = ("jit", "pjit", "remat2", "checkpoint")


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
