"""The formulas that engines evaluate on a row: a step, and those that serve it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from keras import ops

from keras_sparse_opt.core.tensors import Tensor
from keras_sparse_opt.rules import idle_steps
from keras_sparse_opt.rules.common import blend
from keras_sparse_opt.rules.declaration import Rule
from keras_sparse_opt.rules.idle_steps import AVERAGE_MOMENTUM, IdleSteps, as_values
from keras_sparse_opt.rules.penalty import first_share, inertia_names, step_with_charge
from keras_sparse_opt.rules.rounding import round_stochastically

# The arrays that a table may have beside its rule's state. The first two and the last hold a time.
COUNTERS = LAST_STEP, LAST_CHARGED = "last_step", "last_charged"
AVERAGE, STAMP = "average", "stamp"
# Accumulation's arrays: the mean gradient so far, and a 1 for each row that is in it.
BUFFER, SEEN = "gradient_accumulator", "seen"
FROZEN = -1  # the time of a frozen row, which misses no step and owes nothing

# Two scalars are int32: the optimizer's step, and the history's time once this formula has run.
COUNT, NOW = "count", "history: now"
L2 = "table: l2"  # a scalar that each table has for itself
LIMIT = "gradient: limit"
NORM = "norm: least", "norm: most", "norm: rate", "norm: epsilon", "norm: width"

_NEGLIGIBLE = 1e-30  # a number of the history fades no further, as denormal ones are slow

Scalars: TypeAlias = Mapping[str, Tensor]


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


class Context(NamedTuple):
    """The engine's services to a formula, on tensors or on a program's symbols.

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


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """One step of a rule, with the options that act element by element.

    Attributes:
        dtype: The dtype of the arithmetic.
        flags: The rule's bool, string and `None` arguments.
        row_wise: Per-row state and `row_mean` span a row, and not one element.
        has_weight_decay: That comes before the rule.
        has_last_step: A counter holds the step at which each row's state last decayed.
        has_l2: The gradient gains an L2 penalty for the steps since a second counter's.
        has_limit: Each element of the gradient is clipped.
        has_norm: Each new row is scaled as Keras's `MinMaxNorm` does.
        has_frozen_rows: No step is ever asked of those, but a catch-up must leave them alone.
        rounding: The 16-bit dtype to round to stochastically, if any.
        deferred: The steps that idle rows defer. A *stamp* holds the history's time when each
            row was last written, and the formula first makes up for the steps since.
    """

    rule: Rule
    dtype: str
    flags: tuple[tuple[str, Any], ...] = ()
    row_wise: bool = False
    has_weight_decay: bool = False
    has_last_step: bool = False
    has_l2: bool = False
    has_limit: bool = False
    has_norm: bool = False
    has_frozen_rows: bool = False
    rounding: str | None = None
    deferred: IdleSteps | None = None

    @property
    def counters(self) -> list[str]:
        return [LAST_STEP] * self.has_last_step + [LAST_CHARGED] * self.has_l2

    @functools.cached_property
    def arrays(self) -> tuple[Array, ...]:
        """The arrays that it reads: the weight, its state, then any counters, average and stamp."""
        arrays = [Array("weight", self.dtype)]
        arrays += [
            Array(slot.name, self.dtype, self.row_wise and slot.per == "row", slot.initial)
            for slot in self.rule.slots
        ]
        arrays += [Array(name, "int32", per_row=True) for name in self.counters]
        if self.deferred:
            arrays += [Array(AVERAGE, self.dtype)] * self.deferred.averages
            arrays.append(Array(STAMP, "int32", per_row=True))
        return tuple(arrays)

    @functools.cached_property
    def scalar_names(self) -> tuple[str, ...]:
        """The scalars that `evaluate` reads."""
        names = [*[COUNT] * bool(self.rounding), *self.rule.inputs, *[LIMIT] * self.has_limit]
        names += NORM * self.has_norm
        if self.has_weight_decay:
            names += ["learning_rate", "weight_decay"]
        if self.has_last_step:
            names += [COUNT, *(slot.idle_decay for slot in self.rule.slots if slot.idle_decay)]
        if self.has_l2:
            names += [COUNT, L2, *inertia_names(self.rule)]
        if self.deferred:
            names += [*[AVERAGE_MOMENTUM] * self.deferred.averages, NOW]
        return _without(self.flags, names)

    @functools.cached_property
    def without_l2(self) -> "Formula":
        return dataclasses.replace(self, has_l2=False)

    @functools.cached_property
    def with_limit(self) -> "Formula":
        return dataclasses.replace(self, has_limit=True)

    @functools.cached_property
    def with_norm(self) -> "Formula":
        return dataclasses.replace(self, has_norm=True)

    @functools.cached_property
    def from_buffer(self) -> "FromBuffer":
        return FromBuffer(self)

    def evaluate(
        self, context: Context, old: Sequence[Tensor], gradient: Tensor, scalars: Scalars
    ) -> list[Tensor]:
        """Returns the new values of `arrays`."""
        row = _caught_up(self, context, _Row.of(self, old))
        weight, *state = _step(self, context, row, gradient, scalars)
        if self.has_norm:
            least, most, rate, epsilon, width = (scalars[name] for name in NORM)
            norm = ops.sqrt(context.row_mean(weight * weight) * width)
            weight = weight * (blend(ops.clip(norm, least, most), norm, rate) / (epsilon + norm))
        weight = _rounded(self, context, weight, scalars)
        # Unless a counter's write depends on its read, XLA copies the array to keep the two apart.
        counters = {name: ops.maximum(last, scalars[COUNT]) for name, last in row.counters.items()}
        average, stamp = row.average, row.stamp
        if average is not None:
            average = blend(average, weight, scalars[AVERAGE_MOMENTUM])
        if stamp is not None:
            stamp = ops.maximum(stamp, scalars[NOW])
        return _Row(weight, state, counters, average, stamp).arrays(self)


