"""Everything that happens to one element in a step: catch-up, decay, penalty, rule and rounding."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from keras import ops

from keras_sparse_opt.core.tensors import Tensor
from keras_sparse_opt.rules.coasting import AVERAGE_MOMENTUM, Coasting, advance, as_values, catch_up
from keras_sparse_opt.rules.common import blend
from keras_sparse_opt.rules.declaration import Rule
from keras_sparse_opt.rules.penalty import first_share, inertia_names, step_with_charge
from keras_sparse_opt.rules.rounding import round_stochastically

COUNTERS = LAST_STEP, LAST_CHARGED = "last_step", "last_charged"
# Two scalars are int32: the optimizer's step, and the history's time once this formula has run.
COUNT, NOW = "count", "history: now"
L2 = "table: l2"  # a scalar that each table has for itself
LIMIT = "gradient: limit"
FROZEN = 2**31 - 1  # the stamp of a row that misses no step, as it takes none

# What a formula is for. Those of the second line write no variable, and give a tensor instead.
Task: TypeAlias = Literal[
    "step", "catch_up", "advance",
    "look_up", "sum", "dot", "square",
]  # fmt: skip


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


_NEGLIGIBLE = 1e-30  # a number of the history fades no further, as denormal ones are slow
_STAMP = Array("stamp", "int32", per_row=True)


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
        coasting: Idle rows change too. A *stamp* holds the history's time when each row was last
            written, and the formula first makes up for the steps since.
        task: With `coasting`, "catch_up" takes no step after that, and "advance" steps the history
            and no table. One that `reads` gives the weight alone, for `Engine.read` to use.
        charges: The gradient gains an L2 penalty for the steps since a second counter's.
        freezes: With `coasting`, some stamps are `FROZEN`. No step is ever asked of those rows.
        clips: Each element of the gradient is clipped to a limit.
    """

    rule: Rule
    dtype: str
    flags: tuple[tuple[str, Any], ...] = ()
    row_wise: bool = False
    decays: bool = False
    catches_up: bool = False
    rounding: str | None = None
    coasting: Coasting | None = None
    task: Task = "step"
    charges: bool = False
    freezes: bool = False
    clips: bool = False

    @property
    def reads(self) -> bool:
        return self.task not in ("step", "catch_up", "advance")

    @property
    def counters(self) -> list[str]:
        return [LAST_STEP] * self.catches_up + [LAST_CHARGED] * self.charges

    @functools.cached_property
    def arrays(self) -> tuple[Array, ...]:
        """What the formula reads: the weight, its state, then any counters, average and stamp."""
        if self.task == "advance":
            return (Array("entries", self.dtype),)
        slots = [
            Array(slot.name, self.dtype, self.row_wise and slot.per == "row", slot.initial)
            for slot in self.rule.slots
        ]
        counters = [Array(name, "int32", per_row=True) for name in self.counters]
        arrays = [Array("weight", self.dtype), *slots, *counters]
        if self.coasting:
            arrays += [*[Array("average", self.dtype)] * self.coasting.averages, _STAMP]
        return tuple(arrays)

    @functools.cached_property
    def scalar_names(self) -> tuple[str, ...]:
        """The scalars that `evaluate` reads."""
        names = [COUNT] if self.rounding else []
        if self.task == "step":
            names += [*self.rule.inputs, *[LIMIT] * self.clips]
            if self.decays:
                names += ["learning_rate", "weight_decay"]
            if self.catches_up:
                names += [COUNT, *(slot.idle_decay for slot in self.rule.slots if slot.idle_decay)]
            if self.charges:
                names += [COUNT, L2, *inertia_names(self.rule)]
            if self.coasting and self.coasting.averages:
                names.append(AVERAGE_MOMENTUM)
        if self.coasting and not self.reads:
            names += [NOW, *(self.coasting.scalar_names if self.task == "advance" else ())]
        return tuple(name for name in dict.fromkeys(names) if name not in dict(self.flags))

    @functools.cached_property
    def uncharged(self) -> "Formula":
        return dataclasses.replace(self, charges=False)

    @functools.cached_property
    def clipping(self) -> "Formula":
        return dataclasses.replace(self, clips=True)

    @property
    def is_plain(self) -> bool:
        options = self.decays, self.catches_up, self.charges, self.clips
        return not any((*options, self.rounding, self.coasting))


@functools.cache
def as_stored(dtype: str, task: Task) -> Formula:
    """The formula that reads a table whose rows are up to date."""
    return Formula(Rule(lambda weight, gradient: weight), dtype, task=task)


class Context(NamedTuple):
    """What a formula needs of the engine, which has it either as tensors or as a program's symbols.

    Attributes:
        bind: Gives one of the rule's functions in the form that suits those values.
        row_mean: The mean over each row.
        place: Gives the salt, row and column of the elements.
        recall: Gives the numbers of the history's entry at an index.
    """

    bind: Callable[[Any], Any]
    row_mean: Callable[[Tensor], Tensor]
    place: Callable[[], Sequence[Tensor]]
    recall: Callable[[Tensor], Sequence[Tensor]]


