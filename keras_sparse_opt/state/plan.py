"""Plans each variable's step from the optimizer's arguments: is it a table, and its formula."""

import dataclasses
import functools
import re
import warnings
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from keras_sparse_opt.core import checks, keras_internals, per_table
from keras_sparse_opt.core.tensors import SIXTEEN_BIT, Variable, compute_dtype, dtype_of, path_of
from keras_sparse_opt.rules import rounding
from keras_sparse_opt.rules.declaration import Rule
from keras_sparse_opt.rules.formula import Formula
from keras_sparse_opt.state.freezing import Frozen
from keras_sparse_opt.state.hybrid import keras_side_of
from keras_sparse_opt.state.hyperparameters import Hyperparameters

PER_TABLE = ("table_l2", "frozen_rows")


class ArraySpec(NamedTuple):
    """A piece of state, shaped like the first `rank` axes of its variable."""

    role: str
    rank: int
    initial: float
    dtype: str


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one variable takes a step. A change of an argument makes a new one.

    Attributes:
        l2: Its strength of `table_l2`, if it has one.
        salt: Sets its rounding noise apart from the other variables'.
    """

    variable: Variable = dataclasses.field(compare=False)  # its `==` is elementwise
    is_table: bool
    is_lazy: bool
    formula: Formula
    l2: float | None
    frozen: Frozen | None
    salt: int

    @property
    def specs(self) -> list[ArraySpec]:
        """The rule's state and the counters, in the formula's order."""
        rank = len(self.variable.shape)
        # "int" is int64 on TensorFlow, which can't keep an int32 variable on a GPU.
        return [
            ArraySpec(name, 1 if per_row else rank, initial, "int" if dtype == "int32" else dtype)
            for name, dtype, per_row, initial in self.formula.arrays[1:]
        ]


def make_plans(
    parameters: Hyperparameters, variables: Sequence[Variable], decayed: Container[int] = ()
) -> list[Plan]:
    """Returns a plan for each variable. `decayed` has the `id`s of those with weight decay."""
    optimizer, rule, flags = parameters.optimizer, parameters.rule, parameters.flags()
    decay = getattr(optimizer, side.decay if (side := keras_side_of(optimizer)) else "weight_decay")
    has_decay = not (decay is None or checks.is_zero(decay))
    # Whatever the weight decay or constraint, so that they don't change the saved layout.
    has_last_step = not optimizer.lazy and rule.still_when_idle and has_idle_decay(rule)

    @functools.cache  # shared, since a kernel traces each formula object
    def formula(stored: str, dtype: str, is_table: bool, **options: Any) -> Formula:
        return Formula(
            rule,
            dtype,
            flags,
            row_wise=is_table and is_row_wise(rule),
            has_last_step=is_table and has_last_step,
            rounding=stored if is_table and stored in SIXTEEN_BIT else None,
            **options,
        )

    def plan(variable: Variable) -> Plan:
        is_table = per_table.is_table(variable, optimizer.tables)
        l2, rows = (
            per_table.value_for(name, getattr(optimizer, name), variable) if is_table else None
            for name in PER_TABLE
        )
        frozen = Frozen.of(parameters.storage, variable, rows) if rows else None
        chosen = formula(
            dtype_of(variable),
            compute_dtype(variable),
            is_table,
            has_weight_decay=has_decay and id(variable) in decayed,
            has_l2=l2 is not None,
            has_frozen_rows=frozen is not None,
        )
        place = keras_internals.position_of(optimizer, variable) if optimizer.built else 0
        salt = rounding.salt(optimizer.seed, place)
        return Plan(variable, is_table, optimizer.lazy, chosen, l2, frozen, salt)

    return [plan(variable) for variable in variables]


def has_idle_decay(rule: Rule) -> bool:
    return any(slot.idle_decay for slot in rule.slots)


def is_row_wise(rule: Rule) -> bool:
    return bool(rule.row_mean) or any(slot.per == "row" for slot in rule.slots)


def check_patterns(optimizer: Any, variables: Sequence[Variable]) -> None:
    """Warns or raises if an argument that names tables would reach none."""
    paths = [path_of(variable) for variable in variables]
    for pattern in optimizer.tables or ():
        if not any(re.search(pattern, path) for path in paths):
            warnings.warn(f"`tables` pattern {pattern!r} matches none of {paths}.", stacklevel=2)
    tables = [v for v in variables if per_table.is_table(v, optimizer.tables)]
    for name in PER_TABLE:
        argument = getattr(optimizer, name)
        if problem := per_table.unmatched(name, argument, tables):
            # A model must open even if its table was frozen between `compile` and `save`.
            if isinstance(argument, Mapping) and not keras_internals.is_loading_model():
                raise ValueError(problem)
            warnings.warn(problem, stacklevel=2)
