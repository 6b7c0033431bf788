"""Counts the batches that a model has trained on, from its optimizer's variables."""

import math

import keras

from keras_sparse_opt.checkpoints.holders import optimizers_kept_by
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core import stock
from keras_sparse_opt.parts.interface import RowOptimizer
from keras_sparse_opt.runtime import backend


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
        backend.current().storage.assign(internals.step_variable(optimizer), skipped)


def _batches(optimizer: keras.optimizers.Optimizer) -> int:
    """A loss scale's wrapper counts the steps that it skips, and the optimizer inside the rest."""
    count = int(internals.step_variable(optimizer).numpy())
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
