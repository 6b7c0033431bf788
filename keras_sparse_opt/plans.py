"""What an optimizer keeps for each of its variables, and how that variable takes a step."""

import dataclasses
import math
from collections.abc import Callable

from keras import ops

from keras_sparse_opt import causes, constraints
from keras_sparse_opt.formula import Formula
from keras_sparse_opt.gradients import Dense, Gradient
from keras_sparse_opt.paths import Path
from keras_sparse_opt.rule import Rule
from keras_sparse_opt.tensors import (
    ITEM_BYTES,
    SIXTEEN_BIT,
    Variable,
    compute_dtype,
    dtype_of,
)

LAST_STEP = "last_step"

# Adds a variable of state: (name, rank, initial value, dtype).
AddState = Callable[[str, int, float, str], Variable]


@dataclasses.dataclass
class Plan:
    """One variable's state and formula.

    Attributes:
        state: The rule's state by name, in the formula's order.
        extra: State that belongs to the training options.
        path: The path of the latest step, or of the latest trace of one.
        dense_cause: Why that step was not O(batch), if it wasn't and the variable has rows.
        had_rows: Its gradient came as rows.
    """

    variable: Variable
    table: bool
    lazy: bool
    formula: Formula
    salt: int
    state: dict[str, Variable]
    extra: dict[str, Variable] = dataclasses.field(default_factory=dict)
    path: Path | None = None
    dense_cause: str = ""
    had_rows: bool = False
    warned: bool = False

    def set_decay(self, decays: bool) -> None:
        if decays != self.formula.decays:
            self.formula = dataclasses.replace(self.formula, decays=decays)

    @property
    def moves_idle_rows(self) -> bool:
        """Whether the dense rule's result is wanted, and can be had only by a whole pass."""
        rule = self.formula.rule
        if self.lazy:
            return False
        if not rule.still_when_idle or self.formula.decays or self.variable.constraint is not None:
            return True
        return _state_decays(rule) and not self.formula.catches_up

    def with_idle_rows(self, gradient: Dense) -> Dense:
        """Marks the all-zero rows of a table's dense gradient as idle."""
        if self.table and not self.moves_idle_rows:
            axes = tuple(range(1, len(self.variable.shape)))
            used = gradient.values != 0
            return Dense(gradient.values, ops.any(used, axes) if axes else used)
        return gradient

    def diagnose(self, gradient: Gradient, wrapper: str) -> None:
        """Records what makes this step pass over the whole variable, the likeliest cause first."""
        self.had_rows = not isinstance(gradient, Dense)
        if not (self.table or self.had_rows):
            self.dense_cause = ""
        elif self.moves_idle_rows:
            self.dense_cause = causes.NOT_LAZY
        elif constraints.couples_rows(self.variable):
            self.dense_cause = causes.CONSTRAINT
        elif self.had_rows:
            self.dense_cause = wrapper if wrapper == causes.STOCK_LOSS_SCALE else gradient.cause
        elif getattr(self.variable, "regularizer", None) is not None:
            self.dense_cause = causes.REGULARIZER
        elif wrapper == causes.STOCK_LOSS_SCALE or gradient.cause == causes.NO_SCALE_LOSS:
            self.dense_cause = wrapper or gradient.cause
        else:
            self.dense_cause = gradient.cause or causes.USED_WHOLE

    @property
    def state_bytes(self) -> int:
        variables = [*self.state.values(), *self.extra.values()]
        return sum(math.prod(v.shape) * ITEM_BYTES[dtype_of(v)] for v in variables)


def make_plan(
    variable: Variable, formula: Formula, table: bool, lazy: bool, salt: int, add_state: AddState
) -> Plan:
    """Creates the variable's state. `formula` gives the rule and its flags."""
    rule, dtype, rank = formula.rule, compute_dtype(variable), len(variable.shape)
    formula = dataclasses.replace(
        formula,
        dtype=dtype,
        row_wise=table and bool(rule.row_mean or any(slot.per == "row" for slot in rule.slots)),
        # Whatever the weight decay or constraint, so that the saved layout doesn't depend on them.
        catches_up=table and not lazy and rule.still_when_idle and _state_decays(rule),
        rounding=dtype_of(variable) if table and dtype_of(variable) in SIXTEEN_BIT else None,
    )
    state = {
        slot.name: add_state(slot.name, 1 if per_row else rank, slot.initial, dtype)
        for slot, per_row in zip(rule.slots, formula.per_row[1:], strict=False)
    }
    if formula.catches_up:
        # "int" is int64 on TensorFlow, which can't keep an int32 variable on a GPU.
        state[LAST_STEP] = add_state(LAST_STEP, 1, 0, "int")
    return Plan(variable, table, lazy, formula, salt, state)


def _state_decays(rule: Rule) -> bool:
    return any(slot.idle_decay for slot in rule.slots)
