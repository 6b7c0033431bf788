"""The rules that act on the sign of a running mean of the gradient."""

from keras import ops

from keras_sparse_opt.core.tensors import Tensor
from keras_sparse_opt.rules.common import Step, blend


def add_sign(
    weight: Tensor,
    m: Tensor,
    gradient: Tensor,
    learning_rate: Tensor,
    alpha: Tensor,
    sign_decay: Tensor,
    beta: Tensor,
) -> Step:
    m = blend(m, gradient, beta)
    agreement = ops.sign(gradient) * ops.sign(m)
    return weight - learning_rate * (alpha + sign_decay * agreement) * gradient, m


def power_sign(
    weight: Tensor, m: Tensor, gradient: Tensor, learning_rate: Tensor, gain: Tensor, beta: Tensor
) -> Step:
    """`gain` is base**sign_decay. Agreement is 1, 0 or -1, so no element needs a power."""
    m = blend(m, gradient, beta)
    agreement = ops.sign(gradient) * ops.sign(m)
    change = learning_rate * gradient
    change = ops.where(
        agreement > 0, change * gain, ops.where(agreement < 0, change * (1 / gain), change)
    )
    return weight - change, m


def power_sign_scalars(base: Tensor, sign_decay: Tensor) -> dict[str, Tensor]:
    return {"gain": base**sign_decay}


def lion(
    weight: Tensor,
    m: Tensor,
    gradient: Tensor,
    learning_rate: Tensor,
    beta_1: Tensor,
    beta_2: Tensor,
) -> Step:
    direction = ops.sign(blend(m, gradient, beta_1))
    return weight - learning_rate * direction, blend(m, gradient, beta_2)
