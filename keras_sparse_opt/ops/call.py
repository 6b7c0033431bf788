"""Checks the arguments of an op-level function, and runs its rule."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import keras

from keras_sparse_opt.core import checks, precision, settings
from keras_sparse_opt.core.gradients import RowGradient
from keras_sparse_opt.core.tensors import Tensor, Variable, compute_dtype, dtype_of
from keras_sparse_opt.rules.declaration import Rule, State
from keras_sparse_opt.rules.formula import Formula
from keras_sparse_opt.runtime import backend, dispatch
from keras_sparse_opt.runtime.engine import Update
from keras_sparse_opt.runtime.intake import take_in
from keras_sparse_opt.runtime.interface import Findings
from keras_sparse_opt.state.hyperparameters import as_scalar

ABSENT = object()  # an argument that an op lacks, as opposed to a `None` passed by mistake

_NON_NEGATIVE = ("lr", "l1", "l2", "l2_shrinkage", "epsilon")


def call(
    update: Callable[..., Any],
    var: Variable,
    state: Mapping[str, Variable],
    grad: Any,
    indices: Any,
    factors: Mapping[str, Any],
    use_locking: bool,
    prepare: Callable[..., Mapping[str, Tensor]] | None = None,
    **flags: Any,
) -> Variable:
    """Steps `var` and `state` in place.

    Args:
        state: By the op's names, in the rule's order.
        indices: `ABSENT` for a dense op.
        factors: The op's scalar arguments, by the op's names. `lr` is the rule's `learning_rate`.
        prepare: Takes the checked factors, and returns any other scalars that the rule needs.
    """

    def run() -> None:
        dtype, forced = compute_dtype(var), settings.forced_path()
        scalars = {name: _checked_factor(name, value, dtype) for name, value in factors.items()}
        scalars.update(prepare(**scalars) if prepare else {}, learning_rate=scalars["lr"])
        given = grad if indices is ABSENT else RowGradient(indices, grad)
        gradient = take_in(own, given, var, Findings(), forced)
        if gradient is None:
            raise ValueError("`grad` must be a tensor. Received: None")
        present = tuple(name if value is not ABSENT else None for name, value in state.items())
        formula = _formula(update, present, dtype, tuple(flags.items()))

        def step() -> None:
            dispatch.run(own, [Update(formula, variables, gradient, scalars)], forced)

        own.replicas.on_each(
            functools.partial(own.control.locked, step) if use_locking else step, variables
        )

    own = backend.current()
    variables = own.control.uncompiled(_checked_variables, var, state)
    with precision.keeping_float64(variables):
        own.control.uncompiled(run)
    return var


@functools.cache
def _formula(
    update: Callable[..., Any],
    state: tuple[str | None, ...],
    dtype: str,
    flags: tuple[tuple[str, Any], ...],
) -> Formula:
    """Cached, as the kernel traces each formula object once."""
    return Formula(Rule(update, [State(name) if name else None for name in state]), dtype, flags)


def _checked_variables(var: Variable, state: Mapping[str, Variable]) -> list[Variable]:
    named = {"var": var, **{name: v for name, v in state.items() if v is not ABSENT}}
    for name, variable in named.items():
        if not isinstance(variable, keras.Variable):
            raise ValueError(
                f"`{name}` must be a `keras.Variable`, as it is updated in place. "
                f"Received: {type(variable).__name__}"
            )
        dtypes = sorted({dtype_of(var), compute_dtype(var)})
        if tuple(variable.shape) != tuple(var.shape) or dtype_of(variable) not in dtypes:
            raise ValueError(
                f"`{name}` must have the shape of `var`, {tuple(var.shape)}, and dtype "
                f"{' or '.join(dtypes)}. Received: shape {tuple(variable.shape)} and dtype "
                f"{dtype_of(variable)}"
            )
    if len({id(variable) for variable in named.values()}) < len(named):
        raise ValueError(f"{list(named)} must be different variables. Received: one of them twice")
    checks.trainable(var)
    backend.current().storage.check_supported(var)
    return list(named.values())


def _checked_factor(name: str, value: Any, dtype: str) -> Tensor:
    """A Python float where the value is at hand, which can then be checked."""
    storage = backend.current().storage
    value = as_scalar(storage, name, value, dtype)
    if not isinstance(value, float) and (known := storage.host_value(value)) is not None:
        value = float(known)
    if isinstance(value, float):
        low = 0.0 if name in _NON_NEGATIVE else -math.inf
        checks.number(name, value, low, 0.0 if name == "lr_power" else math.inf)
    return value
