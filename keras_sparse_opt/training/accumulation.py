"""Gradient accumulation: a micro-step adds its rows to a buffer, and marks them as seen.

The updating step takes a large table's rows from its `IdLog`, and passes over any other variable.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from keras import ops

from keras_sparse_opt.core.gradients import Dense, Gradient, Rows
from keras_sparse_opt.core.tensors import SMALL_TABLE, Tensor, Variable, dtype_of, size_of
from keras_sparse_opt.rules.declaration import Rule, State
from keras_sparse_opt.rules.formula import BUFFER, SEEN, Formula
from keras_sparse_opt.runtime import dispatch
from keras_sparse_opt.runtime.backend import Backend
from keras_sparse_opt.runtime.engine import Update
from keras_sparse_opt.runtime.patches import Patches
from keras_sparse_opt.state.table import TableState
from keras_sparse_opt.training.id_log import IdLog

PRESENT = "present"


def _add(mean: Tensor, seen: Tensor, gradient: Tensor, steps: Tensor) -> tuple[Tensor, float]:
    return mean + gradient / steps, 1.0


# Stated as a rule, a micro-step gets every path, and so costs O(batch).
_RULE = Rule(_add, [State(SEEN, per="row")])
_FORMULAS = {dtype: Formula(_RULE, dtype, row_wise=True) for dtype in ("float32", "float64")}


# For each table whose rows an update takes from its log: their count, and the most that it takes.
Logged: TypeAlias = Mapping[TableState, tuple[Tensor, Tensor]]


class Accumulator:
    """`present` holds a 1 for each of `states` that has had a gradient since the last update."""

    def __init__(
        self, backend: Backend, states: Sequence[TableState], present: Variable, patches: Patches
    ) -> None:
        self.backend, self.states, self.present = backend, states, present
        self.storage = backend.storage
        large = [s for s in states if s.plan.is_table and size_of(s.variable) > SMALL_TABLE]
        self.logs = {state: IdLog(state, patches) for state in large}

    def add(
        self, gradients: Mapping[TableState, Gradient], steps: int, forced: str
    ) -> list[dispatch.Path]:
        scalars, updates = {"steps": float(steps)}, []
        for state, gradient in gradients.items():
            formula = _FORMULAS[state.plan.formula.dtype]
            variables = [state.arrays[BUFFER], state.arrays[SEEN]]
            if isinstance(gradient, Dense) and gradient.used is not None:
                gradient = Dense(gradient.values, gradient.used)
            updates.append(Update(formula, variables, gradient, scalars, table=state.plan.is_table))
        paths = dispatch.run(self.backend, updates, forced)
        present = ops.convert_to_tensor([float(state in gradients) for state in self.states])
        present = ops.cast(present, dtype_of(self.present))
        self.storage.write(self.present, ops.maximum(self.storage.read(self.present), present))
        return paths

    def ways_to_update(
        self, gradients: Mapping[TableState, Gradient], deferring: Container[TableState]
    ) -> list[tuple[Tensor, Logged]]:
        """Logs the micro-step. Returns each way with the flag for it, of which just one is true."""
        logged, fits = {}, ops.convert_to_tensor(True)
        for state, log in self.logs.items():
            gradient = gradients.get(state)
            if not isinstance(gradient, Dense) and (
                state in deferring or not state.moves_idle_rows
            ):
                count = log.append(gradient)
                logged[state] = count, (capacity := log.capacity(count, gradient))
                fits = ops.logical_and(fits, count <= capacity)
        return [(fits, logged), (ops.logical_not(fits), {})] if logged else [(fits, {})]

    def was_present(self, state: TableState) -> Tensor:
        return self.storage.read(self.present)[self.states.index(state)] > 0

    def means(
        self,
        states: Iterable[TableState],
        logged: Logged,
        present: Container[TableState],
        deferring: Container[TableState],
    ) -> dict[TableState, Gradient]:
        """The averaged gradients, of the rows that take a step or masked to them."""
        means: dict[TableState, Gradient] = {}
        for state in states:
            if state in logged:
                means[state] = self.logs[state].mean(*logged[state])
                continue
            seen = self.storage.read(state.arrays[SEEN]) > 0
            steps_all = state.moves_idle_rows and state not in deferring
            if not steps_all:
                mask = seen
            elif state in present:
                mask = None
            else:
                with self.storage.on_device_of(state.variable):
                    mask = ops.broadcast_to(self.was_present(state), tuple(seen.shape))
            used = seen if steps_all and state.plan.formula.has_l2 else None
            mean = self.storage.read(state.arrays[BUFFER])
            means[state] = Dense(
                self.storage.tensor(mean, state.plan.formula.dtype), mask, used=used
            )
        return means

    def reset(self, means: Mapping[TableState, Gradient]) -> None:
        """Ends an accumulation. The rows that these were read from are cleared."""
        for each in self.logs.values():
            each.restart()
        for state, mean in means.items():
            if log := self.logs.get(state):
                log.clear(mean if isinstance(mean, Rows) else None)
            else:
                self.storage.clear(state.arrays[BUFFER])
                self.storage.clear(state.arrays[SEEN])
        self.storage.clear(self.present)

    def forget_ids(self) -> None:
        """Follows a restore of the buffers."""
        for log in self.logs.values():
            log.lose()

    def resume(self, is_under_way: bool, knows_rows: bool) -> None:
        """Follows buffers that have come from another optimizer, which may have filled them.

        Args:
            knows_rows: That one has also marked the rows that it has seen, as no stock one does.
        """
        self.storage.assign(self.present, np.full(self.present.shape, float(is_under_way)))
        self.forget_ids()
        for state in self.states if is_under_way and not knows_rows else ():
            buffer, seen = state.arrays[BUFFER], state.arrays[SEEN]
            with self.storage.on_device_of(state.variable):
                marked = with_idle_rows(state, Dense(buffer.value))
                mask = marked.mask if marked.used is None else marked.used
                seen.assign(ops.ones(seen.shape) if mask is None else ops.cast(mask, "float32"))


def with_idle_rows(state: TableState, gradient: Dense) -> Dense:
    """Marks the all-zero rows as idle, where that makes a difference."""
    plan, values = state.plan, gradient.values
    if not plan.is_table or (state.moves_idle_rows and not plan.formula.has_l2):
        return gradient
    with state.backend.storage.on_device_of(state.variable):
        axes, used = tuple(range(1, len(state.variable.shape))), values != 0
        used = ops.any(used, axes) if axes else used
    return Dense(values, used=used) if state.moves_idle_rows else Dense(values, mask=used)
