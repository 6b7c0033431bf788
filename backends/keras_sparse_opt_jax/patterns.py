"""Finds the rows behind a traced gradient.

A look-up's gradient is a `scatter-add` into zeros, and that of a matrix behind a sparse input is a
sparse product. Taking their operands leaves the dense gradient unused, and XLA drops it as dead
code. The match is strict: anything else is left dense.

Private API: `tracer.parent`, the equation that made a tracer, with its `in_tracers`, and
`tracer.val`. Where they are missing, the gradient is dense.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import sparse
from jax.extend import core

# The (ids, values) pairs that add up to a tensor; `None` if it is not known to be such a sum.
Terms: TypeAlias = list[tuple[jax.Array, jax.Array]] | None

CALLS = ("jit", "pjit", "remat2", "checkpoint")
_SPARSE_PRODUCTS = ("bcoo_dot_general", "bcsr_dot_general")
_Mode = jax.lax.GatherScatterMode


def find_rows(gradient: jax.Array, dtype: str) -> Terms:
    """The values come in `dtype`, so that scaling them can't overflow a 16-bit type."""
    if gradient.ndim == 0:
        return None
    try:
        return _Matcher(gradient.shape, dtype).match(gradient)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        return None


def has_a_sparse_product(gradient: jax.Array) -> bool:
    """Whether one is among the terms that the gradient is made of, element by element."""
    if (equation := _equation(gradient)) is None:
        return False
    if equation.primitive.name in _SPARSE_PRODUCTS:
        return True
    is_own = equation.primitive.name != "dot_general"
    terms = [each for each in getattr(equation, "in_tracers", ()) if each.size == gradient.size]
    return is_own and any(map(has_a_sparse_product, terms))


def works() -> bool:
    """Whether a plain look-up is captured on this version of JAX."""
    found = []

    def trace(table: jax.Array, ids: jax.Array) -> None:
        gradient = jax.grad(lambda table: jnp.take(table, ids, axis=0).sum())(table)
        found.append(bool(find_rows(gradient, "float32")))

    jax.make_jaxpr(trace)(np.ones((3, 2), "float32"), np.ones(2, "int32"))
    return found[0]


