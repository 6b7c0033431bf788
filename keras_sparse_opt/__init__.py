"""Keras 3 optimizers whose step costs what the batch costs, on TensorFlow, JAX and torch."""

from keras.optimizers import schedules

from keras_sparse_opt import callbacks, layers, ops
from keras_sparse_opt.checkpoints import Checkpoints
from keras_sparse_opt.core.gradients import RowGradient
from keras_sparse_opt.core.stock import OptimizerMap
from keras_sparse_opt.models.attachment import attach, detach, exchange_rows
from keras_sparse_opt.models.conversion import from_keras
from keras_sparse_opt.models.eviction import evict
from keras_sparse_opt.models.warm_start import warm_start
from keras_sparse_opt.optimizers.adagrad import (
    Adagrad,
    AdagradDA,
    Ftrl,
    ProximalAdagrad,
    RowwiseAdagrad,
)
from keras_sparse_opt.optimizers.adam import Adam, Adamax, AdamW, LazyAdam, Nadam, RowwiseAdam
from keras_sparse_opt.optimizers.base import Optimizer
from keras_sparse_opt.optimizers.descent import SGD, KerasMomentum, Momentum, ProximalSGD
from keras_sparse_opt.optimizers.rms import Adadelta, RMSprop
from keras_sparse_opt.optimizers.sign import AddSign, Lion, PowerSign
from keras_sparse_opt.optimizers.wrappers import LossScaleOptimizer, MultiOptimizer
from keras_sparse_opt.raw_ids import keys
from keras_sparse_opt.rules.declaration import Idle, Rule, State
from keras_sparse_opt.saving import released_names
from keras_sparse_opt.training.report import DenseGradientWarning

__version__ = "0.4.0"

released_names.register()

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "AdagradDA",
    "Adam",
    "AdamW",
    "Adamax",
    "AddSign",
    "Checkpoints",
    "DenseGradientWarning",
    "Ftrl",
    "Idle",
    "KerasMomentum",
    "LazyAdam",
    "Lion",
    "LossScaleOptimizer",
    "Momentum",
    "MultiOptimizer",
    "Nadam",
    "Optimizer",
    "OptimizerMap",
    "PowerSign",
    "ProximalAdagrad",
    "ProximalSGD",
    "RMSprop",
    "RowGradient",
    "RowwiseAdagrad",
    "RowwiseAdam",
    "Rule",
    "State",
    "attach",
    "callbacks",
    "detach",
    "evict",
    "exchange_rows",
    "from_keras",
    "keys",
    "layers",
    "ops",
    "schedules",
    "warm_start",
]
