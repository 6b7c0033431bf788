"""The rules that divide by the root of a running mean of squared gradients."""

from keras import ops

from keras_sparse_opt.core.tensors import Tensor
from keras_sparse_opt.rules.common import Past, Step, blend, divide_or_zero
from keras_sparse_opt.rules.declaration import Idle
from keras_sparse_opt.rules.descent import GLIDE, after_gliding, glide


def adadelta(
    weight: Tensor,
    squares: Tensor,
    updates: Tensor,
    gradient: Tensor,
    learning_rate: Tensor,
    rho: Tensor,
    epsilon: Tensor,
) -> Step:
    squares = blend(squares, gradient * gradient, rho)
    delta = gradient * divide_or_zero(
        ops.sqrt(updates + epsilon), ops.sqrt(squares + epsilon), epsilon
    )
    return weight - learning_rate * delta, squares, blend(updates, delta * delta, rho)


def rmsprop(
    weight: Tensor,
    squares: Tensor,
    velocity: Tensor | None,
    mean: Tensor | None,
    gradient: Tensor,
    learning_rate: Tensor,
    rho: Tensor,
    momentum: Tensor,
    epsilon: Tensor,
) -> Step:
    """Has momentum if there is a `velocity`, and is centered if there is a `mean`."""
    squares = variance = blend(squares, gradient * gradient, rho)
    if mean is not None:
        mean = blend(mean, gradient, rho)
        # Rounding can take the difference below zero when the gradient is steady.
        variance = ops.maximum(squares - mean * mean, 0.0)
    change = divide_or_zero(learning_rate * gradient, ops.sqrt(variance + epsilon), epsilon)
    if velocity is not None:
        velocity = change = momentum * velocity + change
    return weight - change, squares, velocity, mean


def _rmsprop_advance(past: Past, kept: Tensor, rho: Tensor, momentum: Tensor) -> Past:
    return {**glide(past, kept, momentum, -1.0), "means left": past["means left"] * rho}


def _rmsprop_catch_up(
    weight: Tensor, squares: Tensor, velocity: Tensor, mean: Tensor | None, past: Past
) -> Step:
    weight, velocity = after_gliding(weight, velocity, past)
    left = past["means left"]
    return weight, squares * left, velocity, None if mean is None else mean * left


RMSPROP_MOMENTUM_IDLE = Idle(
    {**GLIDE, "means left": 1.0}, _rmsprop_advance, _rmsprop_catch_up, is_linear=True
)
