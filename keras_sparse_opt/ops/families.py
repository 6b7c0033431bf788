"""The families of ops, each with its rule, its state and its arguments by TensorFlow's names."""

import math
from typing import Any

from keras_sparse_opt.core import checks
from keras_sparse_opt.core.tensors import Tensor
from keras_sparse_opt.ops.call import Family
from keras_sparse_opt.rules import adagrad, adam, descent, rms, sign

_SQUARES, _MEAN_SQUARE = "The sum of squared gradients.", "The running mean of squared gradients."
_MEAN, _DECAY = "The running mean of the gradient.", "The decay of the running means."
_MOMENTUM = {"momentum": "The share of the state that is kept."}
_BETAS = {
    "beta1_power": "`beta1` to the power of this step's number, so below 1.",
    "beta2_power": "`beta2` to the power of this step's number, so below 1.",
    "beta1": "The decay of `m`.",
    "beta2": "The decay of `v`.",
    "epsilon": "Added to the step's divisor.",
}
_SIGNS = {
    "alpha": "The factor on the step before the signs have their say.",
    "logbase": "The natural logarithm of the base.",
    "sign_decay": "The weight of the signs' agreement.",
    "beta": "The decay of `m`.",
}


def _adam_scalars(lr: Tensor, beta1: Tensor, beta2: Tensor, **others: Tensor) -> dict[str, Tensor]:
    powers = {name: others.get(name, 0.0) for name in ("beta1_power", "beta2_power")}
    for name, power in powers.items():
        if isinstance(power, float):
            checks.below_one(name, power)
    return {"rate": adam.corrected_rate(lr, *powers.values()), "beta_1": beta1, "beta_2": beta2}


def _ftrl_inputs(lr: Tensor, lr_power: Tensor, **others: Tensor) -> dict[str, Any]:
    scalars = adagrad.ftrl_scalars(lr, lr_power, others["l1"], others["l2"], others["l2_shrinkage"])
    return {**scalars, "is_root": isinstance(lr_power, float) and lr_power == -0.5}


def _power_sign_scalars(logbase: Tensor, sign_decay: Tensor, **others: Tensor) -> dict[str, Tensor]:
    return sign.power_sign_scalars(math.e**logbase, sign_decay)


DESCENT = Family(descent.gradient_descent, "`kso.SGD`", {})
PROXIMAL_DESCENT = Family(descent.proximal_descent, "`kso.ProximalSGD`", {})
MOMENTUM = Family(
    descent.classical_momentum,
    "`kso.Momentum`",
    {"accum": "The decayed sum of gradients."},
    _MOMENTUM,
)
KERAS_MOMENTUM = Family(
    descent.keras_momentum,
    "`kso.KerasMomentum`",
    {"accum": "The velocity, rate included."},
    _MOMENTUM,
)
ADAGRAD = Family(
    adagrad.adagrad,
    "`kso.Adagrad`, but with any epsilon outside the root",
    {"accum": _SQUARES},
    {"epsilon": "Added to the root of `accum`.", "update_slots": "False freezes `accum` alone."},
    epsilon=0.0,
    epsilon_after_root=True,
)
PROXIMAL_ADAGRAD = Family(
    adagrad.proximal_adagrad, "`kso.ProximalAdagrad`", {"accum": _SQUARES}, shrinkage="adaptive"
)
ADAGRAD_DA = Family(
    adagrad.adagrad_da,
    "`kso.AdagradDA`",
    {"gradient_accumulator": "The sum of the gradients.", "gradient_squared_accumulator": _SQUARES},
    {"global_step": "The number of this step, from 1."},
    lambda global_step, **others: {"step": global_step},
)
FTRL = Family(
    adagrad.ftrl,
    "`kso.Ftrl`, with no `beta`",
    {"accum": _SQUARES, "linear": "The linear term that the weight is solved from."},
    {
        "l2_shrinkage": "The strength of a penalty on the weights that are in use, 0 or more.",
        "lr_power": "The power of `accum` in the step's size, 0 or less. -0.5 is the usual one.",
        "multiply_linear_by_lr": "`linear` is kept multiplied by the learning rate.",
    },
    _ftrl_inputs,
    l2_shrinkage=0.0,
    beta=0.0,
)
ADADELTA = Family(
    rms.adadelta,
    "`kso.Adadelta`",
    {"accum": _MEAN_SQUARE, "accum_update": "The running mean of squared steps."},
    {"rho": _DECAY, "epsilon": "Added inside both roots."},
)
RMSPROP = Family(
    rms.rmsprop,
    "`kso.RMSprop`, centered if there is an `mg`",
    {"ms": _MEAN_SQUARE, "mom": "The last step.", "mg": _MEAN},
    {
        "rho": _DECAY,
        "momentum": "The share of `mom` that is kept.",
        "epsilon": "Added in the root.",
    },
)
_MOMENTS = {"m": _MEAN, "v": _MEAN_SQUARE, "vhat": "The largest `v` so far."}
ADAM = Family(
    adam.adam,
    "`kso.Adam`, as AMSGrad if there is a `vhat`",
    _MOMENTS,
    _BETAS,
    _adam_scalars,
    nesterov=False,
)
ADAMAX = Family(
    adam.adamax,
    "`kso.Adamax`",
    {"m": _MEAN, "v": "The decayed largest gradient."},
    _BETAS,
    _adam_scalars,
)
ADD_SIGN = Family(sign.add_sign, "`kso.AddSign`", {"m": _MEAN}, _SIGNS)
POWER_SIGN = Family(sign.power_sign, "`kso.PowerSign`", {"m": _MEAN}, _SIGNS, _power_sign_scalars)
