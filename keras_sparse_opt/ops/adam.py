"""The ops of Adam and its relatives."""

from keras_sparse_opt.core import checks
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.ops.call import ABSENT, call
from keras_sparse_opt.rules import adam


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
