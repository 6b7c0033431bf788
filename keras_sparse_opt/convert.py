"""Turns a stock Keras optimizer into ours, in the middle of training if need be."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import keras
from keras import ops

from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core import stock as keras_optimizers
from keras_sparse_opt.core.starting_values import set_starting_value, starting_value
from keras_sparse_opt.core.stock import OptimizerMap, stock_state
from keras_sparse_opt.optimizers.adadelta import Adadelta
from keras_sparse_opt.optimizers.adagrad import Adagrad
from keras_sparse_opt.optimizers.adam import Adam, AdamW
from keras_sparse_opt.optimizers.adamax import Adamax
from keras_sparse_opt.optimizers.base import Optimizer, updater_of
from keras_sparse_opt.optimizers.ftrl import Ftrl
from keras_sparse_opt.optimizers.keras_momentum import SGD
from keras_sparse_opt.optimizers.lion import Lion
from keras_sparse_opt.optimizers.loss_scale import LossScaleOptimizer
from keras_sparse_opt.optimizers.multi import MultiOptimizer
from keras_sparse_opt.optimizers.nadam import Nadam
from keras_sparse_opt.optimizers.rmsprop import RMSprop
from keras_sparse_opt.parts.interface import RowOptimizer, parts_of
from keras_sparse_opt.state.table import BUFFER

Stock: TypeAlias = keras.optimizers.Optimizer
TablesOf: TypeAlias = Callable[[Stock], list[str]]

_OPTIONS = ("lazy", "tables", "use_locking", "seed", "table_l2", "frozen_rows")
EQUIVALENTS: dict[str, type[Optimizer]] = {
    cls.__name__: cls
    for cls in (Adadelta, Adagrad, Adam, AdamW, Adamax, Ftrl, Lion, Nadam, RMSprop, SGD)
}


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
        return optimizer
    cls, arguments = _equivalent(optimizer, lambda inner: _take_over(inner, tables_of, undo))
    stock = move_attributes(optimizer, object.__new__(type(optimizer)))
    undo.callback(move_attributes, stock, optimizer)
    object.__setattr__(optimizer, "__class__", cls)
    if issubclass(cls, Optimizer):
        rate, tables = internals.stored_rate(stock), tables_of(optimizer) or None
        arguments |= {"learning_rate": rate, "lazy": False, "tables": tables}
    optimizer.__init__(**arguments)
    internals.adopt_own_variable(optimizer, *map(internals.step_variable, (optimizer, stock)))
    _continue(stock, optimizer, inherits=True)
    _keep_attributes(stock, optimizer)
    parts_of(optimizer).store.load_stock = functools.partial(_load_stock, type(stock), optimizer)
    return optimizer


def move_attributes(source: Stock, target: Stock) -> Stock:
    """Gives the target the source's class and attributes, and leaves the source empty."""
    object.__setattr__(target, "__class__", type(source))
    vars(target).clear()
    vars(target).update(vars(source))
    vars(source).clear()
    return target


def _keep_attributes(stock: Stock, ours: RowOptimizer) -> None:
    """Those that the user has added."""
    for name, value in vars(stock).items():
        if callable(getattr(type(stock), name, None)):
            raise ValueError(
                f"Expected an optimizer with Keras's own methods. Received: '{stock.name}', whose "
                f"`{name}` has been replaced. Call `kso.attach` first, or subclass `kso.Optimizer`."
            )
        if not (name.startswith("_") or hasattr(ours, name)):
            object.__setattr__(ours, name, value)


