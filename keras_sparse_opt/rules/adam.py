"""Adam and its relatives."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from keras import ops

from keras_sparse_opt.core.tensors import Tensor
from keras_sparse_opt.rules import quotients
from keras_sparse_opt.rules.common import Past, Step, blend, divide_or_zero
from keras_sparse_opt.rules.declaration import Idle
from keras_sparse_opt.rules.quotients import Grid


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


def muons_adam(
    weight: Tensor,
    m: Tensor,
    v: Tensor,
    v_max: None,
    gradient: Tensor,
    rate: Tensor,
    beta_1: Tensor,
    beta_2: Tensor,
    epsilon: Tensor,
) -> Step:
    """`adam` without its `nesterov`, as Keras's `Muon` has another argument of that name."""
    return adam(weight, m, v, v_max, gradient, rate, beta_1, beta_2, epsilon)


def muons_scalars(
    learning_rate: Tensor,
    step: Tensor,
    adam_lr_ratio: Tensor,
    adam_beta_1: Tensor,
    adam_beta_2: Tensor,
    adam_weight_decay: Tensor,
) -> dict[str, Tensor]:
    decay = 0.0 if adam_weight_decay is None else adam_weight_decay
    rate = adam_scalars(learning_rate * adam_lr_ratio, step, adam_beta_1, adam_beta_2)
    return {**rate, "beta_1": adam_beta_1, "beta_2": adam_beta_2, "weight_decay": decay}


def _idle(grid: Grid | str, advance: Callable[..., Past], catch_up: Callable[..., Step]) -> Any:
    if isinstance(grid, str):
        return grid
    start = {"m left": 1.0, "v left": 1.0, **grid.start}
    return Idle(start, partial(advance, grid), partial(catch_up, grid), is_linear=True)


def _faded(past: Past, beta_1: Tensor, beta_2: Tensor) -> Past:
    return {"m left": past["m left"] * beta_1, "v left": past["v left"] * beta_2}


def adam_idle(beta_1: Any, beta_2: Any, epsilon: Any, amsgrad: bool) -> Idle | str:
    grid = quotients.grid_for(_root_factors, beta_1, 1.0 if amsgrad else beta_2, epsilon)
    return _idle(grid, _adam_advance, _adam_catch_up)


def _root_factors(beta_2: float, steps: np.ndarray) -> np.ndarray:
    return beta_2 ** (steps / 2)


def _adam_advance(
    grid: Grid,
    past: Past,
    kept: Tensor,
    rate: Tensor,
    beta_1: Tensor,
    beta_2: Tensor,
    epsilon: Tensor,
    amsgrad: bool,
) -> Past:
    new = _faded(past, beta_1, beta_2)
    factor = ops.ones_like(new["v left"]) if amsgrad else ops.sqrt(new["v left"])
    return {**new, **quotients.advance(grid, past, kept, rate * new["m left"], factor, epsilon)}


def _adam_catch_up(
    grid: Grid, weight: Tensor, m: Tensor, v: Tensor, v_max: Tensor | None, past: Past
) -> Step:
    moved = quotients.distance(grid, past, m, ops.sqrt(v if v_max is None else v_max))
    return weight - moved, m * past["m left"], v * past["v left"], v_max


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


def adamax_idle(beta_1: Any, beta_2: Any, epsilon: Any) -> Idle | str:
    grid = quotients.grid_for(np.power, beta_1, beta_2, epsilon)
    return _idle(grid, _adamax_advance, _adamax_catch_up)


def _adamax_advance(
    grid: Grid,
    past: Past,
    kept: Tensor,
    rate: Tensor,
    beta_1: Tensor,
    beta_2: Tensor,
    epsilon: Tensor,
) -> Past:
    new = _faded(past, beta_1, beta_2)
    push = rate * new["m left"]
    return {**new, **quotients.advance(grid, past, kept, push, new["v left"], epsilon)}


def _adamax_catch_up(grid: Grid, weight: Tensor, m: Tensor, norm: Tensor, past: Past) -> Step:
    moved = quotients.distance(grid, past, m, norm)
    return weight - moved, m * past["m left"], norm * past["v left"]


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


def nadam_idle(beta_1: Any, beta_2: Any, epsilon: Any) -> Idle | str:
    grid = quotients.grid_for(_nadam_factors, beta_1, beta_2, epsilon)
    return _idle(grid, _nadam_advance, _nadam_catch_up)


def _nadam_factors(beta_2: float, steps: np.ndarray) -> np.ndarray:
    """Returns the factors for a row last used late in training, and for one last used at step 1."""
    late = _root_factors(beta_2, steps)
    return np.stack([late, late / np.sqrt(1 - beta_2 ** (steps + 1))])


def _nadam_advance(
    grid: Grid,
    past: Past,
    kept: Tensor,
    m_rate: Tensor,
    v_scale: Tensor,
    beta_1: Tensor,
    beta_2: Tensor,
    epsilon: Tensor,
) -> Past:
    new = _faded(past, beta_1, beta_2)
    push, factor = m_rate * new["m left"], ops.sqrt(new["v left"] * v_scale)
    return {**new, **quotients.advance(grid, past, kept, push, factor, epsilon)}


def _nadam_catch_up(grid: Grid, weight: Tensor, m: Tensor, v: Tensor, past: Past) -> Step:
    return _adam_catch_up(grid, weight, m, v, None, past)[:3]
