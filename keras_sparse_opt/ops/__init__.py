"""TensorFlow's training ops, on `keras.Variable`s and on every backend.

Each function takes its op's arguments in the op's order, updates `var` and its state in place, and
returns `var`. The factors are scalars, `indices` is a vector of int32 or int64 into axis 0, `grad`
has one row for each index, and the state is shaped like `var`. With `use_locking=True`, concurrent
calls lose no update.

They differ from the ops where those go wrong: repeated indices are summed first, a bad argument
raises before anything is written, a zero rate or accumulator leaves the weights finite, and 16-bit
variables are computed in float32 and may have float32 state.

Example:

>>> var, accum = keras.Variable([1.0, 1.0]), keras.Variable([0.0, 0.0])
>>> _ = kso.ops.sparse_apply_adagrad(var, accum, 0.1, [3.0, 4.0], [1, 1])
>>> print(var.numpy().round(3), accum.numpy())
[1.  0.9] [ 0. 49.]
"""

import math

from keras_sparse_opt.core import checks
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.ops.call import ABSENT, call
from keras_sparse_opt.rules import adagrad, adam, descent, rms, sign

__all__ = [
    "apply_ada_max",
    "apply_adam",
    "apply_adam_with_amsgrad",
    "apply_add_sign",
    "apply_power_sign",
    "sparse_apply_adadelta",
    "sparse_apply_adagrad",
    "sparse_apply_adagrad_da",
    "sparse_apply_centered_rms_prop",
    "sparse_apply_ftrl",
    "sparse_apply_ftrl_v2",
    "sparse_apply_keras_momentum",
    "sparse_apply_momentum",
    "sparse_apply_proximal_adagrad",
    "sparse_apply_proximal_gradient_descent",
    "sparse_apply_rms_prop",
]


def sparse_apply_keras_momentum(
    var: Variable,
    accum: Variable,
    lr: Tensor,
    grad: Tensor,
    indices: Tensor,
    momentum: Tensor,
    use_locking: bool = False,
    use_nesterov: bool = False,
) -> Variable:
    """The rule of `kso.KerasMomentum`.

    Args:
        var: The variable to update.
        accum: The velocity, which includes the learning rate.
        lr: The learning rate, 0 or more.
        grad: One row of the gradient for each index.
        indices: The row of `var` that each row of `grad` belongs to. Repeats are summed.
        momentum: The share of `accum` that is kept.
        use_locking: Concurrent calls lose no update.
        use_nesterov: Look one step ahead.
    """
    factors = {"lr": lr, "momentum": momentum}
    return call(
        descent.keras_momentum,
        var,
        {"accum": accum},
        grad,
        indices,
        factors,
        use_locking,
        nesterov=use_nesterov,
    )


def sparse_apply_momentum(
    var: Variable,
    accum: Variable,
    lr: Tensor,
    grad: Tensor,
    indices: Tensor,
    momentum: Tensor,
    use_locking: bool = False,
    use_nesterov: bool = False,
) -> Variable:
    """The rule of `kso.Momentum`.

    Args:
        var: The variable to update.
        accum: The decayed sum of gradients.
        lr: The learning rate, 0 or more.
        grad: One row of the gradient for each index.
        indices: The row of `var` that each row of `grad` belongs to. Repeats are summed.
        momentum: The share of `accum` that is kept.
        use_locking: Concurrent calls lose no update.
        use_nesterov: Look one step ahead.
    """
    factors = {"lr": lr, "momentum": momentum}
    return call(
        descent.classical_momentum,
        var,
        {"accum": accum},
        grad,
        indices,
        factors,
        use_locking,
        nesterov=use_nesterov,
    )


def sparse_apply_proximal_gradient_descent(
    var: Variable,
    alpha: Tensor,
    l1: Tensor,
    l2: Tensor,
    grad: Tensor,
    indices: Tensor,
    use_locking: bool = False,
) -> Variable:
    """The rule of `kso.ProximalSGD`.

    Args:
        var: The variable to update.
        alpha: The learning rate, 0 or more.
        l1: The strength of the l1 penalty, 0 or more.
        l2: The strength of the l2 penalty, 0 or more.
        grad: One row of the gradient for each index.
        indices: The row of `var` that each row of `grad` belongs to. Repeats are summed.
        use_locking: Concurrent calls lose no update.
    """
    factors = {"lr": alpha, "l1": l1, "l2": l2}
    return call(descent.proximal_descent, var, {}, grad, indices, factors, use_locking)


