"""Turns a stock Keras optimizer into ours and back, in the middle of training if need be."""

import collections
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core import stock as keras_optimizers
from keras_sparse_opt.core.stock import OptimizerMap, set_starting_value, starting_value
from keras_sparse_opt.core.tensors import Variable, dtype_of
from keras_sparse_opt.models.carrying import State, StepCount, take_progress
from keras_sparse_opt.optimizers import hybrids
from keras_sparse_opt.optimizers.adagrad import Adagrad, Ftrl
from keras_sparse_opt.optimizers.adam import Adam, Adamax, AdamW, LazyAdam, Nadam
from keras_sparse_opt.optimizers.base import Optimizer
from keras_sparse_opt.optimizers.descent import SGD, KerasMomentum
from keras_sparse_opt.optimizers.interface import RowOptimizer, stores_in, updaters_in
from keras_sparse_opt.optimizers.rms import Adadelta, RMSprop
from keras_sparse_opt.optimizers.sign import Lion
from keras_sparse_opt.optimizers.wrappers import LossScaleOptimizer, MultiOptimizer
from keras_sparse_opt.rules.formula import BUFFER
from keras_sparse_opt.runtime.patches import Patches
from keras_sparse_opt.state.moving import copy_rows
from keras_sparse_opt.state.plan import has_idle_decay

Stock: TypeAlias = keras.optimizers.Optimizer
TablesOf: TypeAlias = Callable[[Stock], list[str]]

_OPTIONS = ("lazy", "tables", "use_locking", "seed", "table_l2", "frozen_rows")
EQUIVALENTS: dict[str, type[Optimizer]] = {
    cls.__name__: cls
    for cls in (Adadelta, Adagrad, Adam, AdamW, Adamax, Ftrl, Lion, Nadam, RMSprop, SGD)
}
_NAMES: dict[type, str] = {
    **{cls: name for name, cls in EQUIVALENTS.items()},
    KerasMomentum: "SGD",
    LazyAdam: "Adam",
    LossScaleOptimizer: "LossScaleOptimizer",
    MultiOptimizer: "MultiOptimizer",
}
# The members of Keras's optimizers that a subclass may override without changing the step.
_BESIDE_THE_STEP = {
    *("__init__", "__new__", "get_config", "from_config", "__repr__", "__str__"),
    *vars(type("Plain", (), {"__annotations__": {}})),
    *("__firstlineno__", "__static_attributes__"),
}
_OURS_ALONE = {"table_l2": None, "frozen_rows": None, "update_slots": True}


def from_keras(optimizer: keras.optimizers.Optimizer, **options: Any) -> Any:
    """Returns our equivalent of a stock optimizer, with its hyperparameters, step and state.

    The stock optimizer is left as it is. The result is as lazy as its class is by default. With
    `lazy=False` it always continues the dense trajectory.

    Args:
        optimizer: A stock optimizer, built or not, or one of Keras's wrappers of them.
        **options: `lazy`, `tables`, `use_locking`, `seed`, `table_l2` or `frozen_rows`.

    Example:

    >>> table = keras.Variable([1.0, 1.0])
    >>> stock = keras.optimizers.Adagrad(0.1, initial_accumulator_value=0.0)
    >>> stock.apply([keras.ops.array([0.0, 3.0])], [table])
    >>> optimizer = kso.from_keras(stock)
    >>> optimizer.apply([kso.RowGradient([1], [4.0])], [table])
    >>> print(optimizer.iterations.numpy(), optimizer.state_of(table)["accumulator"].numpy())
    2 [ 0. 25.]
    """
    unknown = options.keys() - set(_OPTIONS)
    if unknown and not isinstance(optimizer, RowOptimizer):
        raise ValueError(
            f"Expected some of {_OPTIONS}. Received: {sorted(unknown)}. All else comes from the "
            "stock optimizer."
        )
    return _copied(optimizer, options)


def _copied(stock: Stock, options: dict[str, Any]) -> Any:
    if isinstance(stock, RowOptimizer):
        return stock
    cls, arguments = _equivalent(stock, functools.cache(lambda inner: _copied(inner, options)))
    ours = cls(**arguments, **(options if issubclass(cls, Optimizer) else {}))
    _continue(stock, ours)
    return ours


