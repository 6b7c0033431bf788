"""The rules that act on the sign of a running mean of the gradient."""

import math

from keras import ops

from keras_sparse_opt.core.tensors import Tensor
from keras_sparse_opt.rules.common import Past, Step, blend
from keras_sparse_opt.rules.declaration import Idle

_LEAST_NORMAL = {"float32": 2.0**-126, "float64": 2.0**-1022}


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
    """Takes PowerSign's step. `gain` is base**sign_decay, so no element needs a power."""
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


def _lion_advance(
    past: Past, kept: Tensor, learning_rate: Tensor, beta_1: Tensor, beta_2: Tensor
) -> Past:
    """An idle row goes on at full speed for as long as its mean is `alive`, or not exactly zero."""
    step = learning_rate * ops.sign(past["alive"] * beta_1)
    return {
        "left": past["left"] * beta_2,
        "alive": ops.sign(past["alive"] * beta_2),
        "distance": past["distance"] * kept + step,
    }


def _lion_catch_up(weight: Tensor, m: Tensor, past: Past) -> Step:
    direction, size = ops.sign(m), ops.abs(m)
    # Where denormal numbers are kept, the mean sticks at the least of them and never gets to zero.
    least = ops.minimum(size, 1e-30) * past["alive"]
    return weight - past["distance"] * direction, direction * ops.maximum(
        size * past["left"], least
    )


LION_IDLE = Idle(
    {"left": 1.0, "alive": 1.0, "distance": 0.0}, _lion_advance, _lion_catch_up, is_linear=True
)


def _underflowing_advance(
    past: Past, kept: Tensor, learning_rate: Tensor, beta_1: Tensor, beta_2: Tensor
) -> Past:
    """Records an idle step of Lion in logarithms, which a long gap doesn't take to zero."""
    one = ops.ones_like(past["alive"])
    new = dict(_lion_advance({**past, "left": one}, kept, learning_rate, beta_1, beta_2))
    log_left = past["log left"] + ops.log(ops.maximum(new.pop("left"), 1e-30))
    return {**new, "log left": log_left, "log beta_1": ops.log(ops.maximum(one * beta_1, 1e-30))}


def _underflowing_catch_up(weight: Tensor, m: Tensor, past: Past) -> Step:
    """An element stops once beta_1 times its mean underflows. That is exact at a steady rate."""
    least = _LEAST_NORMAL["float64" if "float64" in str(m.dtype) else "float32"]
    room = ops.log(ops.maximum(ops.abs(m), least)) + past["log beta_1"] - math.log(least)
    fall = -past["log left"]
    share = ops.where(room >= fall, 1.0, ops.maximum(room, 0.0) / ops.maximum(fall, 1e-30))
    half = ops.exp(past["log left"] / 2)  # the whole factor may underflow where the mean doesn't
    return weight - past["distance"] * share * ops.sign(m), m * half * half * past["alive"]


LION_IDLE_UNTIL_UNDERFLOW = Idle(
    {"log left": 0.0, "log beta_1": 0.0, "alive": 1.0, "distance": 0.0},
    _underflowing_advance,
    _underflowing_catch_up,
    is_linear=True,
)