def sparse_apply_adagrad(
    var: Variable,
    accum: Variable,
    lr: Tensor,
    grad: Tensor,
    indices: Tensor,
    use_locking: bool = False,
    update_slots: bool = True,
) -> Variable:
    """The rule of `kso.Adagrad`, with no epsilon.

    Args:
        var: The variable to update.
        accum: The sum of squared gradients.
        lr: The learning rate, 0 or more.
        grad: One row of the gradient for each index.
        indices: The row of `var` that each row of `grad` belongs to. Repeats are summed.
        use_locking: Concurrent calls lose no update.
        update_slots: False freezes `accum`. The weights still move.
    """
    factors = {"lr": lr, "epsilon": 0.0}
    return call(
        adagrad.adagrad,
        var,
        {"accum": accum},
        grad,
        indices,
        factors,
        use_locking,
        update_slots=update_slots,
    )


def sparse_apply_proximal_adagrad(
    var: Variable,
    accum: Variable,
    lr: Tensor,
    l1: Tensor,
    l2: Tensor,
    grad: Tensor,
    indices: Tensor,
    use_locking: bool = False,
) -> Variable:
    """The rule of `kso.ProximalAdagrad`, with adaptive shrinkage.

    Args:
        var: The variable to update.
        accum: The sum of squared gradients.
        lr: The learning rate, 0 or more.
        l1: The strength of the l1 penalty, 0 or more.
        l2: The strength of the l2 penalty, 0 or more.
        grad: One row of the gradient for each index.
        indices: The row of `var` that each row of `grad` belongs to. Repeats are summed.
        use_locking: Concurrent calls lose no update.
    """
    factors = {"lr": lr, "l1": l1, "l2": l2}
    return call(
        adagrad.proximal_adagrad,
        var,
        {"accum": accum},
        grad,
        indices,
        factors,
        use_locking,
        shrinkage="adaptive",
    )


def sparse_apply_adagrad_da(
    var: Variable,
    gradient_accumulator: Variable,
    gradient_squared_accumulator: Variable,
    grad: Tensor,
    indices: Tensor,
    lr: Tensor,
    l1: Tensor,
    l2: Tensor,
    global_step: Tensor,
    use_locking: bool = False,
) -> Variable:
    """The rule of `kso.AdagradDA`.

    Args:
        var: The variable to update.
        gradient_accumulator: The sum of the gradients so far.
        gradient_squared_accumulator: The sum of their squares.
        grad: One row of the gradient for each index.
        indices: The row of `var` that each row of `grad` belongs to. Repeats are summed.
        lr: The learning rate, 0 or more.
        l1: The strength of the l1 penalty, 0 or more.
        l2: The strength of the l2 penalty, 0 or more.
        global_step: The number of this step, from 1.
        use_locking: Concurrent calls lose no update.
    """
    state = {
        "gradient_accumulator": gradient_accumulator,
        "gradient_squared_accumulator": gradient_squared_accumulator,
    }
    factors = {"lr": lr, "l1": l1, "l2": l2, "global_step": global_step}
    return call(
        adagrad.adagrad_da,
        var,
        state,
        grad,
        indices,
        factors,
        use_locking,
        lambda global_step, **_: {"step": global_step},
    )


def sparse_apply_ftrl(
    var: Variable,
    accum: Variable,
    linear: Variable,
    grad: Tensor,
    indices: Tensor,
    lr: Tensor,
    l1: Tensor,
    l2: Tensor,
    lr_power: Tensor,
    use_locking: bool = False,
    multiply_linear_by_lr: bool = False,
) -> Variable:
    """`sparse_apply_ftrl_v2` with no `l2_shrinkage`.

    Args:
        var: The variable to update.
        accum: The sum of squared gradients.
        linear: The linear term that the weight is solved from.
        grad: One row of the gradient for each index.
        indices: The row of `var` that each row of `grad` belongs to. Repeats are summed.
        lr: The learning rate, 0 or more.
        l1: The strength of the l1 penalty, 0 or more.
        l2: The strength of the l2 penalty, 0 or more.
        lr_power: The power of `accum` in the step's size, 0 or less. -0.5 is the usual one.
        use_locking: Concurrent calls lose no update.
        multiply_linear_by_lr: `linear` is kept multiplied by the learning rate.
    """
    return sparse_apply_ftrl_v2(
        var,
        accum,
        linear,
        grad,
        indices,
        lr,
        l1,
        l2,
        0.0,
        lr_power,
        use_locking,
        multiply_linear_by_lr,
    )


