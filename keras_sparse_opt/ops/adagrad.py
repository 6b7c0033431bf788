"""The ops of Adagrad and its relatives."""

from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.ops.call import call
from keras_sparse_opt.rules import adagrad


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
    return sparse_apply_adagrad_v2(var, accum, lr, 0.0, grad, indices, use_locking, update_slots)


def sparse_apply_adagrad_v2(
    var: Variable,
    accum: Variable,
    lr: Tensor,
    epsilon: Tensor,
    grad: Tensor,
    indices: Tensor,
    use_locking: bool = False,
    update_slots: bool = True,
) -> Variable:
    """The rule of `kso.Adagrad`, but with its epsilon outside the root.

    Args:
        var: The variable to update.
        accum: The sum of squared gradients.
        lr: The learning rate, 0 or more.
        epsilon: Added to the root of `accum`.
        grad: One row of the gradient for each index.
        indices: The row of `var` that each row of `grad` belongs to. Repeats are summed.
        use_locking: Concurrent calls lose no update.
        update_slots: False freezes `accum`. The weights still move.
    """
    factors = {"lr": lr, "epsilon": epsilon}
    return call(
        adagrad.adagrad,
        var,
        {"accum": accum},
        grad,
        indices,
        factors,
        use_locking,
        update_slots=update_slots,
        epsilon_after_root=True,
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
