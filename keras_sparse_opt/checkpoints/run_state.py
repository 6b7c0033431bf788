"""How far a run has come: its count of batches, and the learning rate that a restore leaves.

A run that was compiled with the same rate goes on with the checkpoint's, which a callback may have
lowered. One that was compiled with another keeps that, as it does any other argument. An argument
that is a variable is treated alike.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from keras_sparse_opt.checkpoints.holders import optimizers_kept_by
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core import stock
from keras_sparse_opt.core.stock import set_starting_value, starting_value
from keras_sparse_opt.core.tensors import Variable
from keras_sparse_opt.optimizers.interface import RowOptimizer, stores_in
from keras_sparse_opt.state.moving import copy_rows


def rates_of(model: keras.Model) -> Iterator[tuple[keras.optimizers.Optimizer, Variable]]:
    """Yields each rate and each argument that is a variable, with its optimizer."""
    optimizer = getattr(model, "optimizer", None)
    for leaf in stock.leaves_of(optimizer) if optimizer else ():
        for variable in internals.own_variables(leaf):
            names = [
                name for store in stores_in(leaf) for name in store.arguments.names_of(variable)
            ]
            if names or variable is internals.stored_rate(leaf):
                yield leaf, variable


def note_starts(model: keras.Model) -> None:
    """Remembers the rates of the optimizers that have yet to take a step."""
    for optimizer, variable in rates_of(model):
        if not internals.step_count(optimizer):
            set_starting_value(variable, float(variable.numpy()))


def starts_of(model: keras.Model, names: Mapping[int, str]) -> dict[str, float]:
    """Returns the starting values by name. One that nobody saw is taken to be unchanged, unless
    the latest `fit` had a callback that sets rates."""
    may_differ = "learning_rate" in getattr(getattr(model, "history", None), "history", ())
    starts = {}
    for _, variable in rates_of(model):
        if (start := starting_value(variable)) is not None or not may_differ:
            starts[names[id(variable)]] = float(variable.numpy()) if start is None else start
    return starts


def kept(
    model: keras.Model, names: Mapping[int, str], starts: Any, read: Callable[[str], Any]
) -> set[str]:
    """Returns the names of those that a restore leaves as they are, and warns where it can't know.

    Args:
        starts: What `starts_of` gave at the save.
        read: Gives a variable's saved value.
    """
    chosen = set()
    for optimizer, variable in rates_of(model):
        name, start = names[id(variable)], starting_value(variable)
        if start is None:
            continue
        values = [float(read(name)), float(variable.numpy())]
        if is_kept := not math.isclose(starts.get(name, start), start, rel_tol=1e-6):
            chosen.add(name)
        is_sure = name in starts and (isinstance(optimizer, RowOptimizer) or not is_kept)
        if not (is_sure or math.isclose(*values, rel_tol=1e-6)):
            warnings.warn(
                f"'{variable.path}' was {values[0]:.6g} at the checkpoint, and is {values[1]:.6g} "
                f"as compiled. It goes on at {values[is_kept]:.6g}. Assign the other if you want "
                "that.",
                stacklevel=2,
            )
    return chosen


def step_of(model: keras.Model) -> int:
    """Returns the batches so far. A model's own `train_step` may use optimizers of its own."""
    if (optimizer := getattr(model, "optimizer", None)) is None:
        return 0
    kept = (each for _, each in optimizers_kept_by(model))
    return _batches(optimizer) or max(map(_batches, kept), default=0)


def note_batches(model: keras.Model, count: int) -> None:
    """Tells Keras's own `LossScaleOptimizer` of the batches that it has skipped uncounted."""
    if _is_stock_scaler(optimizer := model.optimizer) and count > _batches(optimizer):
        skipped = count - _batches(optimizer.inner_optimizer)
        copy_rows(skipped, internals.step_variable(optimizer))


def _batches(optimizer: keras.optimizers.Optimizer) -> int:
    """A loss scale's wrapper counts the steps that it skips, and the optimizer inside the rest."""
    count = internals.step_count(optimizer)
    inner = max(map(_batches, stock.inner_of(optimizer)), default=0)
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return max(count, inner)
    if _is_stock_scaler(optimizer) and optimizer.built:  # each skip has halved its scale
        scale = max(float(optimizer.dynamic_scale.numpy()), 2.0**-149)
        count = max(count, round(math.log2(max(optimizer.initial_scale / scale, 1))))
    return count + inner


def _is_stock_scaler(optimizer: keras.optimizers.Optimizer) -> bool:
    is_scaler = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return is_scaler and not isinstance(optimizer, RowOptimizer)