@dataclasses.dataclass(frozen=True, eq=False)
class _OnArraysOf:
    """A formula that works on the arrays of `step`, and takes no gradient."""

    step: Formula

    dtype = property(lambda self: self.step.dtype)
    arrays = property(lambda self: self.step.arrays)
    rounding = property(lambda self: self.step.rounding)
    deferred = property(lambda self: self.step.deferred)


class FromBuffer(_OnArraysOf):
    """Steps a row by its accumulated gradient, if it has one, and clears that."""

    scalar_names = property(lambda self: self.step.scalar_names)

    @functools.cached_property
    def arrays(self) -> tuple[Array, ...]:
        weight, *state = self.step.arrays
        return weight, Array(BUFFER, self.dtype), Array(SEEN, self.dtype, per_row=True), *state

    def evaluate(
        self, context: Context, old: Sequence[Tensor], gradient: None, scalars: Scalars
    ) -> list[Tensor]:
        weight, mean, seen, *state = old
        stepped = context.bind(Formula.evaluate)(
            self.step, context, [weight, *state], mean, scalars
        )
        pairs = zip(stepped, [weight, *state], strict=True)
        weight, *state = (ops.where(seen > 0, *pair) for pair in pairs)
        return [weight, ops.zeros_like(mean), seen * 0, *state]


class CatchUp(_OnArraysOf):
    """Applies the steps that a row has deferred."""

    @property
    def scalar_names(self) -> tuple[str, ...]:
        return (COUNT, NOW) if self.rounding else (NOW,)

    def evaluate(
        self, context: Context, old: Sequence[Tensor], gradient: None, scalars: Scalars
    ) -> list[Tensor]:
        row = _current(self.step, context, old, scalars)
        # A sweep comes after its step's update, whose rows are ahead of it.
        stamp = ops.maximum(row.stamp, scalars[NOW])
        stamp = ops.where(ops.equal(row.stamp, FROZEN), row.stamp, stamp)
        return row._replace(stamp=stamp).arrays(self.step)


class CurrentWeight(_OnArraysOf):
    """Gives the weight that `CatchUp` would write, and writes nothing."""

    @property
    def scalar_names(self) -> tuple[str, ...]:
        return (COUNT,) if self.rounding else ()

    def evaluate(
        self, context: Context, old: Sequence[Tensor], gradient: None, scalars: Scalars
    ) -> list[Tensor]:
        return [_current(self.step, context, old, scalars).weight]


@functools.cache
def stored_weight(dtype: str) -> CurrentWeight:
    """The formula that reads a table which defers nothing."""
    return CurrentWeight(Formula(Rule(lambda weight, gradient: weight), dtype))


class Dequantized(CurrentWeight):
    """Gives the vector that a row of int8 codes stands for."""

    arrays = property(lambda self: (*self.step.arrays, Array("scale", self.dtype, per_row=True)))

    def evaluate(
        self, context: Context, old: Sequence[Tensor], gradient: None, scalars: Scalars
    ) -> list[Tensor]:
        return [old[0] / old[1]]


DEQUANTIZED = Dequantized(stored_weight("float32").step)


class Advance(_OnArraysOf):
    """Adds one idle step to the history of the tables of `step`. Each row is one entry."""

    arrays = property(lambda self: (Array("entries", self.dtype),))
    rounding = property(lambda self: None)

    @functools.cached_property
    def scalar_names(self) -> tuple[str, ...]:
        return _without(self.step.flags, [NOW, *self.deferred.scalar_names])

    def evaluate(
        self, context: Context, old: Sequence[Tensor], gradient: None, scalars: Scalars
    ) -> list[Tensor]:
        steps, (_, row, column) = self.deferred, context.place()
        past = dict(zip(steps.start, context.recall(row), strict=True))
        new = idle_steps.advance(steps, context.bind, past, {**scalars, **dict(self.step.flags)})
        starts = (row - scalars[NOW] & steps.length - 1) < steps.length - steps.most_pending
        entries = zero = ops.cast(row * 0, self.dtype)  # it gives a bare scalar a dtype and rows
        for index, (name, first) in enumerate(steps.start.items()):
            value = ops.where(starts, first, new[name] + zero)
            entries = ops.where(column == index, value, entries)
        return [ops.where(ops.abs(entries) < _NEGLIGIBLE, 0.0, entries)]


