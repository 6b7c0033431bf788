"""Keras 3 optimizers whose step costs what the batch costs, on TensorFlow, JAX and torch."""

from keras.optimizers import schedules

from keras_sparse_opt import callbacks, layers, ops, released_names
from keras_sparse_opt.attachment import attach, detach
from keras_sparse_opt.checkpoints import Checkpoints
from keras_sparse_opt.convert import from_keras
from keras_sparse_opt.core.gradients import RowGradient
from keras_sparse_opt.core.stock import OptimizerMap
from keras_sparse_opt.distribute import exchange_rows
from keras_sparse_opt.eviction import evict
from keras_sparse_opt.optimizers.adadelta import Adadelta
from keras_sparse_opt.optimizers.adagrad import Adagrad, RowwiseAdagrad
from keras_sparse_opt.optimizers.adagrad_da import AdagradDA
from keras_sparse_opt.optimizers.adam import Adam, AdamW, LazyAdam, RowwiseAdam
from keras_sparse_opt.optimizers.adamax import Adamax
from keras_sparse_opt.optimizers.add_sign import AddSign
from keras_sparse_opt.optimizers.base import Optimizer
from keras_sparse_opt.optimizers.ftrl import Ftrl
from keras_sparse_opt.optimizers.keras_momentum import SGD, KerasMomentum
from keras_sparse_opt.optimizers.lion import Lion
from keras_sparse_opt.optimizers.loss_scale import LossScaleOptimizer
from keras_sparse_opt.optimizers.momentum import Momentum
from keras_sparse_opt.optimizers.multi import MultiOptimizer
from keras_sparse_opt.optimizers.nadam import Nadam
from keras_sparse_opt.optimizers.power_sign import PowerSign
from keras_sparse_opt.optimizers.proximal_adagrad import ProximalAdagrad
from keras_sparse_opt.optimizers.proximal_sgd import ProximalSGD
from keras_sparse_opt.optimizers.rmsprop import RMSprop
from keras_sparse_opt.raw_ids import keys
from keras_sparse_opt.rules.declaration import Idle, Rule, State
from keras_sparse_opt.training.report import DenseGradientWarning
from keras_sparse_opt.transfer import warm_start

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