@contextlib.contextmanager
def taken_over(optimizer: Stock, tables_of: TablesOf) -> Iterator[None]:
    """Turns a stock optimizer into ours with `lazy=False`, and back if the block raises.

    It stays the same object and keeps its variables, so whoever holds either loses nothing.

    Args:
        tables_of: For an optimizer that takes steps, the patterns to add to its `tables`.
    """
    with contextlib.ExitStack() as undo:
        _take_over(optimizer, tables_of, undo)
        for leaf in keras_optimizers.leaves_of(optimizer):
            if isinstance(leaf, Optimizer) and set(tables_of(leaf)) - set(had := leaf.tables or ()):
                undo.callback(setattr, leaf, "tables", leaf.tables)
                leaf.tables = list(dict.fromkeys([*had, *tables_of(leaf)]))
        yield
        undo.pop_all()


def _take_over(optimizer: Stock, tables_of: TablesOf, undo: contextlib.ExitStack) -> Any:
    if isinstance(optimizer, RowOptimizer):
        for inner in keras_optimizers.inner_of(optimizer):
            if not why_unknown(inner):
                _take_over(inner, tables_of, undo)
        return optimizer
    if replaced := [n for n in vars(optimizer) if callable(getattr(type(optimizer), n, None))]:
        raise ValueError(
            f"Expected an optimizer with Keras's own methods. Received: '{optimizer.name}', whose "
            f"`{replaced[0]}` has been replaced. Call `kso.attach` first, or subclass "
            "`kso.Optimizer`."
        )
    parent = keras_optimizers.stock_class(was := type(optimizer))
    if parent.__name__ in hybrids.SIDES:
        hybrids.extend(optimizer, parent.__name__, tables_of(optimizer) or None, undo)
        return optimizer
    cls, arguments = _equivalent(optimizer, lambda inner: _take_over(inner, tables_of, undo))
    if issubclass(cls, Optimizer):
        rate, tables = internals.stored_rate(optimizer), tables_of(optimizer) or None
        arguments |= {"learning_rate": rate, "lazy": False, "tables": tables}
    attributes = dict(vars(optimizer))
    _become(optimizer, cls, arguments, undo)
    stores_in(optimizer)[0].load_stock = functools.partial(_load_stock, parent, optimizer)
    if was is not parent:
        own = {n: v for n, v in attributes.items() if n not in vars(optimizer) and not _is_state(v)}
        vars(optimizer).update(own, _subclass=_Subclass(was, tuple(own)))
    return optimizer


@dataclasses.dataclass
class _Subclass:
    """The user's class that an optimizer had, and the private attributes that it gave it."""

    cls: type
    names: tuple[str, ...]


def _is_state(value: Any) -> bool:
    return any(isinstance(each, keras.Variable) for each in keras.tree.flatten(value))


def _become(optimizer: Any, cls: type, arguments: Any, undo: contextlib.ExitStack) -> None:
    """Gives an optimizer another class. It keeps each variable that this one can use."""
    old, patches = _move_attributes(optimizer, object.__new__(type(optimizer))), Patches()
    undo.callback(_move_attributes, old, optimizer)
    object.__setattr__(optimizer, "__class__", cls)
    optimizer.__init__(**arguments)
    for scalar in (internals.step_variable, internals.stored_rate):
        if isinstance(scalar(old), keras.Variable) and scalar(old) is not scalar(optimizer):
            internals.adopt_own_variable(optimizer, scalar(optimizer), scalar(old))
    # Both name their state alike. Accumulation's buffers hold sums there, and means here.
    spare = collections.defaultdict[Any, list[Variable]](list)
    for variable in (v for v in internals.own_variables(old) if not v.name.endswith(BUFFER)):
        spare[variable.name, tuple(variable.shape), dtype_of(variable)].append(variable)

    def add(
        method: Any, shape: Any, initializer: Any = "zeros", dtype: Any = None, **options: Any
    ) -> Any:
        if not (found := spare[options.get("name"), tuple(shape), dtype]):
            return method(shape, initializer, dtype, **options)
        internals.track(optimizer, found[0])
        return found.pop(0)

    patches.wrap(optimizer, "add_variable", add)
    _continue(old, optimizer)
    patches.undo()
    for name, value in vars(old).items():
        is_argument = name in getattr(old, "_checks", ())
        if not (name.startswith("_") or is_argument or hasattr(optimizer, name)):
            object.__setattr__(optimizer, name, value)  # the user's own


