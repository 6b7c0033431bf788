"""What an optimizer keeps for each of its variables, and how that variable takes a step."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from keras import ops

from keras_sparse_opt.core import causes
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Dense, Gradient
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
from keras_sparse_opt.training import constraints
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
        if self.table and not self.moves_idle_rows:
            axes = tuple(range(1, len(self.variable.shape)))
            used = gradient.values != 0
            return Dense(gradient.values, ops.any(used, axes) if axes else used)
        return gradient

    def diagnose(
        self,
        gradient: Gradient,
        idling: Cause | None,
        wrapper: Cause | None,
        probe: Callable[[], Cause | None],
    ) -> None:
        """Records what makes this step pass over the whole variable, the likeliest cause first.

        Args:
            idling: Why the idle rows take this step now, though they could be put off.
            wrapper: The cause for the stock wrapper that is calling the optimizer, if one is.
            probe: Tells whether capture has stopped working altogether.
        """
        self.had_rows = not isinstance(gradient, Dense)
        if not (self.table or self.had_rows):
            self.dense_cause = None
        elif self.moves_idle_rows and self.obstacle:
            self.dense_cause = self.obstacle
        elif constraints.couples_rows(self.variable):
            self.dense_cause = causes.CONSTRAINT
        elif self.had_rows:
            own = gradient.cause or idling
            self.dense_cause = wrapper if wrapper is causes.STOCK_LOSS_SCALE else own
        elif getattr(self.variable, "regularizer", None) is not None:
            self.dense_cause = causes.REGULARIZER
        elif wrapper is causes.STOCK_LOSS_SCALE or gradient.cause is causes.NO_SCALE_LOSS:
            self.dense_cause = wrapper or gradient.cause
        elif gradient.cause not in (None, causes.USED_WHOLE):
            self.dense_cause = gradient.cause
        elif self.dense_cause is not causes.USED_WHOLE:  # so the probe doesn't run at each step
            self.dense_cause = probe() or causes.USED_WHOLE

    @property
    def all_state(self) -> list[Variable]:
        return [*self.state.values(), *self.extra.values()]

    @property
    def state_bytes(self) -> int:
        state = [*self.all_state, *(self.lag.variables[-1:] if self.lag else ())]
        return sum(math.prod(v.shape) * ITEM_BYTES[dtype_of(v)] for v in state)


def make_plans(
    base: Formula, lazy: bool, variables: Iterable[tuple[Variable, bool, bool]]
) -> list[Plan]:
    """Plans that have no state yet.

    Args:
        base: Gives the rule and its flags.
        variables: Each variable, whether it is a table, and whether it takes weight decay.
    """
    rule = base.rule

    @functools.cache  # shared, since the kernel traces each formula object
    def formula(stored: str, dtype: str, table: bool, decays: bool) -> Formula:
        return dataclasses.replace(
            base,
            dtype=dtype,
            decays=decays,
            row_wise=table and bool(rule.row_mean or any(s.per == "row" for s in rule.slots)),
            # Whatever the weight decay or constraint, so that they don't change the saved layout.
            catches_up=table and not lazy and rule.still_when_idle and _state_decays(rule),
            rounding=stored if table and stored in SIXTEEN_BIT else None,
        )

    return [
        Plan(v, table, lazy, formula(dtype_of(v), compute_dtype(v), table, decays))
        for v, table, decays in variables
    ]


def _state_decays(rule: Rule) -> bool:
    return any(slot.idle_decay for slot in rule.slots)
