"""Capture on JAX: finds the rows behind a traced gradient.

A look-up's gradient is a `scatter-add` into zeros, and that of a matrix behind a sparse input is a
sparse product. Taking their operands leaves the dense gradient unused, and XLA drops it as dead
code. The match is strict: anything else is left dense.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import sparse

from keras_sparse_opt.core import causes, pooled
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Dense, Gradient, Rows, with_values
from keras_sparse_opt.core.pooled import joined
from keras_sparse_opt.core.tensors import SMALL_TABLE, Variable, compute_dtype, is_large, size_of
from keras_sparse_opt.runtime.interface import Capture, Findings
from keras_sparse_opt_jax import equations, ordering
from keras_sparse_opt_jax.equations import CALLS, equation_of, inlined, is_zero, scalar_in
from keras_sparse_opt_jax.storage import is_traced

EAGER = Cause(
    "JAX shows where a gradient came from only inside `jax.jit`",
    "Leave `jit_compile` on and `run_eagerly` off, and take the gradient and the step in one "
    "jitted function",
    "large",
)
ONE_ID = Cause(
    "XLA turns a look-up of exactly one id into a slice, and may then copy the table",
    "Look up two ids or more at once",
)

# The rows that add up to a tensor; `None` if it is not known to be such a sum.
Terms: TypeAlias = list[Rows] | None

_SPARSE_PRODUCTS = ("bcoo_dot_general", "bcsr_dot_general")
_Mode = jax.lax.GatherScatterMode


class JaxCapture(Capture):
    def find(self, gradient: Any, variable: Variable, findings: Findings, is_on: bool) -> Gradient:
        if hasattr(gradient, "todense"):
            gradient = gradient.todense()
        if not is_on:
            return Dense(gradient, cause=causes.TURNED_OFF)
        if not is_traced(gradient):
            return Dense(gradient, cause=EAGER)
        dtype = compute_dtype(variable)
        terms = find_rows(gradient, dtype) if gradient.shape == variable.shape else None
        if terms is None:
            is_wide = is_large(variable) and has_a_sparse_product(gradient)
            return Dense(gradient, cause=causes.SPARSE_INPUT if is_wide else None)
        # With no terms, two ids that will be dropped stand in, for the look-ups to come before.
        size, *row = variable.shape
        rows = joined(terms or [Rows(jnp.full(2, size, "int32"), jnp.zeros((2, *row), dtype))])
        lookups = ordering.lookups_of(variable.value)
        rows.ids = ordering.after_lookups(rows.ids, rows.values, lookups)
        is_bagged = terms and all(term.pooling and term.ids.size > 1 for term in terms)
        has_one_id = not is_bagged and any(lookup.size == math.prod(row) for lookup in lookups)
        if has_one_id and size_of(variable) > SMALL_TABLE and jax.default_backend() == "cpu":
            rows.cause = ONE_ID
        return rows if terms else Dense(gradient, no_rows=rows)

    def failure(self) -> Cause | None:
        return None if works() else causes.private_api_changed("JAX", jax.__version__)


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
    if (equation := equation_of(gradient)) is None:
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
        if (equation := equation_of(value)) is None:
            return None
        name, inputs = equation.primitive.name, equation.in_tracers
        if name == "broadcast_in_dim":
            return [] if is_zero(inputs[0]) else None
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
        if name in CALLS and (opened := inlined(value)) is not None:
            return self.match(opened)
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
        return _sum(self.match(base), lambda: [self._rows(ids, updates)])

    def _rows(self, ids: jax.Array, updates: jax.Array) -> Rows:
        may_gain = len(self.shape) == 2 and updates.size > pooled.SMALL_BATCH
        if may_gain and (spread := equations.spread_of(updates)):
            return spread.at(ids, self.dtype)
        return Rows(ids, updates.reshape(ids.size, *self.shape[1:]).astype(self.dtype))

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
        return [Rows(jnp.where(is_real, places[:, -1], size), rows * factors)]

    def _scaled(self, name: str, left: Any, right: Any) -> Terms:
        if name == "mul" and scalar_in(right) is None:
            left, right = right, left
        if (factor := scalar_in(right)) is None or (terms := self.match(left)) is None:
            return None
        factor = factor.reshape(()).astype(self.dtype)
        return [
            with_values(t, t.values * factor if name == "mul" else t.values / factor) for t in terms
        ]


def _sum(first: Terms, second: Callable[[], Terms]) -> Terms:
    return None if first is None or (rest := second()) is None else first + rest