def _move_attributes(source: Stock, target: Stock) -> Stock:
    """Gives the target the source's class and attributes, and leaves the source empty."""
    object.__setattr__(target, "__class__", type(source))
    vars(target).clear()
    vars(target).update(vars(source))
    vars(source).clear()
    return target


def why_unknown(stock: Stock) -> str:
    """Says what a stock optimizer is if `attach` can't take it over, and is otherwise empty."""
    cls, parent = type(stock), keras_optimizers.stock_class(type(stock))
    if isinstance(stock, RowOptimizer):
        return ""
    if parent.__name__ not in (*_NAMES.values(), *hybrids.SIDES):
        return f"{cls.__module__}.{cls.__name__}"
    if cls is parent:
        return ""
    arguments = inspect.signature(parent.__init__).parameters
    changed = {n for n in keras_optimizers.added_by(cls) if hasattr(parent, n) or n in arguments}
    variables = {n for n, value in vars(stock).items() if isinstance(value, keras.Variable)}
    changed = changed - _BESIDE_THE_STEP | variables - {*arguments, *internals.SCALARS}
    return f"{cls.__name__}, which has its own `{min(changed)}`" if changed else ""


def unknown_error(received: str, fix: str) -> ValueError:
    return ValueError(
        f"Expected one of Keras's {', '.join([*EQUIVALENTS, *hybrids.SIDES])}, LossScaleOptimizer "
        f"or MultiOptimizer. Received: {received}. {fix}"
    )


def _equivalent(stock: Stock, convert: Callable[[Stock], Any]) -> tuple[Any, dict[str, Any]]:
    """Our class and its arguments. `convert` gives ours for an inner optimizer."""
    cls, name = keras_optimizers.stock_class(type(stock)), stock.name
    if received := why_unknown(stock):
        fix = "Subclass `kso.Optimizer` for its rule, or keep it for the dense layers"
        raise unknown_error(received, f"{fix} with `kso.MultiOptimizer`.")
    if cls.__name__ in hybrids.SIDES:
        raise ValueError(
            f"Expected a rule that has a class of ours. Received: `{cls.__name__}`. Compile with "
            "it as it is, and call `kso.attach(model)`."
        )
    if cls is keras.optimizers.LossScaleOptimizer:
        names = "initial_scale", "dynamic_growth_steps", "name"
        arguments = {name: getattr(stock, name) for name in names}
        return LossScaleOptimizer, {"inner_optimizer": convert(stock.inner_optimizer), **arguments}
    if cls is keras_optimizers.MultiOptimizer:
        routes, scale = _routes(stock, convert), stock.loss_scale_factor
        return MultiOptimizer, {"optimizer_map": routes, "loss_scale_factor": scale, "name": name}
    return EQUIVALENTS[cls.__name__], internals.config_with_live_rate(stock, cls)


def _routes(stock: Stock, convert: Callable[[Stock], Any]) -> Any:
    routes = internals.optimizer_map(stock)
    for inner in stock.optimizers:  # now, so that one that can't be converted raises at once
        convert(inner)
    if not isinstance(routes, OptimizerMap):
        return functools.wraps(routes, (), ())(lambda variable: convert(routes(variable)))
    patterns = {pattern: convert(inner) for pattern, inner in routes.items()}
    return OptimizerMap(convert(routes.default_optimizer), patterns)


def _continue(old: Stock, new: Stock) -> None:
    """Builds the new optimizer if the old one is built, and gives it that one's state."""
    internals.copy_decay_exclusions(old, new)
    variables, rate = internals.trained_variables(old), internals.stored_rate(old)
    is_leaf = not isinstance(new, keras_optimizers.WRAPPERS)
    if isinstance(new, Optimizer) and isinstance(rate, keras.Variable):
        start = starting_value(rate) if old.built else float(rate.numpy())
        set_starting_value(internals.stored_rate(new), start)
    for updater in updaters_in(old) if is_leaf and not internals.has_decay_exclusions(old) else ():
        if spared := [v for v in variables if internals.key_of(old, v) in updater.spared]:
            new.exclude_from_weight_decay(spared)  # as a loaded file has said
    if old.built:
        new.build(variables)
    if is_leaf:
        return _copy_state(old, new)
    for pair in zip(*map(internals.own_variables, (old, new)), strict=True):
        copy_rows(*pair)


