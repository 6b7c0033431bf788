"""The ops of gradient descent, with momentum or a proximal step."""

from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.ops.call import call
from keras_sparse_opt.rules import descent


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
