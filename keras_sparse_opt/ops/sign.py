"""The ops of AddSign and PowerSign."""

import math

from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.ops.call import ABSENT, call
from keras_sparse_opt.rules import sign


def apply_add_sign(
    var: Variable,
    m: Variable,
    lr: Tensor,
    alpha: Tensor,
    sign_decay: Tensor,
    beta: Tensor,
    grad: Tensor,
    use_locking: bool = False,
) -> Variable:
    """The rule of `kso.AddSign`, on a dense gradient.

    Args:
        var: The variable to update.
        m: The running mean of the gradient.
        lr: The learning rate, 0 or more.
        alpha: The factor on the step before the signs have their say.
        sign_decay: The weight of the signs' agreement.
        beta: The decay of `m`.
        grad: The gradient, shaped like `var`.
        use_locking: Concurrent calls lose no update.
    """
    factors = {"lr": lr, "alpha": alpha, "sign_decay": sign_decay, "beta": beta}
    return call(sign.add_sign, var, {"m": m}, grad, ABSENT, factors, use_locking)


def apply_power_sign(
    var: Variable,
    m: Variable,
    lr: Tensor,
    logbase: Tensor,
    sign_decay: Tensor,
    beta: Tensor,
    grad: Tensor,
    use_locking: bool = False,
) -> Variable:
    """The rule of `kso.PowerSign`, on a dense gradient.

    Args:
        var: The variable to update.
        m: The running mean of the gradient.
        lr: The learning rate, 0 or more.
        logbase: The natural logarithm of the base.
        sign_decay: The weight of the signs' agreement.
        beta: The decay of `m`.
        grad: The gradient, shaped like `var`.
        use_locking: Concurrent calls lose no update.
    """
    factors = {"lr": lr, "logbase": logbase, "sign_decay": sign_decay, "beta": beta}

    def prepare(logbase: Tensor, sign_decay: Tensor, **_: Tensor) -> dict[str, Tensor]:
        return sign.power_sign_scalars(math.e**logbase, sign_decay)

    return call(sign.power_sign, var, {"m": m}, grad, ABSENT, factors, use_locking, prepare)