def _equivalent(stock: Stock, convert: Callable[[Stock], Any]) -> tuple[Any, dict[str, Any]]:
    """Our class and its arguments. `convert` gives ours for an inner optimizer."""
    cls, name = type(stock), stock.name
    if cls is keras.optimizers.LossScaleOptimizer:
        names = "initial_scale", "dynamic_growth_steps", "name"
        arguments = {name: getattr(stock, name) for name in names}
        return LossScaleOptimizer, {"inner_optimizer": convert(stock.inner_optimizer), **arguments}
    if cls is keras_optimizers.MultiOptimizer:
        routes, scale = _routes(stock, convert), stock.loss_scale_factor
        return MultiOptimizer, {"optimizer_map": routes, "loss_scale_factor": scale, "name": name}
    # A user's subclass may compute anything. On torch, Keras has subclasses of its own.
    if cls.__name__ not in EQUIVALENTS or not cls.__module__.startswith("keras."):
        raise ValueError(
            f"Expected one of Keras's {', '.join(EQUIVALENTS)}, LossScaleOptimizer or "
            f"MultiOptimizer. Received: {cls.__module__}.{cls.__name__}. Subclass `kso.Optimizer` "
            "for its rule, or keep it for the dense layers with `kso.MultiOptimizer`."
        )
    return EQUIVALENTS[cls.__name__], internals.config_with_live_rate(stock)


def _routes(stock: Stock, convert: Callable[[Stock], Any]) -> Any:
    routes = internals.optimizer_map(stock)
    for inner in stock.optimizers:  # now, so that one that can't be converted raises at once
        convert(inner)
    if not isinstance(routes, OptimizerMap):
        return functools.wraps(routes, (), ())(lambda variable: convert(routes(variable)))
    patterns = {pattern: convert(inner) for pattern, inner in routes.items()}
    return OptimizerMap(convert(routes.default_optimizer), patterns)


def _continue(stock: Stock, ours: RowOptimizer, inherits: bool = False) -> None:
    """Builds ours if the stock one is built, and gives it that one's state."""
    internals.copy_decay_exclusions(stock, ours)
    if isinstance(ours, Optimizer) and isinstance(
        rate := internals.stored_rate(stock), keras.Variable
    ):
        start = starting_value(rate) if stock.built else float(rate.numpy())
        set_starting_value(internals.stored_rate(ours), start)
    if stock.built:
        if inherits and isinstance(ours, Optimizer):
            # Accumulation's buffers hold sums there, and means here.
            updater_of(ours).builder.inherited = lambda v: {**stock_state(stock, v), BUFFER: None}
        ours.build(internals.trained_variables(stock))
    _copy_state(stock, ours)


def _copy_state(stock: Stock, ours: RowOptimizer) -> None:
    storage = parts_of(ours).stepper.backend.storage

    def copy(source: keras.Variable, target: keras.Variable) -> None:
        if source is not target:
            with storage.on_device_of(target):
                storage.assign(target, ops.copy(source.value))

    if not isinstance(ours, Optimizer):
        for pair in zip(*map(internals.own_variables, (stock, ours)), strict=True):
            copy(*pair)
        return
    copy(internals.step_variable(stock), internals.step_variable(ours))
    if not (updater := updater_of(ours)).is_built:
        return
    updater.builder.inherited = lambda variable: {}
    for state in updater.states.values():
        theirs = stock_state(stock, state.variable)  # our state has Keras's names
        for role in theirs.keys() & state.arrays.keys():
            copy(theirs[role], state.arrays[role])
        state.complete(theirs)
    for name, variable in updater.parameters.shared_state.items():
        copy(internals.scalar_state(stock, name), variable)
    if accumulator := updater.pipeline.accumulator:
        steps = stock.gradient_accumulation_steps
        accumulator.adopt_sums(steps, int(internals.step_variable(stock).numpy()) % steps > 0)


def _load_stock(cls: type[Stock], ours: RowOptimizer, store: Any) -> bool:
    """Loads a file's state as the stock optimizer would have, if it would."""
    own = internals.own_variables(ours)
    if not isinstance(ours, Optimizer):  # each inner optimizer loads its own
        if fits := ours.built and len(store.keys()) > len(own):
            for index, variable in enumerate(own):
                variable.assign(store[str(index)])
        return fits
    names = inspect.signature(cls.__init__).parameters
    stock = cls(**{n: v for n, v in internals.config_with_live_rate(ours).items() if n in names})
    if ours.built:
        stock.build(internals.trained_variables(ours))
    if len(store.keys()) != len(stock.variables):
        return False
    stock.load_own_variables(store)
    if isinstance(rate := internals.stored_rate(stock), keras.Variable):
        ours.learning_rate = rate.numpy()
    _copy_state(stock, ours)
    return True
