"""Makes the function for one of TensorFlow's ops, which checks its arguments and runs a rule."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import keras

from keras_sparse_opt.core import checks
from keras_sparse_opt.core.gradients import RowGradient
from keras_sparse_opt.core.tensors import Tensor, Variable, compute_dtype, dtype_of, keeping_float64
from keras_sparse_opt.rules.declaration import Rule, State
from keras_sparse_opt.rules.formula import Formula
from keras_sparse_opt.runtime import dispatch
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.runtime.engine import Update, forced_path
from keras_sparse_opt.runtime.intake import take_in
from keras_sparse_opt.runtime.interface import Findings
from keras_sparse_opt.state.hyperparameters import as_scalar

Op: TypeAlias = Callable[..., Variable]

_NON_NEGATIVE = ("lr", "l1", "l2", "l2_shrinkage", "epsilon")
_FLAGS = {
    "use_locking": False,
    "use_nesterov": False,
    "update_slots": True,
    "multiply_linear_by_lr": False,
}
_RULES_NAMES = {"use_nesterov": "nesterov", "multiply_linear_by_lr": "linear_has_rate"}
_COMMON = {
    "var": "The variable to update.",
    "lr": "The learning rate, 0 or more.",
    "l1": "The strength of the l1 penalty, 0 or more.",
    "l2": "The strength of the l2 penalty, 0 or more.",
    "grad": "The gradient: one row for each of any `indices`, or else shaped like `var`.",
    "indices": "The row of `var` that each row of `grad` belongs to. Repeats are summed.",
    "use_locking": "Concurrent calls lose no update.",
    "use_nesterov": "Look one step ahead.",
}


class Family:
    """The ops of one rule. Each gets a signature, and a docstring that describes every argument.

    Args:
        update: The rule's function.
        optimizer: Says whose rule that is.
        state: Describes each piece of state, in the rule's order. An op may lack some.
        others: Describes the arguments that are neither state nor common to many ops.
        derive: Takes the checked factors, and returns other scalars and flags that the rule needs.
        fixed: The rule's inputs, where an op has no argument for them.
    """

    def __init__(
        self,
        update: Callable[..., Any],
        optimizer: str,
        state: Mapping[str, str],
        others: Mapping[str, str] | None = None,
        derive: Callable[..., Mapping[str, Any]] = lambda **factors: {},
        **fixed: Any,
    ) -> None:
        self.update, self.state, self.derive, self.fixed = update, state, derive, fixed
        self.optimizer, self.meanings = optimizer, {**_COMMON, **state, **(others or {})}

    def pair(self, name: str, parameters: str) -> tuple[Op, Op]:
        """Returns a sparse op, and its dense twin, which lacks `indices`."""
        dense = self.op(f"apply_{name}", parameters.replace(" indices", ""))
        return self.op(f"sparse_apply_{name}", parameters), dense

    def op(self, name: str, parameters: str) -> Op:
        """Returns the function that takes `var`, and then the parameters of those names."""
        # The ops of gradient descent have names of their own for two of them.
        renamed = {} if "lr" in parameters.split() else {"alpha": "lr", "delta": "grad"}
        names = {each: renamed.get(each, each) for each in ("var", *parameters.split())}
        kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        signature = inspect.Signature(
            [inspect.Parameter(each, kind, default=_FLAGS.get(each, empty)) for each in names]
        )

        def op(*args: Any, **kwargs: Any) -> Variable:
            (bound := signature.bind(*args, **kwargs)).apply_defaults()
            given = {names[each]: value for each, value in bound.arguments.items()}
            current_backend().control.uncompiled(self._run, given)
            return bound.arguments["var"]

        rows = "the rows at `indices`" if "indices" in names else "all rows"
        lines = [f"    {each}: {self.meanings[usual]}" for each, usual in names.items()]
        op.__doc__ = "\n".join(
            [f"Updates {rows} by the rule of {self.optimizer}.\n\nArgs:", *lines]
        )
        op.__name__, op.__qualname__, op.__module__ = name, name, __package__
        vars(op)["__signature__"] = signature
        return op

    def _run(self, given: dict[str, Any]) -> None:
        backend, forced = current_backend(), forced_path()
        var, grad = given["var"], given.pop("grad")
        present = tuple(name if name in given else None for name in self.state)
        variables = _checked_variables({n: given.pop(n) for n in ("var", *present) if n})
        grad = RowGradient(given.pop("indices"), grad) if "indices" in given else grad
        flags: dict[str, Any] = {
            _RULES_NAMES.get(name, name): bool(given.pop(name)) for name in _FLAGS if name in given
        }
        is_locked, dtype = flags.pop("use_locking"), compute_dtype(var)
        with keeping_float64(variables):
            inputs = self.fixed | {
                n: _checked_factor(n, value, dtype) for n, value in given.items()
            }
            inputs |= {**self.derive(**inputs), **flags, "learning_rate": inputs["lr"]}
            flags = {name: value for name, value in inputs.items() if isinstance(value, bool | str)}
            scalars = {name: value for name, value in inputs.items() if name not in flags}
            if (gradient := take_in(backend, grad, var, Findings(), forced)) is None:
                raise ValueError("`grad` must be a tensor. Received: None")
            formula = _formula(self.update, present, dtype, tuple(flags.items()))

            def step() -> None:
                dispatch.run(backend, [Update(formula, variables, gradient, scalars)], forced)

            locked = functools.partial(backend.control.locked, step)
            backend.replicas.on_each(locked if is_locked else step, variables)


@functools.cache
def _formula(
    update: Callable[..., Any],
    state: tuple[str | None, ...],
    dtype: str,
    flags: tuple[tuple[str, Any], ...],
) -> Formula:
    """Cached, as the kernel traces each formula object once."""
    return Formula(Rule(update, [State(name) if name else None for name in state]), dtype, flags)


def _checked_variables(named: Mapping[str, Variable]) -> list[Variable]:
    var = named["var"]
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
    current_backend().storage.check_supported(var)
    return list(named.values())


def _checked_factor(name: str, value: Any, dtype: str) -> Tensor:
    """A Python float where the value is at hand, which can then be checked."""
    storage = current_backend().storage
    value = as_scalar(storage, name, value, dtype)
    if not isinstance(value, float) and (known := storage.host_value(value)) is not None:
        value = float(known)
    if isinstance(value, float):
        low = 0.0 if name in _NON_NEGATIVE else -math.inf
        checks.number(name, value, low, 0.0 if name == "lr_power" else math.inf)
    return value