class _Matcher:
    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        self.shape, self.dtype = shape, dtype

    def match(self, value: Any) -> Terms:
        if value.shape != self.shape or not jnp.issubdtype(value.dtype, jnp.floating):
            return None
        if (equation := _equation(value)) is None:
            return None
        name, inputs = equation.primitive.name, equation.in_tracers
        if name == "broadcast_in_dim":
            return [] if _is_zero(inputs[0]) else None
        if name == "scatter-add":
            return self._scattered(equation)
        if name == "bcoo_dot_general":
            return self._multiplied(equation)
        if name in ("add", "add_any"):
            return _sum(self.match(inputs[0]), lambda: self.match(inputs[1]))
        if name in ("convert_element_type", "sharding_constraint"):
            return self.match(inputs[0])
        if name in ("mul", "div"):
            return self._scaled(name, *inputs)
        if name in CALLS:
            return self._inlined(equation, equation.outvars.index(value.val))
        return None

    def _scattered(self, equation: Any) -> Terms:
        base, indices, updates = equation.in_tracers
        numbers, mode = equation.params["dimension_numbers"], equation.params["mode"]
        batch = indices.shape[:-1]
        is_by_whole_rows = (
            indices.shape[-1] == 1
            and updates.shape == (*batch, *self.shape[1:])
            and tuple(numbers.update_window_dims) == tuple(range(len(batch), updates.ndim))
            and tuple(numbers.inserted_window_dims) == (0,)
            and tuple(numbers.scatter_dims_to_operand_dims) == (0,)
            and not numbers.operand_batching_dims
        )
        if not is_by_whole_rows:
            return None
        ids = indices.reshape(-1)
        if ids.dtype not in (jnp.int32, jnp.int64):
            ids = jnp.minimum(ids, min(self.shape[0], jnp.iinfo(ids.dtype).max)).astype("int32")
        if mode == _Mode.CLIP:
            ids = jnp.clip(ids, 0, self.shape[0] - 1)
        elif mode not in (_Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS):
            return None
        values = updates.reshape(ids.size, *self.shape[1:]).astype(self.dtype)
        return _sum(self.match(base), lambda: [(ids, values)])

    def _multiplied(self, equation: Any) -> Terms:
        """The input's entry at (example, id) adds its multiple of that example's gradient."""
        (data, indices, by_example), parameters = equation.in_tracers, equation.params
        *examples, size = shape = parameters["lhs_spinfo"].shape
        summed, paired = (tuple(map(tuple, axes)) for axes in parameters["dimension_numbers"])
        leading = tuple(range(len(examples)))
        if summed != (leading, leading) or any(paired) or data.ndim != indices.ndim - 1:
            return None
        entries = sparse.BCOO((data, indices), shape=shape).update_layout(n_batch=0)
        places = entries.indices.astype("int32")
        places = jnp.where(places < 0, places + np.array(shape), places)
        # An entry outside the input is padding.
        is_real = jnp.all((places >= 0) & (places < np.array(shape)), axis=1)
        rows = by_example.at[tuple(places.T[:-1])].get(mode="clip").astype(self.dtype)
        factors = entries.data.astype(self.dtype).reshape(-1, *[1] * (rows.ndim - 1))
        return [(jnp.where(is_real, places[:, -1], size), rows * factors)]

    def _scaled(self, name: str, left: Any, right: Any) -> Terms:
        if name == "mul" and _scalar(right) is None:
            left, right = right, left
        if (factor := _scalar(right)) is None or (terms := self.match(left)) is None:
            return None
        factor = factor.reshape(()).astype(self.dtype)
        return [(ids, v * factor if name == "mul" else v / factor) for ids, v in terms]

    def _inlined(self, equation: Any, output: int) -> Terms:
        """Traces a call's body again in the open, where its equations can be seen."""
        body = equation.params["jaxpr"]
        # Until JAX merged the two classes, a jit's body was closed and a checkpoint's was not.
        if not _may_be_rows(body if isinstance(body, core.Jaxpr) else body.jaxpr, output):
            return None
        body = body if isinstance(body, core.ClosedJaxpr) else core.ClosedJaxpr(body, [])
        return self.match(core.jaxpr_as_fun(body)(*equation.in_tracers)[output])


def _may_be_rows(jaxpr: Any, output: int) -> bool:
    """A quick look, so that a large body isn't traced again for each of its dense gradients."""
    for equation in reversed(jaxpr.eqns):
        if any(variable is jaxpr.outvars[output] for variable in equation.outvars):
            return equation.primitive.name not in ("dot_general", "transpose", "reduce_sum")
    return True


def _equation(value: Any) -> Any:
    equation = getattr(value, "parent", None) if isinstance(value, jax.core.Tracer) else None
    return None if equation is None or equation.effects else equation


def _sum(first: Terms, second: Callable[[], Terms]) -> Terms:
    return None if first is None or (rest := second()) is None else first + rest


def _is_zero(value: Any) -> bool:
    if isinstance(literal := getattr(value, "val", None), core.Literal):
        return not np.any(literal.val)
    equation = _equation(value)
    is_copy = equation and equation.primitive.name in ("broadcast_in_dim", "convert_element_type")
    return bool(is_copy) and _is_zero(equation.in_tracers[0])


def _scalar(value: Any) -> Any:
    """The one number that fills `value`, if it is known to be so filled."""
    if value.size == 1:
        return value
    equation = _equation(value)
    name = equation.primitive.name if equation else None
    if name not in ("broadcast_in_dim", "convert_element_type"):
        return None
    number = _scalar(equation.in_tracers[0])
    return None if number is None else number.astype(value.dtype)
