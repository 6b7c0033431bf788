"""Everything that happens to one element in a step: catch-up, decay, the rule and rounding."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from keras import ops

from keras_sparse_opt.core.tensors import Tensor
from keras_sparse_opt.rules.declaration import Rule
from keras_sparse_opt.rules.rounding import round_stochastically

LAST_STEP = "last_step"


class Array(NamedTuple):
    """One of a formula's variables.

    Attributes:
        dtype: The one in which the formula sees it, however it is stored.
        per_row: It holds one number a row, and not one an element.
    """

    name: str
    dtype: str
    per_row: bool = False
    initial: float = 0


_COUNTER = Array(LAST_STEP, "int32", per_row=True)


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """A rule with the options that act element by element. Every engine evaluates this.

    Attributes:
        dtype: The dtype of the arithmetic.
        flags: The rule's bool, string and `None` arguments.
        row_wise: Per-row state and `row_mean` span a row, and not one element.
        decays: Weight decay comes before the rule.
        catches_up: A counter holds the step at which each row was last updated.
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
    def arrays(self) -> tuple[Array, ...]:
        """What the formula reads and writes: the weight, the rule's state and any counter."""
        slots = [
            Array(slot.name, self.dtype, self.row_wise and slot.per == "row", slot.initial)
            for slot in self.rule.slots
        ]
        return (Array("weight", self.dtype), *slots, *[_COUNTER] * self.catches_up)

    @functools.cached_property
    def counter(self) -> int | None:
        """The counter's place in `arrays`."""
        return self.arrays.index(_COUNTER) if self.catches_up else None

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


def after_idling(state: Tensor, decay: Tensor, missed: Tensor, formula: Formula) -> Tensor:
    return state * decay ** ops.cast(ops.maximum(missed, 0), formula.dtype)


def evaluate(
    formula: Formula,
    update: Callable[..., Sequence[Tensor]],
    row_mean: Callable[[Tensor], Tensor] | None,
    values: Sequence[Tensor],
    gradient: Tensor,
    scalars: Mapping[str, Tensor],
    place: Callable[[], Sequence[Tensor]],
) -> list[Tensor]:
    """Returns the new weight and state from their old `values`.

    The caller passes `update` and `row_mean` in the form that suits its values: tensors, or a
    program's symbols. `place` gives the salt, row and column of the elements.
    """
    rule, old = formula.rule, list(values)
    last_step = None if formula.counter is None else old.pop(formula.counter)
    weight, *state = old
    if last_step is not None:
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
    new = [weight, *state]
    if formula.counter is not None:
        # Unless the write depends on the read, XLA copies the counters to keep the two apart.
        new.insert(formula.counter, ops.maximum(last_step, scalars["count"]))
    return new
