"""The dense twins of the sparse ops. Each has their arguments, but for `indices`."""

from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.ops import adagrad, descent, rms
from keras_sparse_opt.ops.call import ABSENT, call
from keras_sparse_opt.rules.descent import gradient_descent


def apply_gradient_descent(
    var: Variable, alpha: Tensor, delta: Tensor, use_locking: bool = False
) -> Variable:
    """The rule of `kso.SGD`.

    Args:
        var: The variable to update.
        alpha: The learning rate, 0 or more.
        delta: The gradient, shaped like `var`.
        use_locking: Concurrent calls lose no update.
    """
    return call(gradient_descent, var, {}, delta, ABSENT, {"lr": alpha}, use_locking)


def apply_keras_momentum(
    var: Variable,
    accum: Variable,
    lr: Tensor,
    grad: Tensor,
    momentum: Tensor,
    use_locking: bool = False,
    use_nesterov: bool = False,
) -> Variable:
    """`sparse_apply_keras_momentum` on every row, with `grad` shaped like `var`."""
    return descent.sparse_apply_keras_momentum(
        var, accum, lr, grad, ABSENT, momentum, use_locking, use_nesterov
    )


def apply_momentum(
    var: Variable,
    accum: Variable,
    lr: Tensor,
    grad: Tensor,
    momentum: Tensor,
    use_locking: bool = False,
    use_nesterov: bool = False,
) -> Variable:
    """`sparse_apply_momentum` on every row, with `grad` shaped like `var`."""
    return descent.sparse_apply_momentum(
        var, accum, lr, grad, ABSENT, momentum, use_locking, use_nesterov
    )


def apply_proximal_gradient_descent(
    var: Variable, alpha: Tensor, l1: Tensor, l2: Tensor, delta: Tensor, use_locking: bool = False
) -> Variable:
    """`sparse_apply_proximal_gradient_descent` on every row, with `delta` shaped like `var`."""
    return descent.sparse_apply_proximal_gradient_descent(
        var, alpha, l1, l2, delta, ABSENT, use_locking
    )


def apply_adagrad(
    var: Variable,
    accum: Variable,
    lr: Tensor,
    grad: Tensor,
    use_locking: bool = False,
    update_slots: bool = True,
) -> Variable:
    """`sparse_apply_adagrad` on every row, with `grad` shaped like `var`."""
    return adagrad.sparse_apply_adagrad(var, accum, lr, grad, ABSENT, use_locking, update_slots)


def apply_adagrad_v2(
    var: Variable,
    accum: Variable,
    lr: Tensor,
    epsilon: Tensor,
    grad: Tensor,
    use_locking: bool = False,
    update_slots: bool = True,
) -> Variable:
    """`sparse_apply_adagrad_v2` on every row, with `grad` shaped like `var`."""
    return adagrad.sparse_apply_adagrad_v2(
        var, accum, lr, epsilon, grad, ABSENT, use_locking, update_slots
    )


def apply_proximal_adagrad(
    var: Variable,
    accum: Variable,
    lr: Tensor,
    l1: Tensor,
    l2: Tensor,
    grad: Tensor,
    use_locking: bool = False,
) -> Variable:
    """`sparse_apply_proximal_adagrad` on every row, with `grad` shaped like `var`."""
    return adagrad.sparse_apply_proximal_adagrad(var, accum, lr, l1, l2, grad, ABSENT, use_locking)


def apply_adagrad_da(
    var: Variable,
    gradient_accumulator: Variable,
    gradient_squared_accumulator: Variable,
    grad: Tensor,
    lr: Tensor,
    l1: Tensor,
    l2: Tensor,
    global_step: Tensor,
    use_locking: bool = False,
) -> Variable:
    """`sparse_apply_adagrad_da` on every row, with `grad` shaped like `var`."""
    return adagrad.sparse_apply_adagrad_da(
        var,
        gradient_accumulator,
        gradient_squared_accumulator,
        grad,
        ABSENT,
        lr,
        l1,
        l2,
        global_step,
        use_locking,
    )


def apply_ftrl(
    var: Variable,
    accum: Variable,
    linear: Variable,
    grad: Tensor,
    lr: Tensor,
    l1: Tensor,
    l2: Tensor,
    lr_power: Tensor,
    use_locking: bool = False,
    multiply_linear_by_lr: bool = False,
) -> Variable:
    """`sparse_apply_ftrl` on every row, with `grad` shaped like `var`."""
    return adagrad.sparse_apply_ftrl(
        var, accum, linear, grad, ABSENT, lr, l1, l2, lr_power, use_locking, multiply_linear_by_lr
    )


def apply_ftrl_v2(
    var: Variable,
    accum: Variable,
    linear: Variable,
    grad: Tensor,
    lr: Tensor,
    l1: Tensor,
    l2: Tensor,
    l2_shrinkage: Tensor,
    lr_power: Tensor,
    use_locking: bool = False,
    multiply_linear_by_lr: bool = False,
) -> Variable:
    """`sparse_apply_ftrl_v2` on every row, with `grad` shaped like `var`."""
    return adagrad.sparse_apply_ftrl_v2(
        var,
        accum,
        linear,
        grad,
        ABSENT,
        lr,
        l1,
        l2,
        l2_shrinkage,
        lr_power,
        use_locking,
        multiply_linear_by_lr,
    )


def apply_adadelta(
    var: Variable,
    accum: Variable,
    accum_update: Variable,
    lr: Tensor,
    rho: Tensor,
    epsilon: Tensor,
    grad: Tensor,
    use_locking: bool = False,
) -> Variable:
    """`sparse_apply_adadelta` on every row, with `grad` shaped like `var`."""
    return rms.sparse_apply_adadelta(
        var, accum, accum_update, lr, rho, epsilon, grad, ABSENT, use_locking
    )


def apply_rms_prop(
    var: Variable,
    ms: Variable,
    mom: Variable,
    lr: Tensor,
    rho: Tensor,
    momentum: Tensor,
    epsilon: Tensor,
    grad: Tensor,
    use_locking: bool = False,
) -> Variable:
    """`sparse_apply_rms_prop` on every row, with `grad` shaped like `var`."""
    return rms.sparse_apply_rms_prop(
        var, ms, mom, lr, rho, momentum, epsilon, grad, ABSENT, use_locking
    )


def apply_centered_rms_prop(
    var: Variable,
    mg: Variable,
    ms: Variable,
    mom: Variable,
    lr: Tensor,
    rho: Tensor,
    momentum: Tensor,
    epsilon: Tensor,
    grad: Tensor,
    use_locking: bool = False,
) -> Variable:
    """`sparse_apply_centered_rms_prop` on every row, with `grad` shaped like `var`."""
    return rms.sparse_apply_centered_rms_prop(
        var, mg, ms, mom, lr, rho, momentum, epsilon, grad, ABSENT, use_locking
    )