AnyFormula: TypeAlias = Formula | FromBuffer | CatchUp | Advance | CurrentWeight


class _Row(NamedTuple):
    """The values of a formula's arrays. `state` has a `None` for each slot that is switched off."""

    weight: Tensor
    state: Sequence[Tensor | None]
    counters: Mapping[str, Tensor]
    average: Tensor | None
    stamp: Tensor | None

    @classmethod
    def of(cls, formula: Formula, values: Sequence[Tensor]) -> "_Row":
        given = iter(values)
        return cls(
            next(given),
            [next(given) if slot else None for slot in formula.rule.arguments],
            {name: next(given) for name in formula.counters},
            next(given) if formula.deferred and formula.deferred.averages else None,
            next(given, None),
        )

    def arrays(self, formula: Formula) -> list[Tensor]:
        slots = zip(formula.rule.arguments, self.state, strict=True)
        others = [value for value in (self.average, self.stamp) if value is not None]
        return [self.weight, *(v for slot, v in slots if slot), *self.counters.values(), *others]


def _without(flags: Sequence[tuple[str, Any]], names: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for name in dict.fromkeys(names) if name not in dict(flags))


def _caught_up(formula: Formula, context: Context, row: _Row) -> _Row:
    if not (steps := formula.deferred):
        return row
    stamp: Tensor = row.stamp
    entry = dict(zip(steps.start, context.recall(stamp & steps.length - 1), strict=True))
    values = [row.weight, *row.state]
    (weight, *state), average = idle_steps.catch_up(steps, context.bind, entry, values, row.average)
    return row._replace(weight=weight, state=state, average=average)


def _rounded(formula: Formula, context: Context, weight: Tensor, scalars: Scalars) -> Tensor:
    if not formula.rounding:
        return weight
    salt, row, column = context.place()
    return round_stochastically(weight, formula.rounding, scalars[COUNT] + salt, row, column)


def _current(formula: Formula, context: Context, old: Sequence[Tensor], scalars: Scalars) -> _Row:
    """The row caught up and rounded, unless it is frozen."""
    stored = _Row.of(formula, old)
    row = _caught_up(formula, context, stored)
    row = row._replace(weight=_rounded(formula, context, row.weight, scalars))
    if not formula.has_frozen_rows:
        return row
    weight, *state, average = (
        None if new is None else ops.where(ops.equal(row.stamp, FROZEN), before, new)
        for before, new in zip(
            [stored.weight, *stored.state, stored.weight],
            [row.weight, *row.state, row.average],
            strict=True,
        )
    )
    return row._replace(weight=weight, state=state, average=average)


def steps_since(last: Tensor, step: Tensor) -> Tensor:
    """The steps from a counter's time up to `step`. A row that was frozen has missed none."""
    return ops.where(ops.equal(last, FROZEN), step - step, ops.maximum(step - last, 0))


def after_idling(state: Tensor, decay: Tensor, missed: Tensor, dtype: str) -> Tensor:
    return state * decay ** ops.cast(missed, dtype)


def _step(
    formula: Formula, context: Context, row: _Row, gradient: Tensor, scalars: Scalars
) -> Sequence[Tensor]:
    rule, weight, state, flags = formula.rule, row.weight, row.state, dict(formula.flags)
    inputs = {name: flags[name] if name in flags else scalars[name] for name in rule.inputs}

    def step(values: Sequence[Tensor], gradient: Tensor) -> Sequence[Tensor]:
        if rule.row_mean:
            term = context.bind(rule.row_mean)(gradient)
            inputs["row_mean"] = context.row_mean(term) if formula.row_wise else term
        result = context.bind(rule.update)(*values, gradient, **inputs)
        return as_values(result, len(state), "update")

    if formula.has_limit:
        gradient = ops.clip(gradient, -scalars[LIMIT], scalars[LIMIT])
    if formula.has_last_step:
        missed = steps_since(row.counters[LAST_STEP], scalars[COUNT] - 1)
        state = [
            after_idling(value, scalars[slot.idle_decay], missed, formula.dtype)
            if slot and slot.idle_decay
            else value
            for slot, value in zip(rule.arguments, state, strict=True)
        ]
    if formula.has_weight_decay:
        weight = weight - weight * (scalars["weight_decay"] * scalars["learning_rate"])
    if not formula.has_l2:
        return step([weight, *state], gradient)
    owed = ops.maximum(steps_since(row.counters[LAST_CHARGED], scalars[COUNT]), 1)
    charge = 2 * scalars[L2] * ops.cast(owed, formula.dtype) * row.weight
    share = first_share(rule, scalars)
    return step_with_charge(rule, step, [weight, *state], gradient, charge, owed > 1, share)
