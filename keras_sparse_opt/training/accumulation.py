"""Gradient accumulation: a micro-step adds its rows to a buffer, and marks them as seen."""

from collections.abc import Container, Mapping, Sequence

import numpy as np
from keras import ops

from keras_sparse_opt.core.gradients import Dense, Gradient
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of
from keras_sparse_opt.rules.declaration import Rule, State
from keras_sparse_opt.rules.formula import Formula
from keras_sparse_opt.runtime import dispatch
from keras_sparse_opt.runtime.backend import Backend
from keras_sparse_opt.runtime.engine import Update
from keras_sparse_opt.state.table import BUFFER, SEEN, TableState
from keras_sparse_opt.training.idle_rows import with_idle_rows

PRESENT = "present"


def _add(mean: Tensor, seen: Tensor, gradient: Tensor, steps: Tensor) -> tuple[Tensor, float]:
    return mean + gradient / steps, 1.0


# Stated as a rule, a micro-step gets every path, and so costs O(batch).
_RULE = Rule(_add, [State(SEEN, per="row")])
_FORMULAS = {dtype: Formula(_RULE, dtype, row_wise=True) for dtype in ("float32", "float64")}


class Accumulator:
    """`present` holds a 1 for each of `states` that has had a gradient since the last update."""

    def __init__(self, backend: Backend, states: Sequence[TableState], present: Variable) -> None:
        self.backend, self.states, self.present = backend, states, present
        self.storage = backend.storage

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

    def was_present(self, state: TableState) -> Tensor:
        return self.storage.read(self.present)[self.states.index(state)] > 0

    def means(self, surely_present: Container[TableState]) -> dict[TableState, Gradient]:
        """The averaged gradients, masked to the rows that take a step."""
        means: dict[TableState, Gradient] = {}
        for state in self.states:
            seen = self.storage.read(state.arrays[SEEN]) > 0
            if not state.moves_idle_rows:
                mask = seen
            elif state in surely_present:
                mask = None
            else:
                with self.storage.on_device_of(state.variable):
                    mask = ops.broadcast_to(self.was_present(state), tuple(seen.shape))
            used = seen if state.moves_idle_rows and state.plan.formula.has_l2 else None
            means[state] = Dense(self.storage.read(state.arrays[BUFFER]), mask, used=used)
        return means

    def reset(self) -> None:
        buffers = [state.arrays[role] for state in self.states for role in (BUFFER, SEEN)]
        for variable in (*buffers, self.present):
            self.storage.clear(variable)

    def resume(self, is_under_way: bool) -> None:
        """Follows buffers that have come from another optimizer, which may have filled them."""
        self.storage.assign(self.present, np.full(self.present.shape, float(is_under_way)))

    def adopt_sums(self, steps: int, is_under_way: bool) -> None:
        """Takes over buffers that a stock optimizer has filled with sums of dense gradients."""
        self.resume(is_under_way)
        for state in self.states:
            buffer, seen = state.arrays[BUFFER], state.arrays[SEEN]
            with self.storage.on_device_of(state.variable):
                buffer.assign(buffer / steps)
                marked = with_idle_rows(state, Dense(buffer.value))
                mask = marked.mask if marked.used is None else marked.used
                mask = ops.ones(seen.shape) if mask is None else ops.cast(mask, dtype_of(seen))
                seen.assign(mask * float(is_under_way))
