"""The rules that divide by the root of a sum of squared gradients."""

from keras import ops

from keras_sparse_opt.core.tensors import Tensor
from keras_sparse_opt.rules.common import Past, Step, divide_or_zero, soft_threshold
from keras_sparse_opt.rules.declaration import Idle
from keras_sparse_opt.rules.descent import SHRINKING, after_shrinking, shrink, shrinking, strengths


def adagrad(
    weight: Tensor,
    accumulator: Tensor,
    gradient: Tensor,
    learning_rate: Tensor,
    epsilon: Tensor,
    update_slots: bool,
    epsilon_after_root: bool = False,
) -> Step:
    square, options = gradient * gradient, (update_slots, epsilon_after_root)
    return rowwise_adagrad(weight, accumulator, gradient, square, learning_rate, epsilon, *options)


def rowwise_adagrad(
    weight: Tensor,
    accumulator: Tensor,
    gradient: Tensor,
    row_mean: Tensor,
    learning_rate: Tensor,
    epsilon: Tensor,
    update_slots: bool,
    epsilon_after_root: bool = False,
) -> Step:
    if update_slots:
        accumulator = accumulator + row_mean
    root = (
        ops.sqrt(accumulator) + epsilon if epsilon_after_root else ops.sqrt(accumulator + epsilon)
    )
    rate = divide_or_zero(learning_rate, root, epsilon)
    return weight - rate * gradient, accumulator


def proximal_adagrad(
    weight: Tensor,
    accumulator: Tensor,
    gradient: Tensor,
    learning_rate: Tensor,
    l1: Tensor,
    l2: Tensor,
    shrinkage: str,
) -> Step:
    accumulator = accumulator + gradient * gradient
    rate = divide_or_zero(learning_rate, ops.sqrt(accumulator))
    shrink_rate = rate if shrinkage == "adaptive" else learning_rate
    return shrink(weight - rate * gradient, shrink_rate, l1, l2), accumulator


def proximal_adagrad_idle(shrinkage: str, has_l2: bool) -> Idle | str:
    if shrinkage == "constant":
        return Idle(SHRINKING, shrinking, _after_constant_shrinking)
    if has_l2:  # the divisors are a product over the steps, with other factors for each element
        return 'l2 has no closed form with `shrinkage="adaptive"`'
    return Idle(SHRINKING, shrinking, _after_adaptive_shrinking)


def _after_constant_shrinking(weight: Tensor, accumulator: Tensor, past: Past) -> Step:
    return *after_shrinking(weight, past), accumulator


def _after_adaptive_shrinking(weight: Tensor, accumulator: Tensor, past: Past) -> Step:
    threshold = divide_or_zero(past["threshold"], ops.sqrt(accumulator))
    return soft_threshold(weight, threshold), accumulator


def adagrad_da(
    weight: Tensor,
    total: Tensor,
    squares: Tensor,
    gradient: Tensor,
    learning_rate: Tensor,
    l1: Tensor,
    l2: Tensor,
    step: Tensor,
) -> Step:
    total, squares = total + gradient, squares + gradient * gradient
    curvature = l2 * step * learning_rate + ops.sqrt(squares)
    solution = divide_or_zero(-learning_rate * soft_threshold(total, l1 * step), curvature)
    return ops.where(curvature == 0, weight, solution), total, squares


def ftrl(
    weight: Tensor,
    accumulator: Tensor,
    linear: Tensor,
    gradient: Tensor,
    learning_rate: Tensor,
    l1: Tensor,
    l2: Tensor,
    l2_shrinkage: Tensor,
    beta: Tensor,
    power: Tensor,
    inverse_rate: Tensor,
    is_root: bool,
    linear_has_rate: bool = False,
) -> Step:
    """Takes FTRL's step. `power` is minus `learning_rate_power`, and 0.5 if `is_root`."""
    total = accumulator + gradient * gradient
    old = ops.sqrt(accumulator) if is_root else accumulator**power
    new = ops.sqrt(total) if is_root else total**power
    pull = gradient + 2 * l2_shrinkage * weight
    if linear_has_rate:
        linear = linear + learning_rate * pull - (new - old) * weight
        shrunk = soft_threshold(linear, learning_rate * l1)
    else:
        linear = linear + pull - (new - old) * inverse_rate * weight
        shrunk = learning_rate * soft_threshold(linear, l1)
    curvature = new + (beta + 2 * l2 * learning_rate)
    solution = divide_or_zero(-shrunk, curvature)
    # The formula has no value at a zero rate or curvature, so the weight stays.
    return ops.where((curvature == 0) | (learning_rate == 0), weight, solution), total, linear


def ftrl_scalars(
    learning_rate: Tensor,
    learning_rate_power: Tensor,
    l1_regularization_strength: Tensor,
    l2_regularization_strength: Tensor,
    l2_shrinkage_regularization_strength: Tensor,
) -> dict[str, Tensor]:
    return {
        **strengths(l1_regularization_strength, l2_regularization_strength),
        "l2_shrinkage": l2_shrinkage_regularization_strength,
        "power": -learning_rate_power,
        "inverse_rate": divide_or_zero(1.0, learning_rate),
    }
