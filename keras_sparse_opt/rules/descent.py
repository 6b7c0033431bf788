"""Gradient descent, plain, with momentum and with proximal shrinkage."""

from keras_sparse_opt.core.tensors import Tensor
from keras_sparse_opt.rules.common import Step, soft_threshold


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


def proximal_descent(
    weight: Tensor, gradient: Tensor, learning_rate: Tensor, l1: Tensor, l2: Tensor
) -> Step:
    return (shrink(weight - learning_rate * gradient, learning_rate, l1, l2),)


def shrink(weight: Tensor, rate: Tensor, l1: Tensor, l2: Tensor) -> Tensor:
    return soft_threshold(weight, rate * l1) / (1 + rate * l2)


def strengths(
    l1_regularization_strength: float, l2_regularization_strength: float
) -> dict[str, float]:
    """Short names for the arguments of the regularised optimizers."""
    return {"l1": l1_regularization_strength, "l2": l2_regularization_strength}
