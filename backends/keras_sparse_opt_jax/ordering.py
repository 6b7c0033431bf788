"""Makes a table's update wait for look-ups that its gradient doesn't need.

XLA writes in place only if the data flow puts every read of the table before the write. A look-up
that feeds only a metric, or a linear loss, is not upstream of the gradient, so XLA would copy the
table at each step. An optimization barrier doesn't help, as the CPU's compiler drops it too early.

Private API: the running trace's `frame.tracing_eqns`, and the constructor of its tracers. Where
they are missing, no look-up is found.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from keras_sparse_opt_jax.equations import CALLS, CUTS

_LOOKUPS = ("gather", "dynamic_slice", "cond", *CALLS)


def lookups_of(table: Any) -> list[jax.Array]:
    """The rows that the trace has read from the table so far."""
    found = []
    with contextlib.suppress(AttributeError, TypeError):
        forms = {id(table.val)}  # the table, and its casts
        for entry in table._trace.frame.tracing_eqns:
            equation = entry() if callable(entry) else entry  # a weak reference
            if equation is None or forms.isdisjoint(id(t.val) for t in equation.in_tracers):
                continue
            for output in equation.outvars:
                aval = output.aval
                if not jnp.issubdtype(aval.dtype, jnp.floating):
                    continue
                if aval.shape == table.shape:
                    forms.add(id(output))
                elif equation.primitive.name in _LOOKUPS and 0 < aval.size < table.size:
                    found.append(type(table)(table._trace, aval, output, None, equation))
    return found


def after_lookups(ids: jax.Array, values: jax.Array, lookups: Sequence[Any]) -> jax.Array:
    """Returns the ids, downstream of each look-up that `values` doesn't surely depend on."""
    upstream = _upstream(values) if lookups else set()
    return after(ids, [rows for rows in lookups if id(rows.val) not in upstream])


def after(value: jax.Array, others: Sequence[jax.Array]) -> jax.Array:
    for other in others:  # a zero that the compiler can't know without reading all of it
        value = value + jnp.minimum(jnp.sum(jnp.isnan(other), dtype="int32"), 0)
    return value


def _upstream(value: Any) -> set[int]:
    """Returns the `id`s of a value's sources, as far back as any call with several results."""
    seen, stack = set(), [value]
    while stack:
        tracer = stack.pop()
        if (key := id(getattr(tracer, "val", None))) not in seen:
            seen.add(key)
            equation = getattr(tracer, "parent", None)
            if equation and (len(equation.outvars) == 1 or equation.primitive.name in CUTS):
                stack.extend(equation.in_tracers)
    return seen