def sparse_apply_ftrl_v2(
    var: Variable,
    accum: Variable,
    linear: Variable,
    grad: Tensor,
    indices: Tensor,
    lr: Tensor,
    l1: Tensor,
    l2: Tensor,
    l2_shrinkage: Tensor,
    lr_power: Tensor,
    use_locking: bool = False,
    multiply_linear_by_lr: bool = False,
) -> Variable:
    """The rule of `kso.Ftrl`, with no `beta`.

    Args:
        var: The variable to update.
        accum: The sum of squared gradients.
        linear: The linear term that the weight is solved from.
        grad: One row of the gradient for each index.
        indices: The row of `var` that each row of `grad` belongs to. Repeats are summed.
        lr: The learning rate, 0 or more.
        l1: The strength of the l1 penalty, 0 or more.
        l2: The strength of the l2 penalty, 0 or more.
        l2_shrinkage: The strength of a penalty on the weights that are in use, 0 or more.
        lr_power: The power of `accum` in the step's size, 0 or less. -0.5 is the usual one.
        use_locking: Concurrent calls lose no update.
        multiply_linear_by_lr: `linear` is kept multiplied by the learning rate.
    """
    factors = {"lr": lr, "l1": l1, "l2": l2, "l2_shrinkage": l2_shrinkage, "lr_power": lr_power}

    def prepare(
        lr: Tensor, l1: Tensor, l2: Tensor, l2_shrinkage: Tensor, lr_power: Tensor
    ) -> dict[str, Tensor]:
        return {"beta": 0.0, **adagrad.ftrl_scalars(lr, lr_power, l1, l2, l2_shrinkage)}

    return call(
        adagrad.ftrl,
        var,
        {"accum": accum, "linear": linear},
        grad,
        indices,
        factors,
        use_locking,
        prepare,
        is_root=isinstance(lr_power, float) and lr_power == -0.5,
        linear_has_rate=multiply_linear_by_lr,
    )


def sparse_apply_adadelta(
    var: Variable,
    accum: Variable,
    accum_update: Variable,
    lr: Tensor,
    rho: Tensor,
    epsilon: Tensor,
    grad: Tensor,
    indices: Tensor,
    use_locking: bool = False,
) -> Variable:
    """The rule of `kso.Adadelta`.

    Args:
        var: The variable to update.
        accum: The running mean of squared gradients.
        accum_update: The running mean of squared steps.
        lr: The learning rate, 0 or more.
        rho: The decay of the running means.
        epsilon: Added inside both roots.
        grad: One row of the gradient for each index.
        indices: The row of `var` that each row of `grad` belongs to. Repeats are summed.
        use_locking: Concurrent calls lose no update.
    """
    state = {"accum": accum, "accum_update": accum_update}
    factors = {"lr": lr, "rho": rho, "epsilon": epsilon}
    return call(rms.adadelta, var, state, grad, indices, factors, use_locking)


def sparse_apply_rms_prop(
    var: Variable,
    ms: Variable,
    mom: Variable,
    lr: Tensor,
    rho: Tensor,
    momentum: Tensor,
    epsilon: Tensor,
    grad: Tensor,
    indices: Tensor,
    use_locking: bool = False,
) -> Variable:
    """The rule of `kso.RMSprop`.

    Args:
        var: The variable to update.
        ms: The running mean of squared gradients.
        mom: The last step.
        lr: The learning rate, 0 or more.
        rho: The decay of the running means.
        momentum: The share of the last step that is kept.
        epsilon: Added inside the root.
        grad: One row of the gradient for each index.
        indices: The row of `var` that each row of `grad` belongs to. Repeats are summed.
        use_locking: Concurrent calls lose no update.
    """
    return sparse_apply_centered_rms_prop(
        var, ABSENT, ms, mom, lr, rho, momentum, epsilon, grad, indices, use_locking
    )


def sparse_apply_centered_rms_prop(
    var: Variable,
    mg: Variable,
    ms: Variable,
    mom: Variable,
    lr: Tensor,
    rho: Tensor,
    momentum: Tensor,
    epsilon: Tensor,
    grad: Tensor,
    indices: Tensor,
    use_locking: bool = False,
) -> Variable:
    """The rule of `kso.RMSprop(centered=True)`.

    Args:
        var: The variable to update.
        mg: The running mean of the gradient.
        ms: The running mean of squared gradients.
        mom: The last step.
        lr: The learning rate, 0 or more.
        rho: The decay of the running means.
        momentum: The share of the last step that is kept.
        epsilon: Added inside the root.
        grad: One row of the gradient for each index.
        indices: The row of `var` that each row of `grad` belongs to. Repeats are summed.
        use_locking: Concurrent calls lose no update.
    """
    state = {"ms": ms, "mom": mom, "mg": mg}
    factors = {"lr": lr, "rho": rho, "momentum": momentum, "epsilon": epsilon}
    return call(rms.rmsprop, var, state, grad, indices, factors, use_locking)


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