def after_idling(state: Tensor, decay: Tensor, missed: Tensor, formula: Formula) -> Tensor:
    return state * decay ** ops.cast(ops.maximum(missed, 0), formula.dtype)


def evaluate(
    formula: Formula,
    context: Context,
    old: Sequence[Tensor],
    gradient: Tensor,
    scalars: Mapping[str, Tensor],
) -> list[Tensor]:
    """Returns the new values of the formula's `arrays`."""
    if formula.task == "advance":
        return [_advanced(formula, context, scalars)]
    coasting, arguments, given = formula.coasting, formula.rule.arguments, iter(old)
    values: Sequence[Tensor] = [next(given), *(next(given) if slot else None for slot in arguments)]
    counters = {name: next(given) for name in formula.counters}
    average = next(given) if coasting and coasting.averages else None
    stamp: Tensor = next(given, None)

    stored = values
    if coasting:
        entry = dict(zip(coasting.start, context.recall(stamp & coasting.length - 1), strict=True))
        values, average = catch_up(coasting, context.bind, entry, values, average)
    if formula.task == "step":
        values = _step(formula, context, values, counters, gradient, scalars)
    weight, *state = values
    if formula.rounding:
        salt, row, column = context.place()
        weight = round_stochastically(weight, formula.rounding, scalars[COUNT] + salt, row, column)
    if formula.freezes and formula.task != "step":
        weight, *state, average = (
            None if new is None else ops.where(ops.equal(stamp, FROZEN), before, new)
            for before, new in zip([*stored, stored[0]], [weight, *state, average], strict=True)
        )
    if formula.reads:
        return [weight]

    # Unless a counter's write depends on its read, XLA copies the counters to keep the two apart.
    if formula.task == "step":
        counters = {name: ops.maximum(last, scalars[COUNT]) for name, last in counters.items()}
    if formula.task == "step" and average is not None:
        average = blend(average, weight, scalars[AVERAGE_MOMENTUM])
    if coasting:
        stamp = ops.maximum(stamp, scalars[NOW])
    kept = [value for slot, value in zip(arguments, state, strict=True) if slot]
    return [weight, *kept, *counters.values(), *(v for v in (average, stamp) if v is not None)]


def _step(
    formula: Formula,
    context: Context,
    values: Sequence[Tensor],
    counters: Mapping[str, Tensor],
    gradient: Tensor,
    scalars: Mapping[str, Tensor],
) -> Sequence[Tensor]:
    rule, (weight, *state), flags = formula.rule, values, dict(formula.flags)
    inputs = {name: flags[name] if name in flags else scalars[name] for name in rule.inputs}

    def step(values: Sequence[Tensor], gradient: Tensor) -> Sequence[Tensor]:
        if rule.row_mean:
            term = context.bind(rule.row_mean)(gradient)
            inputs["row_mean"] = context.row_mean(term) if formula.row_wise else term
        result = context.bind(rule.update)(*values, gradient, **inputs)
        return as_values(result, len(state), "update")

    if formula.clips:
        gradient = ops.clip(gradient, -scalars[LIMIT], scalars[LIMIT])
    if formula.catches_up:
        missed = scalars[COUNT] - 1 - counters[LAST_STEP]
        state = [
            after_idling(value, scalars[slot.idle_decay], missed, formula)
            if slot and slot.idle_decay
            else value
            for slot, value in zip(rule.arguments, state, strict=True)
        ]
    if formula.decays:
        weight = weight - weight * (scalars["weight_decay"] * scalars["learning_rate"])
    if not formula.charges:
        return step([weight, *state], gradient)
    owed = ops.maximum(scalars[COUNT] - counters[LAST_CHARGED], 1)
    charge = 2 * scalars[L2] * ops.cast(owed, formula.dtype) * values[0]
    share = first_share(rule, scalars)
    return step_with_charge(rule, step, [weight, *state], gradient, charge, owed > 1, share)


def _advanced(formula: Formula, context: Context, scalars: Mapping[str, Tensor]) -> Tensor:
    """The history one step later, with an entry a row."""
    coasting, (_, row, column) = formula.coasting, context.place()
    assert coasting
    past = dict(zip(coasting.start, context.recall(row), strict=True))
    new = advance(coasting, context.bind, past, {**scalars, **dict(formula.flags)})
    starts = (row - scalars[NOW] & coasting.length - 1) < coasting.length - coasting.longest_lag
    entries = zero = ops.cast(row * 0, formula.dtype)  # it gives a bare scalar a dtype and rows
    for index, (name, first) in enumerate(coasting.start.items()):
        value = ops.where(starts, first, new[name] + zero)
        entries = ops.where(column == index, value, entries)
    return ops.where(ops.abs(entries) < _NEGLIGIBLE, 0.0, entries)
