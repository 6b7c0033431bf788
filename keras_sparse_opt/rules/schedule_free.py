"""Keras's `ScheduleFreeAdamW`. The weight y is drawn to a sequence z, which takes the steps."""

from keras import ops

from keras_sparse_opt.core.tensors import Tensor
from keras_sparse_opt.rules.common import Past, Step, blend, divide_or_zero
from keras_sparse_opt.rules.declaration import Idle


def schedule_free(
    weight: Tensor,
    z: Tensor,
    v: Tensor,
    gradient: Tensor,
    rate: Tensor,
    share: Tensor,
    lead: Tensor,
    v_scale: Tensor,
    beta_2: Tensor,
    epsilon: Tensor,
) -> Step:
    v = blend(v, gradient * gradient, beta_2)
    change = divide_or_zero(rate * gradient, ops.sqrt(v * v_scale) + epsilon, epsilon)
    return weight + share * (z - change - weight) - lead * change, z - change, v


def scalars(
    leads: bool,
    learning_rate: Tensor,
    step: Tensor,
    beta_1: Tensor,
    beta_2: Tensor,
    warmup_steps: float,
) -> dict[str, Tensor]:
    """If the weight `leads`, it takes a share of z's step at once, as the paper has it."""
    warmth = ops.minimum(step / warmup_steps, 1.0) if warmup_steps > 0 else 1.0
    return {
        "rate": learning_rate * warmth,
        "share": 1 / step,
        "lead": (1 - 1 / step) * (1 - beta_1) * float(leads),
        "v_scale": 1 / (1 - beta_2**step),
    }


def idle(has_weight_decay: bool) -> Idle:
    """The weight that is lost to z multiplies that lost to decay, which is not linear."""
    start = {"lost": 0.0, "gained": 0.0, "v left": 1.0}
    return Idle(start, _advance, _catch_up, is_linear=not has_weight_decay)


def _advance(past: Past, kept: Tensor, share: Tensor, beta_2: Tensor) -> Past:
    lost, gained = past["lost"], past["gained"] * kept
    moved = {"lost": lost + share * (1 - lost), "gained": gained + share * (1 - gained)}
    return {**moved, "v left": past["v left"] * beta_2}


def _catch_up(weight: Tensor, z: Tensor, v: Tensor, past: Past) -> Step:
    return weight + (z * past["gained"] - weight * past["lost"]), z, v * past["v left"]
