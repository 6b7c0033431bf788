"""Gradient accumulation: a micro-step adds its rows to a buffer, and marks them as seen."""

from collections.abc import Sequence

from keras import ops

from keras_sparse_opt.core.gradients import Dense, Gradient
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of
from keras_sparse_opt.rules.declaration import Rule, State
from keras_sparse_opt.rules.formula import Formula
from keras_sparse_opt.runtime import dispatch
from keras_sparse_opt.runtime.backend import Backend
from keras_sparse_opt.runtime.engine import Update
from keras_sparse_opt.training.plans import Plan

BUFFER, SEEN, PRESENT = "gradient_accumulator", "seen", "present"


def _add(mean: Tensor, seen: Tensor, gradient: Tensor, steps: Tensor) -> tuple[Tensor, float]:
    return mean + gradient / steps, 1.0


# Stated as a rule, a micro-step gets every path, and so costs O(batch).
_RULE = Rule(_add, [State(SEEN, per="row")])
_FORMULAS = {dtype: Formula(_RULE, dtype, row_wise=True) for dtype in ("float32", "float64")}


class Accumulator:
    """`present` holds a 1 for each of `plans` that has had a gradient since the last update."""

    def __init__(self, backend: Backend, plans: Sequence[Plan], present: Variable) -> None:
        self.backend, self.plans, self.present = backend, plans, present
        self.storage = backend.storage

    def add(self, gradients: dict[int, Gradient], steps: int, forced: str) -> None:
        """`gradients` is keyed by position in `plans`."""
        scalars = {"steps": float(steps)}
        updates = []
        for index, gradient in gradients.items():
            plan = self.plans[index]
            formula = _FORMULAS[plan.formula.dtype]
            variables = [plan.extra[BUFFER], plan.extra[SEEN]]
            if isinstance(gradient, Dense) and gradient.used is not None:
                gradient = Dense(gradient.values, gradient.used)
            updates.append(Update(formula, variables, gradient, scalars, table=plan.table))
        paths = dispatch.run(self.backend, updates, forced)
        for index, path in zip(gradients, paths, strict=True):
            self.plans[index].path = path
        present = ops.convert_to_tensor([float(i in gradients) for i in range(len(self.plans))])
        present = ops.cast(present, dtype_of(self.present))
        self.storage.write(self.present, ops.maximum(self.storage.read(self.present), present))

    def was_present(self, index: int) -> Tensor:
        return self.storage.read(self.present)[index] > 0

    def means(self, surely_present: Sequence[int]) -> dict[int, Gradient]:
        """The averaged gradients, masked to the rows that take a step."""
        means: dict[int, Gradient] = {}
        for index, plan in enumerate(self.plans):
            seen = self.storage.read(plan.extra[SEEN]) > 0
            if not plan.moves_idle_rows:
                mask = seen
            elif index in surely_present:
                mask = None
            else:
                with self.storage.on_device_of(plan.variable):
                    mask = ops.broadcast_to(self.was_present(index), tuple(seen.shape))
            used = seen if plan.moves_idle_rows and plan.formula.charges else None
            means[index] = Dense(self.storage.read(plan.extra[BUFFER]), mask, used=used)
        return means

    def reset(self) -> None:
        buffers = [plan.extra[name] for plan in self.plans for name in (BUFFER, SEEN)]
        for variable in (*buffers, self.present):
            self.storage.clear(variable)

    def adopt_sums(self, steps: int) -> None:
        """Takes over buffers that a stock optimizer has filled with sums of dense gradients."""
        self.present.assign(ops.ones_like(self.present.value))
        for plan in self.plans:
            with self.storage.on_device_of(plan.variable):
                _adopt_sum(plan, steps)


def _adopt_sum(plan: Plan, steps: int) -> None:
    buffer, seen = plan.extra[BUFFER], plan.extra[SEEN]
    buffer.assign(buffer / steps)
    marked = plan.with_idle_rows(Dense(buffer.value))
    mask = marked.mask if marked.used is None else marked.used
    seen.assign(ops.ones_like(seen.value) if mask is None else ops.cast(mask, dtype_of(seen)))
