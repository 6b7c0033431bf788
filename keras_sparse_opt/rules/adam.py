"""Adam and its relatives."""

from keras import ops

from keras_sparse_opt.core.tensors import Tensor
from keras_sparse_opt.rules.common import Step, blend, divide_or_zero


def adam(
    weight: Tensor,
    m: Tensor,
    v: Tensor,
    v_max: Tensor | None,
    gradient: Tensor,
    rate: Tensor,
    beta_1: Tensor,
    beta_2: Tensor,
    epsilon: Tensor,
    nesterov: bool = False,
) -> Step:
    """Is AMSGrad if there is a `v_max`."""
    square = gradient * gradient
    return rowwise_adam(
        weight, m, v, v_max, gradient, square, rate, beta_1, beta_2, epsilon, nesterov
    )


def rowwise_adam(
    weight: Tensor,
    m: Tensor,
    v: Tensor,
    v_max: Tensor | None,
    gradient: Tensor,
    row_mean: Tensor,
    rate: Tensor,
    beta_1: Tensor,
    beta_2: Tensor,
    epsilon: Tensor,
    nesterov: bool = False,
) -> Step:
    m, v = blend(m, gradient, beta_1), blend(v, row_mean, beta_2)
    if v_max is not None:
        v_max = ops.maximum(v_max, v)
    direction = blend(m, gradient, beta_1) if nesterov else m
    scale = ops.sqrt(v if v_max is None else v_max) + epsilon
    return weight - divide_or_zero(rate, scale, epsilon) * direction, m, v, v_max


def corrected_rate(learning_rate: Tensor, beta_1_power: Tensor, beta_2_power: Tensor) -> Tensor:
    return learning_rate * (1 - beta_2_power) ** 0.5 / (1 - beta_1_power)


def adam_scalars(
    learning_rate: Tensor, step: Tensor, beta_1: Tensor, beta_2: Tensor
) -> dict[str, Tensor]:
    return {"rate": corrected_rate(learning_rate, beta_1**step, beta_2**step)}


def adamax(
    weight: Tensor,
    m: Tensor,
    norm: Tensor,
    gradient: Tensor,
    rate: Tensor,
    beta_1: Tensor,
    beta_2: Tensor,
    epsilon: Tensor,
) -> Step:
    m, norm = blend(m, gradient, beta_1), ops.maximum(beta_2 * norm, ops.abs(gradient))
    return weight - divide_or_zero(rate * m, norm + epsilon, epsilon), m, norm


def adamax_scalars(learning_rate: Tensor, step: Tensor, beta_1: Tensor) -> dict[str, Tensor]:
    return {"rate": corrected_rate(learning_rate, beta_1**step, 0.0)}


def nadam(
    weight: Tensor,
    m: Tensor,
    v: Tensor,
    gradient: Tensor,
    m_rate: Tensor,
    gradient_rate: Tensor,
    v_scale: Tensor,
    beta_1: Tensor,
    beta_2: Tensor,
    epsilon: Tensor,
) -> Step:
    m, v = blend(m, gradient, beta_1), blend(v, gradient * gradient, beta_2)
    change = m_rate * m + gradient_rate * gradient
    return weight - divide_or_zero(change, ops.sqrt(v * v_scale) + epsilon, epsilon), m, v


def nadam_scalars(
    learning_rate: Tensor, step: Tensor, beta_1: Tensor, beta_2: Tensor, u_product: Tensor
) -> dict[str, Tensor]:
    u, next_u = (beta_1 * (1 - 0.5 * 0.96**t) for t in (step, step + 1))
    u_product = u_product * u
    return {
        "u_product": u_product,
        "m_rate": learning_rate * next_u / (1 - u_product * next_u),
        "gradient_rate": learning_rate * (1 - u) / (1 - u_product),
        "v_scale": 1 / (1 - beta_2**step),
    }
