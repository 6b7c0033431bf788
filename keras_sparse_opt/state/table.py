"""A table with every array that an optimizer keeps for its rows."""

import weakref
from collections.abc import Callable, Container, Mapping, Sequence

import keras
from keras import ops

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.tensors import Tensor, Variable, as_column, compute_dtype, dtype_of
from keras_sparse_opt.rules.formula import (
    AVERAGE,
    COUNTERS,
    FROZEN,
    LAST_STEP,
    STAMP,
    AnyFormula,
    after_idling,
    steps_since,
)
from keras_sparse_opt.runtime.backend import Backend
from keras_sparse_opt.state.hybrid import keras_side_of
from keras_sparse_opt.state.moving import bytes_of, for_each_slice
from keras_sparse_opt.state.plan import Plan, has_idle_decay
from keras_sparse_opt.state.rows import RowArrays

# Those of all optimizers, since a layer knows none of them.
live_states: "weakref.WeakSet[TableState]" = weakref.WeakSet()


class TableState(RowArrays):
    """Owns the optimizer state of one variable. A variable that is no table has one too.

    Attributes:
        arrays: By role, all that is saved: the rule's state, the counters with which a row makes
            up for its idle steps when it is next used, the average and accumulation's two.
        keras_side: In a hybrid, it takes each step that isn't deferred.
        stamps: While the table defers its steps, the time at which each row was last written.
            They are no state, as a table is caught up before anyone sees it.
        log: Under accumulation, the ids of the micro-batches so far, which are no state either.
        idle_decays: By name, what rows with a `last_step` have yet to multiply their state by
            for each step. It is `None` if one of them may change at any step.
        restored_at: The step count when the arrays were last loaded or set.
    """

    def __init__(
        self,
        backend: Backend,
        optimizer: keras.optimizers.Optimizer,
        plan: Plan,
        arrays: dict[str, Variable],
        idle_decays: dict[str, float] | None,
    ) -> None:
        super().__init__(backend, optimizer, plan.variable, arrays)
        self.plan, self.idle_decays = plan, idle_decays
        self.keras_side = keras_side_of(optimizer)
        self.stamps: Variable | None = None
        self.log: Variable | None = None
        self.restored_at: int | None = None
        live_states.add(self)

    @property
    def counters(self) -> list[Variable]:
        return [self.arrays[role] for role in self.plan.formula.counters]

    @property
    def nbytes(self) -> int:
        bookkeeping = [each for each in (self.stamps, self.log) if each is not None]
        return sum(map(bytes_of, [*self.arrays.values(), *bookkeeping]))

    @property
    def decays_by_role(self) -> dict[str, float]:
        """`idle_decays`, by the arrays that they apply to."""
        decays, slots = self.idle_decays or {}, self.plan.formula.rule.slots
        return {slot.name: decays[slot.idle_decay] for slot in slots if slot.idle_decay in decays}

    @property
    def has_varying_decay(self) -> bool:
        return self.plan.formula.has_last_step and self.idle_decays is None

    @property
    def moves_idle_rows(self) -> bool:
        """Whether rows that a batch doesn't use must change: by a whole pass, or deferred."""
        formula, rule = self.plan.formula, self.plan.formula.rule
        if self.plan.is_lazy:
            return False
        is_constrained = self.variable.constraint is not None
        if not rule.still_when_idle or formula.has_weight_decay or is_constrained:
            return True
        return has_idle_decay(rule) and (self.has_varying_decay or not formula.has_last_step)

    def variables_for(self, formula: AnyFormula) -> list[Variable]:
        """Returns the variable behind each of the formula's arrays."""
        roles = [array.name for array in formula.arrays[1:]]
        return [self.variable, *(self.stamps if r == STAMP else self.arrays[r] for r in roles)]

    @property
    def initial_values(self) -> dict[str, float]:
        values = {spec.role: spec.initial for spec in self.plan.specs}
        copies = AVERAGE, *(self.keras_side.copies if self.keras_side else ())
        return {role: values.get(role, 0) for role in self.arrays if role not in copies}

    def check_resettable(self) -> None:
        pass

    def fresh_rows(self, rows: Rows) -> dict[str, Tensor]:
        values = super().fresh_rows(rows)
        if frozen := self.plan.frozen:
            for role in self.plan.formula.counters:
                values[role] = ops.where(frozen.holds(rows.ids), FROZEN, values[role])
        return values

    # All rows

    def replan(self, plan: Plan, idle_decays: dict[str, float] | None) -> None:
        """Follows a change of an argument. What rows have missed counts as under the old one."""
        before = self.plan.frozen
        if self.needs_settling(plan, idle_decays):
            self.settle(self.idle_decays)
        self.plan, self.idle_decays = plan, idle_decays
        if before != plan.frozen:
            vars(self).pop("reset_rows", None)
            self.mark_frozen()

    def needs_settling(self, plan: Plan, idle_decays: dict[str, float] | None) -> bool:
        """Whether `replan` has to read or write the arrays."""
        has_other_decays = self.plan.formula.has_last_step and self.idle_decays not in (
            None,
            idle_decays,
        )
        return has_other_decays or bool(self.counters and self.plan.frozen != plan.frozen)

    def complete(
        self, given: Container[str], idle_decays: Mapping[str, float] | None = None
    ) -> None:
        """Ends a restore, so that the arrays agree with the weights, the step and the frozen rows.

        Args:
            given: The roles that the source had.
            idle_decays: Those of the source, if its rows have missed others than ours would.
        """
        storage = self.backend.storage
        if LAST_STEP in given and idle_decays and idle_decays != self.idle_decays:
            self.settle(idle_decays)
        lacking = [role for role in self.plan.formula.counters if role not in given]
        self._set_counters(lambda time, now: time * 0 + now, lacking)
        if AVERAGE in self.arrays and AVERAGE not in given:
            storage.assign(self.arrays[AVERAGE], first_average(self.variable))
        self.mark_frozen()
        self.restored_at = keras_internals.step_count(self.optimizer)

    def settle(self, decays: Mapping[str, float] | None, only_frozen: bool = False) -> None:
        """Applies the decay that rows with a `last_step` have missed."""
        formula, frozen = self.plan.formula, self.plan.frozen
        if not (formula.has_last_step and decays and (size := self.variable.shape[0])):
            return

        def settle_rows(rows: Rows) -> None:
            old = self.read_rows(rows)
            time, now = old[LAST_STEP], self._now(LAST_STEP)
            is_due = frozen.holds(rows.ids) if frozen and only_frozen else time > FROZEN
            missed = ops.where(is_due, steps_since(time, now), 0)
            new = {LAST_STEP: ops.where(is_due, now, time)}
            for slot in formula.rule.slots:
                if slot.idle_decay:
                    value, decay = old[slot.name], decays[slot.idle_decay]
                    column = as_column(missed, len(value.shape))
                    new[slot.name] = after_idling(value, decay, column, formula.dtype)
            self.write_rows(rows, new)

        def settle() -> None:
            for_each_slice(settle_rows, self.variable, written, 4 * per_row)

        roles = [LAST_STEP, *(slot.name for slot in formula.rule.slots if slot.idle_decay)]
        written, per_row = [self.arrays[role] for role in roles], self.nbytes // size
        self.between_steps(settle, written)()

    def shift_counters(self, steps: int) -> None:
        """Follows a step count that is about to be set, so that no row owes more or less."""
        self.settle(self.idle_decays)
        self._set_counters(
            lambda time, now: ops.where(time > FROZEN, ops.maximum(time + steps, 0), time)
        )

    def sit_out(self, flag: Tensor) -> None:
        """Notes a step with no gradient, which Keras skips, and so is no missed decay."""
        if self.plan.formula.has_last_step:
            storage, counter = self.backend.storage, self.arrays[LAST_STEP]
            with storage.on_device_of(counter):
                time, steps = storage.read(counter), ops.cast(flag, dtype_of(counter))
                new = ops.where(time > FROZEN, time + steps, time)
            storage.write(counter, ops.cast(new, dtype_of(counter)))

    def mark_frozen(self) -> None:
        """Stops the counters of the frozen rows, and starts those of any other."""
        if frozen := self.plan.frozen:
            self.settle(self.idle_decays, only_frozen=True)

        def marked(time: Tensor, now: Tensor) -> Tensor:
            time = ops.where(time > FROZEN, time, now)
            return ops.where(frozen.mask(), FROZEN, time) if frozen else time

        self._set_counters(marked)

    def _set_counters(
        self, function: Callable[[Tensor, Tensor], Tensor], roles: Sequence[str] = COUNTERS
    ) -> None:
        """Rewrites the counters by a function of their times and the step count."""
        storage, roles = self.backend.storage, [role for role in roles if role in self.arrays]

        def write() -> None:
            for role in roles:
                new = function(storage.read(self.arrays[role]), self._now(role))
                storage.write(self.arrays[role], ops.cast(new, dtype_of(self.arrays[role])))

        if roles:
            self.between_steps(write, [self.arrays[role] for role in roles])()

    def _now(self, role: str) -> Tensor:
        now = ops.cast(self.optimizer.iterations, dtype_of(self.arrays[role]))
        return self.backend.storage.to_device_of(ops.convert_to_tensor(now), self.variable)


def first_average(variable: Variable) -> Tensor:
    """An average starts at the weight, so one that has seen no step does no harm if it is used."""
    weight = ops.stop_gradient(ops.convert_to_tensor(variable))
    return ops.copy(ops.cast(weight, compute_dtype(variable)))
