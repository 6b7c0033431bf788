"""Tiny saved models, one for each layout of state, which every later version must resume.

To add one, name it in `LAYOUTS` and run this file on any backend:

    PYTHONPATH=tests/support KERAS_BACKEND=jax python tests/saved/layouts.py NAME...

A file that exists is never written again.
"""

import sys
from pathlib import Path

import keras
import numpy as np

import keras_sparse_opt as kso
from catalog import multi
from helpers import BACKEND, array, bag_data, bag_model, fit

FOLDER = Path(__file__).parent
X, Y = bag_data()
X[0, 0] = X[-1, 0] = 18  # a row that idles across the save


def _with_options():
    optimizer = kso.AdamW(0.1, 0.5, use_ema=True, gradient_accumulation_steps=2)
    optimizer.exclude_from_weight_decay(var_names=["kernel"])
    return optimizer


LAYOUTS = {
    "sgd": lambda: kso.SGD(keras.optimizers.schedules.CosineDecay(0.1, 8)),
    "keras_momentum": lambda: kso.KerasMomentum(0.1),
    "momentum": lambda: kso.Momentum(0.1),
    "proximal_sgd": lambda: kso.ProximalSGD(0.1, 0.1),
    "adagrad": lambda: kso.Adagrad(0.1),
    "rowwise_adagrad": lambda: kso.RowwiseAdagrad(0.1),
    "proximal_adagrad": lambda: kso.ProximalAdagrad(0.1, 0.1, 0.1),
    "adagrad_da": lambda: kso.AdagradDA(0.1),
    "ftrl": lambda: kso.Ftrl(0.1),
    "adadelta_with_counters": lambda: kso.Adadelta(1.0, epsilon=0.01, lazy=False),
    "rmsprop": lambda: kso.RMSprop(0.1, momentum=0.5, centered=True),
    "adam": lambda: kso.Adam(0.1, amsgrad=True),
    "adamw_with_options": _with_options,
    "rowwise_adam": lambda: kso.RowwiseAdam(0.1),
    "adamax": lambda: kso.Adamax(0.1),
    "nadam": lambda: kso.Nadam(0.1),
    "lion": lambda: kso.Lion(0.1),
    "add_sign": kso.AddSign,
    "power_sign": kso.PowerSign,
    "table_l2_and_frozen_rows": lambda: kso.RMSprop(
        0.1, lazy=False, table_l2={"items": 0.05}, frozen_rows=range(0, 8, 3)
    ),
    "embedding_bag": lambda: kso.RowwiseAdagrad(0.1),
    "multi": multi,
    "loss_scale": lambda: kso.LossScaleOptimizer(multi(), 8.0, 2),
}


def second_half(model):
    return fit(model, X[12:], Y[12:])


if __name__ == "__main__":
    for name in sys.argv[1:]:
        if any(FOLDER.glob(f"{name}.*.keras")):
            sys.exit(f"{name} has been saved already.")
        model = bag_model(pooled=name == "embedding_bag")
        model.compile(LAYOUTS[name](), "mse", jit_compile="auto")
        fit(model, X[:12], Y[:12]).save(FOLDER / f"{name}.{BACKEND}.keras")
        weights = map(array, second_half(model).weights)
        np.savez(FOLDER / f"{name}.{BACKEND}.npz", *weights)
