"""Gradient descent, plain, with momentum and with proximal shrinkage."""

from keras_sparse_opt.core.tensors import Tensor
from keras_sparse_opt.rules.common import Past, Step, soft_threshold
from keras_sparse_opt.rules.declaration import Idle

GLIDE = {"left": 1.0, "distance": 0.0}


def gradient_descent(weight: Tensor, gradient: Tensor, learning_rate: Tensor) -> Step:
    return (weight - learning_rate * gradient,)


def keras_momentum(
    weight: Tensor,
    velocity: Tensor,
    gradient: Tensor,
    learning_rate: Tensor,
    momentum: Tensor,
    nesterov: bool,
) -> Step:
    velocity = momentum * velocity - learning_rate * gradient
    change = momentum * velocity - learning_rate * gradient if nesterov else velocity
    return weight + change, velocity


def glide(past: Past, kept: Tensor, momentum: Tensor, gain: Tensor) -> Past:
    """An idle step in which the velocity fades, and `gain` times it is added to the weight."""
    left = past["left"] * momentum
    return {"left": left, "distance": past["distance"] * kept + gain * left}


def after_gliding(weight: Tensor, velocity: Tensor, past: Past) -> Step:
    return weight + past["distance"] * velocity, past["left"] * velocity


def _keras_glide(past: Past, kept: Tensor, momentum: Tensor, nesterov: bool) -> Past:
    return glide(past, kept, momentum, momentum if nesterov else 1.0)


KERAS_MOMENTUM_IDLE = Idle(GLIDE, _keras_glide, after_gliding, is_linear=True)


def classical_momentum(
    weight: Tensor,
    total: Tensor,
    gradient: Tensor,
    learning_rate: Tensor,
    momentum: Tensor,
    nesterov: bool,
) -> Step:
    total = momentum * total + gradient
    direction = gradient + momentum * total if nesterov else total
    return weight - learning_rate * direction, total


def _classical_glide(
    past: Past, kept: Tensor, learning_rate: Tensor, momentum: Tensor, nesterov: bool
) -> Past:
    return glide(past, kept, momentum, -learning_rate * (momentum if nesterov else 1.0))


CLASSICAL_MOMENTUM_IDLE = Idle(GLIDE, _classical_glide, after_gliding, is_linear=True)


def proximal_descent(
    weight: Tensor, gradient: Tensor, learning_rate: Tensor, l1: Tensor, l2: Tensor
) -> Step:
    return (shrink(weight - learning_rate * gradient, learning_rate, l1, l2),)


def shrink(weight: Tensor, rate: Tensor, l1: Tensor, l2: Tensor) -> Tensor:
    return soft_threshold(weight, rate * l1) / (1 + rate * l2)


SHRINKING = {"left": 1.0, "threshold": 0.0}


def shrinking(past: Past, kept: Tensor, learning_rate: Tensor, l1: Tensor, l2: Tensor) -> Past:
    """Sums up a run of `shrink`s as one scaling, and then one soft threshold."""
    divisor = 1 + learning_rate * l2
    threshold = past["threshold"] * abs(kept) + learning_rate * l1
    return {"left": past["left"] / divisor, "threshold": threshold / divisor}


def after_shrinking(weight: Tensor, past: Past) -> Step:
    return (soft_threshold(weight * past["left"], past["threshold"]),)


PROXIMAL_DESCENT_IDLE = Idle(SHRINKING, shrinking, after_shrinking)


def strengths(
    l1_regularization_strength: float, l2_regularization_strength: float
) -> dict[str, float]:
    """Short names for the arguments of the regularised optimizers."""
    return {"l1": l1_regularization_strength, "l2": l2_regularization_strength}
