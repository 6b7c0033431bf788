"""The ops of the rules that divide by a root mean square."""

from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.ops.call import ABSENT, call
from keras_sparse_opt.rules import rms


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
