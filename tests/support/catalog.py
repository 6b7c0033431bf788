"""Every optimizer, with arguments that reach each branch of its rule."""

import weakref

import keras
import pytest

import keras_sparse_opt as kso

_STRENGTHS = {"l1_regularization_strength": 0.3, "l2_regularization_strength": 0.2}
_MOMENTS = {"beta_1": 0.7, "beta_2": 0.8, "epsilon": 0.05}

VARIANTS = {
    "SGD": {},
    "KerasMomentum": {"momentum": 0.6},
    "KerasMomentum-nesterov": {"momentum": 0.6, "nesterov": True},
    "Momentum": {"momentum": 0.6},
    "Momentum-nesterov": {"momentum": 0.6, "nesterov": True},
    "ProximalSGD": _STRENGTHS,
    "Adagrad": {"epsilon": 0.05},
    "Adagrad-frozen": {"update_slots": False, "epsilon": 0.0},
    "RowwiseAdagrad": {"epsilon": 0.05},
    "ProximalAdagrad": _STRENGTHS,
    "ProximalAdagrad-constant": {**_STRENGTHS, "shrinkage": "constant"},
    "AdagradDA": _STRENGTHS,
    "Ftrl": {**_STRENGTHS, "beta": 0.3, "l2_shrinkage_regularization_strength": 0.1},
    "Ftrl-power": {"learning_rate_power": -0.7},
    "Adadelta": {"rho": 0.8, "epsilon": 0.05},
    "RMSprop": {"rho": 0.8, "epsilon": 0.05},
    "RMSprop-centered": {"rho": 0.8, "epsilon": 0.05, "centered": True},
    "RMSprop-momentum": {"rho": 0.8, "epsilon": 0.05, "momentum": 0.6},
    "Adam": _MOMENTS,
    "Adam-amsgrad": {**_MOMENTS, "amsgrad": True},
    "AdamW": {**_MOMENTS, "weight_decay": 0.3},
    "RowwiseAdam": {**_MOMENTS, "amsgrad": True},
    "Adamax": _MOMENTS,
    "Nadam": _MOMENTS,
    "Lion": {"beta_1": 0.7, "beta_2": 0.8},
    "AddSign": {"alpha": 1.2, "beta": 0.8, "sign_decay": 0.7},
    "PowerSign": {"base": 2.5, "beta": 0.8, "sign_decay": 0.7},
}
CLASSES = [name for name in VARIANTS if "-" not in name]
CORE = ["KerasMomentum", "Adagrad", "ProximalAdagrad", "Adadelta", "AddSign"]
DENSE_BY_DEFAULT = ["Adam", "AdamW", "Adamax", "Nadam", "Lion"]
IN_KERAS = [
    "SGD",
    "Adagrad",
    "Ftrl",
    "Adadelta",
    "RMSprop",
    "Adam",
    "AdamW",
    "Adamax",
    "Nadam",
    "Lion",
]

# For the oracle: the class and arguments that each optimizer was made from.
ASKED_FOR = weakref.WeakKeyDictionary()

every_variant = pytest.mark.parametrize("variant", VARIANTS)
every_class = pytest.mark.parametrize("variant", CLASSES)


def make(variant, library=kso, **options):
    """The rate is a power of two, as Keras stores it in float32. Adam's family is lazy here."""
    name = variant.partition("-")[0]
    lazy = {"lazy": True} if library is kso and name in DENSE_BY_DEFAULT else {}
    arguments = {"learning_rate": 0.125, **VARIANTS[variant], **lazy, **options}
    optimizer = getattr(library, name)(**arguments)
    ASKED_FOR[optimizer] = name, arguments
    return optimizer


def multi(on_tables=None, library=kso, on_others=None):
    """By default our Adagrad for the tables, and Keras's Adam for the rest."""
    if not hasattr(keras.optimizers, "MultiOptimizer"):
        pytest.skip("this Keras has no MultiOptimizer")
    rules = keras.optimizers.OptimizerMap(on_others or keras.optimizers.Adam(0.1))
    rules[".*embeddings"] = on_tables or kso.Adagrad(0.1)
    return library.MultiOptimizer(rules)
