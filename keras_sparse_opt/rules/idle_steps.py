"""An idle row's steps: the rule's own, weight decay and the moving average.

An *entry* is a few numbers that take a row from its last update to now. A history keeps one for
each recent step, and every step advances them all.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras_sparse_opt.core.tensors import Tensor
from keras_sparse_opt.rules.common import blend, divide_or_zero
from keras_sparse_opt.rules.declaration import Idle

# The names below hold a space or a colon, so that no parameter of a rule has one of them.
AVERAGE_MOMENTUM = "average: momentum"
_LOST = "decay: lost"  # not the share that is kept, which float32 would round to 1
_SHARE, _MEAN = "average: share", "average: mean of "


class IdleState(Idle):
    """Idle steps that change a row's state, and leave its weight alone."""


@dataclasses.dataclass(frozen=True, eq=False)
class IdleSteps:
    """How the idle rows of some tables change.

    Attributes:
        length: The entries in the history, a power of two.
        idle: The rule's own idle steps, if it takes any.
        decays: Idle rows take weight decay.
        averages: A moving average follows the weight.
    """

    length: int
    idle: Idle | None
    decays: bool
    averages: bool

    @functools.cached_property
    def moves(self) -> bool:
        """Whether an idle row's weight changes, and not just its state or its average."""
        return self.decays or not isinstance(self.idle, IdleState | None)

    @functools.cached_property
    def of_weight(self) -> dict[str, float]:
        return {**(self.idle.start if self.idle else {}), **({_LOST: 0.0} if self.decays else {})}

    @functools.cached_property
    def start(self) -> dict[str, float]:
        """The entry of a row that has missed no step."""
        means = {_MEAN + name: value for name, value in self.of_weight.items()}
        return {**self.of_weight, **({_SHARE: 0.0, **means} if self.averages else {})}

    @functools.cached_property
    def scalar_names(self) -> list[str]:
        """The scalars and flags that `advance` reads."""
        inputs = [name for name in self.idle.inputs if name != "kept"] if self.idle else []
        decay = ["learning_rate", "weight_decay"] * self.decays
        return inputs + decay + [AVERAGE_MOMENTUM] * self.averages

    @property
    def most_pending(self) -> int:
        """The steps that a row may defer. Two entries are at their start: now's and the next."""
        return self.length - 2


def advance(
    steps: IdleSteps,
    bind: Callable[[Any], Any],
    past: Mapping[str, Tensor],
    scalars: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    """The entries after one more idle step."""
    decay = scalars["weight_decay"] * scalars["learning_rate"] if steps.decays else 0.0
    new: dict[str, Tensor] = {}
    if idle := steps.idle:
        inputs = {name: 1 - decay if name == "kept" else scalars[name] for name in idle.inputs}
        new.update(bind(idle.advance)({name: past[name] for name in idle.start}, **inputs))
        if new.keys() != idle.start.keys():
            raise ValueError(
                f"`advance` must return the numbers that `start` names, {list(idle.start)}. "
                f"Received: {list(new)}"
            )
    if steps.decays:
        new[_LOST] = past[_LOST] + (1 - past[_LOST]) * decay
    if steps.averages:
        # The weight is linear in its entry, so its mean is the weight that the mean entry gives.
        momentum = scalars[AVERAGE_MOMENTUM]
        new[_SHARE] = blend(past[_SHARE], 1.0, momentum)
        part = divide_or_zero(1 - momentum, new[_SHARE])
        for name in steps.of_weight:
            new[_MEAN + name] = blend(new[name], past[_MEAN + name], part)
    return new


def catch_up(
    steps: IdleSteps,
    bind: Callable[[Any], Any],
    entry: Mapping[str, Tensor],
    values: Sequence[Tensor | None],
    average: Tensor | None,
) -> tuple[Sequence[Tensor | None], Tensor | None]:
    """The weight and state in `values`, and the average, after the steps that they have missed."""

    def moved(prefix: str) -> Sequence[Tensor | None]:
        weight, *state = values
        if steps.decays:
            weight = weight - weight * entry[prefix + _LOST]
        if not (idle := steps.idle):
            return [weight, *state]
        past = {name: entry[prefix + name] for name in idle.start}
        return as_values(bind(idle.catch_up)(weight, *state, past), len(state), "catch_up")

    if average is not None:
        average = average + entry[_SHARE] * (moved(_MEAN)[0] - average)
    return moved(""), average


def as_values(result: Any, count: int, function: str) -> Sequence[Tensor | None]:
    """Checks that a rule's function has returned the weight and `count` pieces of state."""
    result = result if isinstance(result, tuple | list) else (result,)
    if len(result) != 1 + count:
        raise ValueError(
            f"A rule's `{function}` must return the weight and its {count} state value(s). "
            f"Received: {len(result)} value(s)"
        )
    return result