def _copy_state(old: Stock, new: Stock) -> None:
    for variable in internals.trained_variables(new):
        if state := State.of(new, variable):
            state.take_from(State.of(old, variable), variable, StepCount.of(old).updates)
    take_progress(new, old)


def _load_stock(cls: type[Stock], ours: RowOptimizer, store: Any) -> bool:
    """Loads a file's state as the stock optimizer would have, if it would."""
    variables = internals.own_variables(ours)
    if not isinstance(ours, Optimizer):  # each inner optimizer loads its own
        if fits := ours.built and len(store.keys()) > len(variables):
            for index, variable in enumerate(variables):
                copy_rows(np.asarray(store[str(index)]), variable)
        return fits
    names = inspect.signature(cls.__init__).parameters
    config = internals.config_with_live_rate(ours, type(ours))
    stock = cls(**{name: value for name, value in config.items() if name in names})
    if ours.built:
        stock.build(internals.trained_variables(ours))
    if len(store.keys()) != len(stock.variables):
        return False
    stock.load_own_variables(store)
    if isinstance(rate := internals.stored_rate(stock), keras.Variable):
        ours.learning_rate = rate.numpy()
    _copy_state(stock, ours)
    return True


def check_revertible(optimizer: keras.optimizers.Optimizer) -> None:
    for each in (store.optimizer for store in stores_in(optimizer)):
        if lacking := _what_keras_lacks(each):
            raise ValueError(
                f"Expected an optimizer that Keras has too. Received: '{each.name}', and Keras "
                f"lacks {lacking}. Nothing was changed. To go on under another rule, compile "
                "with it, and carry the state over with `kso.warm_start` if it fits."
            )


def _what_keras_lacks(ours: RowOptimizer) -> str:
    if isinstance(ours, hybrids.Hybrid):
        return ""
    if type(ours) not in _NAMES:
        return f"`{type(ours).__name__}`"
    for name, off in _OURS_ALONE.items():
        if getattr(ours, name, off) is not off:
            return f"`{name}`"
    for name in _stock_parameters(ours):
        value = getattr(ours, name, None) if name in ours._checks else None
        if not isinstance(value, Real | str | None):
            return f"a `{name}` that is no plain number"
    if isinstance(ours, Optimizer) and ours.lazy:
        rule, trained = ours.rule(), internals.trained_variables(ours)
        moves = ours.weight_decay or any(each.constraint is not None for each in trained)
        if moves or has_idle_decay(rule) or not rule.still_when_idle:
            return "its lazy form"
    return ""


def _stock_parameters(ours: RowOptimizer) -> list[str]:
    signature = inspect.signature(getattr(keras.optimizers, _NAMES[type(ours)]).__init__)
    return [name for name in signature.parameters if name not in ("self", "kwargs")]


def revert(optimizer: keras.optimizers.Optimizer) -> None:
    """Turns each of our optimizers in one that has passed `check_revertible` into Keras's own."""
    for store in reversed(stores_in(optimizer)):
        store.arguments.traces.forget()
        if isinstance(ours := store.optimizer, hybrids.Hybrid):
            hybrids.retract(ours)
            continue
        for updater in updaters_in(ours):
            updater.release()
        cls, attributes = getattr(keras.optimizers, _NAMES[type(ours)]), dict(vars(ours))
        was = attributes.get("_subclass")
        cls = cls if was else type(cls.__new__(cls))  # on torch, Keras makes a subclass of its own
        _become(ours, cls, _stock_arguments(ours), contextlib.ExitStack())
        if was:
            vars(ours).update({name: attributes[name] for name in was.names if name in attributes})
            object.__setattr__(ours, "__class__", was.cls)


def _stock_arguments(ours: RowOptimizer) -> dict[str, Any]:
    if isinstance(ours, MultiOptimizer):
        routes, scale = inspect.unwrap(internals.optimizer_map(ours)), ours.loss_scale_factor
        return {"optimizer_map": routes, "loss_scale_factor": scale, "name": ours.name}
    names = [name for name in _stock_parameters(ours) if name != "learning_rate"]
    arguments = {name: getattr(ours, name) for name in names}
    if isinstance(ours, Optimizer):
        rate = internals.stored_rate(ours)
        arguments["learning_rate"] = 0.0 if isinstance(rate, keras.Variable) else rate
    return arguments
