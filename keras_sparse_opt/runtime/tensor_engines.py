"""The engines that run a formula with tensor operations. They take every update."""

import dataclasses
from collections.abc import Sequence

from keras_sparse_opt.core import causes
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Dense
from keras_sparse_opt.core.tensors import SMALL_TABLE, Tensor, size_of
from keras_sparse_opt.runtime import tensor_step
from keras_sparse_opt.runtime.engine import Engine, Job, Read, Update, Work
from keras_sparse_opt.runtime.row_access import RowAccess


class NativeEngine(Engine):
    """Sums repeats, gathers the rows, evaluates the formula and scatters the results."""

    path = "native"

    def __init__(self, rows: RowAccess) -> None:
        self.rows = rows

    def prepare(self, works: Sequence[Work], forced: str) -> list[Job[Work]]:
        return [Job(work) for work in works]

    def run(self, jobs: Sequence[Job[Update]], forced: str) -> None:
        self.step_all([self._summed(job.work, forced) for job in jobs])

    def read(self, job: Job[Read]) -> Tensor:
        return tensor_step.read(self.rows, job.work)

    def step_all(self, updates: Sequence[Update]) -> None:
        """Their repeats have been summed. A framework overrides this with what it does better."""
        for update in updates:
            self.step(update)

    def step(self, update: Update) -> None:
        tensor_step.step(self.rows, update)

    def _summed(self, update: Update, forced: str) -> Update:
        rows, variable = update.gradient, update.variables[0]
        if isinstance(rows, Dense) or rows.distinct:
            return update
        if forced != "auto" or size_of(variable) > SMALL_TABLE:
            return dataclasses.replace(update, gradient=self.rows.merge(rows, variable.shape[0]))
        masked = Dense(self.rows.densify(rows, variable), self.rows.named(rows, variable))
        return dataclasses.replace(update, gradient=masked)


class PortableEngine(NativeEngine):
    """The same on plain `RowAccess`, which has `keras.ops` alone. It is the reference."""

    path = "portable"

    def copy_cause(self, update: Update) -> Cause | None:
        return causes.PORTABLE
