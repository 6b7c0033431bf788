"""Keeps the rows' counters true when someone assigns to an optimizer's variables one by one.

A counter holds a step count, and stands for the decay that its row's state has yet to get. So a new
step count, or new state, must either come with new counters or find nothing owed.
"""

import functools
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.tensors import Variable
from keras_sparse_opt.runtime.patches import Patches, before_assign
from keras_sparse_opt.state.table import TableState


class CounterWatch:
    """Sees each `assign` to the step count, to a counter and to state that decays."""

    def __init__(
        self, optimizer: keras.optimizers.Optimizer, states: Sequence[TableState], patches: Patches
    ) -> None:
        self.optimizer, self.step = optimizer, keras_internals.step_variable(optimizer)
        self.states = [state for state in states if state.counters]
        self.storage = states[0].backend.storage
        # The step count at which each table's counters were last given, by a restore in progress.
        self.given_at: dict[TableState, int] = {}
        watch = functools.partial(before_assign, patches)
        watch(self.step, self._before_step)
        for state in self.states:
            for counter in state.counters:
                watch(counter, functools.partial(self._before_counter, state, counter))
            for slot in state.plan.formula.rule.slots:
                if slot.idle_decay:
                    watch(state.arrays[slot.name], functools.partial(self._before_slot, state))

    def _count(self, *variables: Variable) -> int | None:
        """Returns the step count, or `None` while a loop hands its values back or is traced."""
        if not all(map(self.storage.is_current, (self.step, *variables))):
            return None
        value = self.storage.awaited(self.storage.read(self.step))
        return None if value is None else int(value)

    def _before_counter(self, state: TableState, counter: Variable, value: Any) -> None:
        if (count := self._count(counter)) is not None:
            self.given_at[state] = count

    def _before_slot(self, state: TableState, value: Any) -> None:
        count = self._count(state.variable, *state.arrays.values())
        if count not in (None, 0, self.given_at.get(state)):
            state.settle(state.idle_decays)

    def _before_step(self, value: Any) -> None:
        arrays = [v for state in self.states for v in (state.variable, *state.arrays.values())]
        given_at, self.given_at = self.given_at, {}
        if (old := self._count(*arrays)) is None:
            return
        new = int(ops.convert_to_numpy(value))
        period = self.optimizer.gradient_accumulation_steps or 1
        for state in self.states:
            if given_at.get(state) == old:
                self.given_at[state] = new
            elif new // period != old // period:
                state.shift_counters(new // period - old // period)