def apply_adam(
    var: Variable,
    m: Variable,
    v: Variable,
    beta1_power: Tensor,
    beta2_power: Tensor,
    lr: Tensor,
    beta1: Tensor,
    beta2: Tensor,
    epsilon: Tensor,
    grad: Tensor,
    use_locking: bool = False,
    use_nesterov: bool = False,
) -> Variable:
    """The rule of `kso.Adam`, on a dense gradient.

    Args:
        var: The variable to update.
        m: The running mean of the gradient.
        v: The running mean of squared gradients.
        beta1_power: `beta1` to the power of this step's number, so below 1.
        beta2_power: The same for `beta2`.
        lr: The learning rate, 0 or more.
        beta1: The decay of `m`.
        beta2: The decay of `v`.
        epsilon: Added outside the root.
        grad: The gradient, shaped like `var`.
        use_locking: Concurrent calls lose no update.
        use_nesterov: Look one step ahead.
    """
    state = {"m": m, "v": v, "vhat": ABSENT}
    factors = {
        "beta1_power": beta1_power,
        "beta2_power": beta2_power,
        "lr": lr,
        "beta1": beta1,
        "beta2": beta2,
        "epsilon": epsilon,
    }
    return call(
        adam.adam,
        var,
        state,
        grad,
        ABSENT,
        factors,
        use_locking,
        _adam_scalars,
        nesterov=use_nesterov,
    )


def apply_adam_with_amsgrad(
    var: Variable,
    m: Variable,
    v: Variable,
    vhat: Variable,
    beta1_power: Tensor,
    beta2_power: Tensor,
    lr: Tensor,
    beta1: Tensor,
    beta2: Tensor,
    epsilon: Tensor,
    grad: Tensor,
    use_locking: bool = False,
) -> Variable:
    """The rule of `kso.Adam(amsgrad=True)`, on a dense gradient.

    Args:
        var: The variable to update.
        m: The running mean of the gradient.
        v: The running mean of squared gradients.
        vhat: The largest `v` so far.
        beta1_power: `beta1` to the power of this step's number, so below 1.
        beta2_power: The same for `beta2`.
        lr: The learning rate, 0 or more.
        beta1: The decay of `m`.
        beta2: The decay of `v`.
        epsilon: Added outside the root.
        grad: The gradient, shaped like `var`.
        use_locking: Concurrent calls lose no update.
    """
    state = {"m": m, "v": v, "vhat": vhat}
    factors = {
        "beta1_power": beta1_power,
        "beta2_power": beta2_power,
        "lr": lr,
        "beta1": beta1,
        "beta2": beta2,
        "epsilon": epsilon,
    }
    return call(
        adam.adam, var, state, grad, ABSENT, factors, use_locking, _adam_scalars, nesterov=False
    )


def apply_ada_max(
    var: Variable,
    m: Variable,
    v: Variable,
    beta1_power: Tensor,
    lr: Tensor,
    beta1: Tensor,
    beta2: Tensor,
    epsilon: Tensor,
    grad: Tensor,
    use_locking: bool = False,
) -> Variable:
    """The rule of `kso.Adamax`, on a dense gradient.

    Args:
        var: The variable to update.
        m: The running mean of the gradient.
        v: The decayed maximum of the gradient's size.
        beta1_power: `beta1` to the power of this step's number, so below 1.
        lr: The learning rate, 0 or more.
        beta1: The decay of `m`.
        beta2: The decay of `v`.
        epsilon: Added to `v`.
        grad: The gradient, shaped like `var`.
        use_locking: Concurrent calls lose no update.
    """
    factors = {
        "beta1_power": beta1_power,
        "lr": lr,
        "beta1": beta1,
        "beta2": beta2,
        "epsilon": epsilon,
    }
    return call(
        adam.adamax, var, {"m": m, "v": v}, grad, ABSENT, factors, use_locking, _adam_scalars
    )


def _adam_scalars(
    lr: Tensor,
    beta1: Tensor,
    beta2: Tensor,
    beta1_power: Tensor,
    beta2_power: Tensor = 0.0,
    **_: Tensor,
) -> dict[str, Tensor]:
    for name, power in (("beta1_power", beta1_power), ("beta2_power", beta2_power)):
        if isinstance(power, float):
            checks.below_one(name, power)
    rate = adam.corrected_rate(lr, beta1_power, beta2_power)
    return {"rate": rate, "beta_1": beta1, "beta_2": beta2}
