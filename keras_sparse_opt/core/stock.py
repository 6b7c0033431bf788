"""Facts about Keras's own optimizers and wrappers, which ours may hold or be held by."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras

from keras_sparse_opt.core import causes, keras_internals
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.tensors import Variable, path_of

_START = "_keras_sparse_opt_start"


class _Absent(keras.optimizers.Optimizer):
    """Stands in for the classes that Keras gained in 3.15."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise ImportError(
            "`MultiOptimizer` and `OptimizerMap` need Keras 3.15 or later. Received: Keras "
            f"{keras.__version__}. Upgrade it."
        )


MultiOptimizer: Any = getattr(keras.optimizers, "MultiOptimizer", _Absent)
OptimizerMap: Any = getattr(keras.optimizers, "OptimizerMap", _Absent)
_WITH_CONSTANT_STARTS = (
    *("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Ftrl"),
    *("Lamb", "Lion", "Nadam", "RMSprop", "SGD"),
)
WRAPPERS = keras.optimizers.LossScaleOptimizer, MultiOptimizer


def stock_class(cls: type) -> Any:
    """Returns the first of Keras's own classes among a class and its bases."""
    return next(base for base in cls.__mro__ if base.__module__.startswith("keras."))


def added_by(cls: type) -> set[str]:
    """Returns the names of the members that a user's subclass and its mixins define."""
    bases = set(cls.__mro__) - set(stock_class(cls).__mro__)
    return {name for base in bases for name in vars(base)}


def calling_wrapper() -> Cause | None:
    """The cause for the stock wrapper that is calling the optimizer, if one is.

    An inner optimizer holds no reference to its wrapper, so only the call stack can tell.
    """
    callers = {type(caller) for caller in keras_internals.callers("self")}
    if keras.optimizers.LossScaleOptimizer in callers:
        return causes.STOCK_LOSS_SCALE
    return causes.STOCK_MULTI if MultiOptimizer in callers else None


def share_of(
    inner: keras.optimizers.Optimizer, outer: Any, variables: Sequence[Variable]
) -> list[Variable]:
    """Returns the variables that `outer` would hand to `inner`, through any wrappers."""
    if isinstance(outer, keras.optimizers.LossScaleOptimizer):
        return share_of(inner, outer.inner_optimizer, variables)
    if isinstance(outer, MultiOptimizer):
        return [v for v in variables if keras_internals.optimizer_map(outer)(v) is inner]
    return list(variables) if outer is inner else []


def stock_state(optimizer: keras.optimizers.Optimizer, variable: Variable) -> dict[str, Variable]:
    """A stock optimizer's state for a variable. Keras names each piece "<path>_<role>"."""
    prefix, trained = _prefix(variable), keras_internals.trained_variables(optimizer)
    longer = tuple(p for p in map(_prefix, trained) if p != prefix and p.startswith(prefix))
    by_role: dict[str, list[Variable]] = {}
    for state in optimizer.variables:
        if state.name.startswith(prefix) and not state.name.startswith(longer):
            by_role.setdefault(state.name.removeprefix(prefix), []).append(state)
    # Variables may share a path. Their state then comes in their own order.
    earlier = trained[: keras_internals.position_of(optimizer, variable)]
    turn = sum(_prefix(each) == prefix for each in earlier)
    return {role: states[turn] for role, states in by_role.items() if turn < len(states)}


def _prefix(variable: Variable) -> str:
    return path_of(variable).replace("/", "_") + "_"


def check_state_is_named(optimizer: keras.optimizers.Optimizer) -> None:
    """Raises if `stock_state` would miss some, as it would `Adafactor`'s rows and columns."""
    paths = tuple(map(_prefix, keras_internals.trained_variables(optimizer)))
    arrays = [each.name for each in optimizer.variables if len(each.shape)]
    if lost := [name for name in arrays if not name.startswith(paths)]:
        raise ValueError(
            f"Expected state that is named after its variable. Received: {lost} of "
            f"`{type(optimizer).__name__}`. Nothing was written. Use another optimizer."
        )


def initial_values(optimizer: keras.optimizers.Optimizer, roles: Iterable[str]) -> dict[str, float]:
    """Returns each role's first value, or nothing for a class that we don't know."""
    cls = type(optimizer)
    if not (cls.__module__.startswith("keras.") and cls.__name__ in _WITH_CONSTANT_STARTS):
        return {}
    accumulator = getattr(optimizer, "initial_accumulator_value", 0.0)
    return {role: accumulator if role == "accumulator" else 0.0 for role in roles}


def optimizers_in(optimizer: keras.optimizers.Optimizer) -> list[keras.optimizers.Optimizer]:
    """The optimizer, and those inside it at any depth. Our wrappers are subclasses of Keras's."""
    return [optimizer, *(each for inner in inner_of(optimizer) for each in optimizers_in(inner))]


def inner_of(optimizer: keras.optimizers.Optimizer) -> list[keras.optimizers.Optimizer]:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return [optimizer.inner_optimizer]
    return list(optimizer.optimizers) if isinstance(optimizer, MultiOptimizer) else []


def leaves_of(optimizer: keras.optimizers.Optimizer) -> list[keras.optimizers.Optimizer]:
    """Returns the optimizers in this one that take steps, and so are no wrappers."""
    return [each for each in optimizers_in(optimizer) if not isinstance(each, WRAPPERS)]


def trained_by(leaf: keras.optimizers.Optimizer, variables: Sequence[Variable]) -> list[Variable]:
    keys = {keras_internals.key_of(leaf, each) for each in keras_internals.trained_variables(leaf)}
    return [variable for variable in variables if keras_internals.key_of(leaf, variable) in keys]


def starting_value(variable: Variable) -> float | None:
    """Returns the value that a rate or an argument had before the first step, if that was seen.

    Keras keeps only the value that a callback has left.
    """
    return vars(variable).get(_START)


def set_starting_value(variable: Variable, value: float | None) -> None:
    object.__setattr__(variable, _START, value)
