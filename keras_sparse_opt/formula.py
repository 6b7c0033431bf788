"""Everything that happens to one element in a step: catch-up, decay, the rule and rounding."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras import ops

from keras_sparse_opt.gradients import Gradient
from keras_sparse_opt.rounding import round_stochastically
from keras_sparse_opt.rule import Rule
from keras_sparse_opt.tensors import Tensor, Variable


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """A rule with the options that act element by element. Every path evaluates this.

    Attributes:
        dtype: The dtype of the arithmetic.
        flags: The rule's bool, string and `None` arguments.
        row_wise: Per-row state and `row_mean` span a row, and not one element.
        decays: Weight decay comes before the rule.
        catches_up: One more state, the last, holds the step at which each row was last updated.
        rounding: The 16-bit dtype to round to stochastically, if any.
    """

    rule: Rule
    dtype: str
    flags: tuple[tuple[str, Any], ...] = ()
    row_wise: bool = False
    decays: bool = False
    catches_up: bool = False
    rounding: str | None = None

    @functools.cached_property
    def per_row(self) -> tuple[bool, ...]:
        """For the weight and each state, whether it holds one number a row."""
        slots = [self.row_wise and slot.per == "row" for slot in self.rule.slots]
        return (False, *slots, *[True] * self.catches_up)

    @functools.cached_property
    def scalar_names(self) -> tuple[str, ...]:
        """The scalars that `evaluate` reads. `count` is the step as an int32."""
        names = [name for name in self.rule.inputs if name not in dict(self.flags)]
        if self.decays:
            names += ["learning_rate", "weight_decay"]
        if self.catches_up:
            names += [slot.idle_decay for slot in self.rule.slots if slot.idle_decay]
        if self.catches_up or self.rounding:
            names.append("count")
        return tuple(dict.fromkeys(names))

    @property
    def is_plain(self) -> bool:
        return not (self.decays or self.catches_up or self.rounding)


@dataclasses.dataclass(slots=True)
class Update:
    """One variable's step, ready for any path.

    Attributes:
        variables: The weight, then its state.
        salt: Sets this variable's rounding noise apart from the others'.
        table: The variable is a table.
    """

    formula: Formula
    variables: Sequence[Variable]
    gradient: Gradient
    scalars: Mapping[str, Tensor]
    salt: int = 0
    table: bool = False


def after_idling(state: Tensor, decay: Tensor, missed: Tensor, formula: Formula) -> Tensor:
    return state * decay ** ops.cast(ops.maximum(missed, 0), formula.dtype)


def evaluate(
    formula: Formula,
    update: Callable[..., Sequence[Tensor]],
    row_mean: Callable[[Tensor], Tensor] | None,
    values: Sequence[Tensor],
    gradient: Tensor,
    scalars: Mapping[str, Tensor],
    place: Callable[[], tuple[Tensor, Tensor, Tensor]],
) -> list[Tensor]:
    """Returns the new weight and state from their old `values`.

    The caller passes `update` and `row_mean` in the form that suits its values: tensors, or the
    kernel's symbols. `place` gives the salt, row and column of the elements.
    """
    rule = formula.rule
    weight, *state = values
    if formula.catches_up:
        last_step = state.pop()
        state = [
            after_idling(value, scalars[slot.idle_decay], scalars["count"] - 1 - last_step, formula)
            if slot.idle_decay
            else value
            for slot, value in zip(rule.slots, state, strict=True)
        ]
    if formula.decays:
        weight = weight - weight * (scalars["weight_decay"] * scalars["learning_rate"])

    inputs = {name: scalars[name] for name in rule.inputs if name in formula.scalar_names}
    inputs.update(formula.flags)
    if row_mean:
        inputs["row_mean"] = row_mean(gradient)
    kept = iter(state)
    arguments = [next(kept) if slot else None for slot in rule.arguments]
    result = update(weight, *arguments, gradient, **inputs)
    result = result if isinstance(result, tuple | list) else (result,)
    if len(result) != 1 + len(arguments):
        raise ValueError(
            f"A rule's `update` must return the weight and its {len(arguments)} state value(s). "
            f"Received: {len(result)} value(s)"
        )
    weight = result[0]
    state = [value for slot, value in zip(rule.arguments, result[1:], strict=True) if slot]

    if formula.rounding:
        salt, row, column = place()
        key = scalars["count"] + salt
        weight = round_stochastically(weight, formula.rounding, key, row, column)
    if formula.catches_up:
        # Unless the write depends on the read, XLA copies the counters to keep the two apart.
        state.append(ops.maximum(last_step, scalars["count"]))
    return [weight, *state]
