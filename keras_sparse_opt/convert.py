"""Turns a stock Keras optimizer into ours, in the middle of training if need be."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.stock import MultiOptimizer as StockMultiOptimizer
from keras_sparse_opt.core.stock import OptimizerMap, stock_state
from keras_sparse_opt.optimizers.adadelta import Adadelta
from keras_sparse_opt.optimizers.adagrad import Adagrad
from keras_sparse_opt.optimizers.adam import Adam, AdamW
from keras_sparse_opt.optimizers.adamax import Adamax
from keras_sparse_opt.optimizers.base import Optimizer
from keras_sparse_opt.optimizers.ftrl import Ftrl
from keras_sparse_opt.optimizers.keras_momentum import SGD
from keras_sparse_opt.optimizers.lion import Lion
from keras_sparse_opt.optimizers.loss_scale import LossScaleOptimizer
from keras_sparse_opt.optimizers.multi import MultiOptimizer
from keras_sparse_opt.optimizers.nadam import Nadam
from keras_sparse_opt.optimizers.rmsprop import RMSprop
from keras_sparse_opt.optimizers.row_optimizer import RowOptimizer
from keras_sparse_opt.rules.formula import COUNTERS
from keras_sparse_opt.training.accumulation import SEEN

_OPTIONS = ("lazy", "tables", "use_locking", "seed", "table_l2", "frozen_rows")
_EQUIVALENTS: dict[str, type[Optimizer]] = {
    cls.__name__: cls
    for cls in (Adadelta, Adagrad, Adam, AdamW, Adamax, Ftrl, Lion, Nadam, RMSprop, SGD)
}


def from_keras(optimizer: keras.optimizers.Optimizer, **options: Any) -> Any:
    """Returns our equivalent of a stock optimizer, with its hyperparameters, step and state.

    The stock optimizer is left as it is. The result is lazy unless `lazy=False` is passed, which
    continues the dense trajectory exactly.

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
    return _converted(optimizer, lambda stock: _converted_rule(stock, options, shares_rate=False))


def taken_over(optimizer: keras.optimizers.Optimizer) -> RowOptimizer:
    """Ours in the place of a stock one. A program that sets the stock one's rate still works."""
    return _converted(optimizer, lambda stock: _converted_rule(stock, {"lazy": False}, True))


def _converted(optimizer: keras.optimizers.Optimizer, leaf: Callable[[Any], Optimizer]) -> Any:
    if isinstance(optimizer, RowOptimizer):
        return optimizer
    if type(optimizer) is keras.optimizers.LossScaleOptimizer:
        inner = _converted(optimizer.inner_optimizer, leaf)
        arguments = (optimizer.initial_scale, optimizer.dynamic_growth_steps, optimizer.name)
        return _with_own_state(LossScaleOptimizer(inner, *arguments), optimizer)
    if type(optimizer) is StockMultiOptimizer:
        routes = _converted_map(optimizer, leaf)
        ours = MultiOptimizer(
            optimizer_map=routes, loss_scale_factor=optimizer.loss_scale_factor, name=optimizer.name
        )
        return _with_own_state(ours, optimizer)
    return leaf(optimizer)


def _converted_rule(
    stock: keras.optimizers.Optimizer, options: dict[str, Any], shares_rate: bool
) -> Optimizer:
    cls = type(stock)
    # A user's subclass may compute anything. On torch, Keras has subclasses of its own.
    if cls.__name__ not in _EQUIVALENTS or not cls.__module__.startswith("keras."):
        raise ValueError(
            f"Expected one of Keras's {', '.join(_EQUIVALENTS)}, LossScaleOptimizer or "
            f"MultiOptimizer. Received: {cls.__module__}.{cls.__name__}. Subclass `kso.Optimizer` "
            "for its rule, or keep it for the dense layers with `kso.MultiOptimizer`."
        )
    config = {**stock.get_config(), **options}
    rate = internals.stored_rate(stock)
    if shares_rate or not isinstance(rate, keras.Variable):
        config["learning_rate"] = rate  # a schedule needn't be serialisable
    ours = _EQUIVALENTS[cls.__name__](**config)
    internals.copy_decay_exclusions(stock, ours)
    internals.step_variable(ours).assign(internals.step_variable(stock).numpy())
    if stock.built:
        ours.build(internals.trained_variables(stock))
        _copy_state(stock, ours)
    return ours


def _copy_state(stock: keras.optimizers.Optimizer, ours: Optimizer) -> None:
    pipeline, steps = ours._pipeline, stock.gradient_accumulation_steps
    for plan in pipeline.plans:
        theirs = stock_state(stock, plan.variable)  # our state has Keras's names
        with pipeline.backend.storage.on_device_of(plan.variable):
            for name, variable in {**plan.state, **plan.extra}.items():
                if name in COUNTERS:
                    step = ops.convert_to_tensor(stock.iterations)
                    variable.assign(ops.full(variable.shape, step))
                elif name != SEEN:
                    variable.assign(ops.copy(theirs[name].value))
    for name, variable in pipeline.shared_state.items():
        variable.assign(ops.copy(internals.scalar_state(stock, name).value))
    if pipeline.accumulator and int(internals.step_variable(stock).numpy()) % steps:
        pipeline.accumulator.adopt_sums(steps)
    ours._follow_frozen(pipeline.plans)


def _converted_map(stock: keras.optimizers.Optimizer, leaf: Callable[[Any], Optimizer]) -> Any:
    converted: dict[int, Any] = {}

    def convert(inner: keras.optimizers.Optimizer) -> Any:
        if id(inner) not in converted:
            converted[id(inner)] = _converted(inner, leaf)
        return converted[id(inner)]

    routes = internals.optimizer_map(stock)
    if not isinstance(routes, OptimizerMap):
        return lambda variable: convert(routes(variable))
    patterns = {pattern: convert(inner) for pattern, inner in routes.items()}
    return OptimizerMap(convert(routes.default_optimizer), patterns)


def _with_own_state(ours: RowOptimizer, stock: keras.optimizers.Optimizer) -> RowOptimizer:
    if stock.built:
        ours.build(internals.trained_variables(stock))
    for variable, source in zip(*map(internals.own_variables, (ours, stock)), strict=True):
        variable.assign(source.numpy())
    return ours
