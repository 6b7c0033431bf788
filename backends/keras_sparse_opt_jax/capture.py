"""Capture on JAX: `patterns` finds a traced gradient's rows, and `ordering` readies them."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from keras_sparse_opt.core import causes
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Dense, Gradient, Rows
from keras_sparse_opt.core.pooled import joined
from keras_sparse_opt.core.tensors import SMALL_TABLE, Variable, compute_dtype, is_large, size_of
from keras_sparse_opt.runtime.interface import Capture, Findings
from keras_sparse_opt_jax import ordering, patterns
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


class JaxCapture(Capture):
    def find(self, gradient: Any, variable: Variable, findings: Findings, is_on: bool) -> Gradient:
        if hasattr(gradient, "todense"):
            gradient = gradient.todense()
        if not is_on:
            return Dense(gradient, cause=causes.TURNED_OFF)
        if not is_traced(gradient):
            return Dense(gradient, cause=EAGER)
        dtype = compute_dtype(variable)
        terms = patterns.find_rows(gradient, dtype) if gradient.shape == variable.shape else None
        if terms is None:
            is_wide = is_large(variable) and patterns.has_a_sparse_product(gradient)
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
        return None if patterns.works() else causes.private_api_changed("JAX", jax.__version__)
