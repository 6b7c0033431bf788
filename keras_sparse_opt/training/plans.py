"""What an optimizer keeps for each of its variables, and how that variable takes a step."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from keras import ops

from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Dense
from keras_sparse_opt.core.tensors import (
    ITEM_BYTES,
    SIXTEEN_BIT,
    Variable,
    compute_dtype,
    dtype_of,
)
from keras_sparse_opt.rules.declaration import Rule
from keras_sparse_opt.rules.formula import Formula
from keras_sparse_opt.runtime.dispatch import Path
from keras_sparse_opt.training.freezing import Frozen
from keras_sparse_opt.training.lag import Lag


class StateSpec(NamedTuple):
    """A piece of state, shaped like the first `rank` axes of its variable."""

    name: str
    rank: int
    initial: float
    dtype: str


@dataclasses.dataclass
class Plan:
    """One variable's state and formula.

    Attributes:
        l2: Its strength of `table_l2`, if it has one.
        state: The rule's state by name, in the formula's order.
        extra: State that belongs to the training options.
        decay_varies: The decay of its idle state is no plain number, so counters can't replay it.
        obstacle: Why its idle rows can't be put off, even after `kso.attach`.
        lag: What lets them lag behind, if they may.
        coasts: The latest step, or the latest trace of one, left them behind.
        path: The path of the latest step, or of the latest trace of one.
        dense_cause: Why that step was not O(batch), if it wasn't and the variable has rows.
        had_rows: Its gradient came as rows.
    """

    variable: Variable
    table: bool
    lazy: bool
    formula: Formula
    l2: float | None
    frozen: Frozen | None
    salt: int = 0
    state: dict[str, Variable] = dataclasses.field(default_factory=dict)
    extra: dict[str, Variable] = dataclasses.field(default_factory=dict)
    decay_varies: bool = False
    obstacle: Cause | None = None
    lag: Lag | None = None
    coasts: bool = False
    path: Path | None = None
    dense_cause: Cause | None = None
    had_rows: bool = False
    warned: bool = False

    @property
    def state_specs(self) -> list[StateSpec]:
        rank, specs = len(self.variable.shape), []
        for name, dtype, per_row, initial in self.formula.arrays[1:]:
            # "int" is int64 on TensorFlow, which can't keep an int32 variable on a GPU.
            stored = "int" if dtype == "int32" else dtype
            specs.append(StateSpec(name, 1 if per_row else rank, initial, stored))
        return specs

    @property
    def moves_idle_rows(self) -> bool:
        """Whether the dense rule's result is wanted, which takes a whole pass or a `lag`."""
        rule = self.formula.rule
        if self.lazy:
            return False
        if not rule.still_when_idle or self.formula.decays or self.variable.constraint is not None:
            return True
        return _state_decays(rule) and (self.decay_varies or not self.formula.catches_up)

    def with_idle_rows(self, gradient: Dense) -> Dense:
        """Marks the all-zero rows of a table's dense gradient as idle."""
        if not self.table or (self.moves_idle_rows and not self.formula.charges):
            return gradient
        axes, used = tuple(range(1, len(self.variable.shape))), gradient.values != 0
        used = ops.any(used, axes) if axes else used
        values = gradient.values
        return Dense(values, used=used) if self.moves_idle_rows else Dense(values, mask=used)

    @property
    def written(self) -> list[Variable]:
        """Those whose rows a step writes."""
        return self.lag.variables if self.lag else [self.variable, *self.state.values()]

    @property
    def all_state(self) -> list[Variable]:
        return [*self.state.values(), *self.extra.values()]

    @property
    def state_bytes(self) -> int:
        state = [*self.all_state, *(self.lag.variables[-1:] if self.lag else ())]
        return sum(math.prod(v.shape) * ITEM_BYTES[dtype_of(v)] for v in state)


class Choices(NamedTuple):
    """What the optimizer's arguments say of one variable."""

    table: bool
    decays: bool
    l2: float | None
    frozen: Frozen | None


def make_plans(
    base: Formula, lazy: bool, variables: Iterable[tuple[Variable, Choices]]
) -> list[Plan]:
    """Plans that have no state yet. `base` gives the rule and its flags."""
    rule = base.rule

    @functools.cache  # shared, since the kernel traces each formula object
    def formula(stored: str, dtype: str, table: bool, **switches: Any) -> Formula:
        return dataclasses.replace(
            base,
            dtype=dtype,
            row_wise=table and bool(rule.row_mean or any(s.per == "row" for s in rule.slots)),
            # Whatever the weight decay or constraint, so that they don't change the saved layout.
            catches_up=table and not lazy and rule.still_when_idle and _state_decays(rule),
            rounding=stored if table and stored in SIXTEEN_BIT else None,
            **switches,
        )

    plans = []
    for variable, (table, decays, l2, frozen) in variables:
        switches = {"decays": decays, "charges": l2 is not None, "freezes": frozen is not None}
        own = formula(dtype_of(variable), compute_dtype(variable), table, **switches)
        plans.append(Plan(variable, table, lazy, own, l2, frozen))
    return plans


def _state_decays(rule: Rule) -> bool:
    return any(slot.idle_decay for slot in rule.slots)
