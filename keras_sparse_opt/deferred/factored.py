"""A table that defers its idle steps under `Adafactor`, whose step needs sums over all rows."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from keras import ops

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.gradients import Dense, Gradient, Rows
from keras_sparse_opt.core.tensors import ITEM_BYTES, Tensor, Variable, dtype_of
from keras_sparse_opt.deferred.history import History, Moment, new_bookkeeping
from keras_sparse_opt.deferred.table import DeferredTable, Formulas
from keras_sparse_opt.rules import adafactor
from keras_sparse_opt.rules.adafactor import ROW_FACTOR, Factors
from keras_sparse_opt.runtime.engine import Update
from keras_sparse_opt.runtime.tensor_engines import new_values
from keras_sparse_opt.state.moving import for_each_slice
from keras_sparse_opt.state.table import TableState


class FactoredTable(DeferredTable):
    """Keeps running sums for as long as steps are pending, as nobody else can write it then.

    Attributes:
        sums: The sum of the weights' squares, what rounding has lost of that, and the mean of the
            row factors. A step that finds nothing pending takes them anew.
    """

    needs_gradient = True

    def __init__(self, state: TableState, formulas: Formulas, history: History, owner: Any) -> None:
        variable, dtype = state.variable, formulas.step.dtype
        self.rows = state.arrays[ROW_FACTOR]
        self.columns = keras_internals.factors_of(state.optimizer, variable)[1]
        self.derived, self.derived_from = [state.arrays["velocity"]], [self.columns]
        storage = state.backend.storage
        self.sums = new_bookkeeping(storage, variable, "sums", _no_sums, (1, 3), dtype)
        super().__init__(state, formulas, history, owner)

    @property
    def bookkeeping(self) -> list[Variable]:
        return [*super().bookkeeping, self.sums]

    def _fresh_values(self) -> list[Tensor]:
        return [*super()._fresh_values(), ops.cast(_no_sums(), dtype_of(self.sums))]

    @contextlib.contextmanager
    def writing(self, ids: Tensor) -> Iterator[None]:
        """Takes a whole pass, so that the next step takes the sums anew."""
        with self.as_stored():
            self.catch_up()
            yield

    def step(self, gradient: Gradient, moment: Moment) -> Update:
        access, storage, size = self.backend.rows, self.backend.storage, self.variable.shape[0]
        with storage.on_device_of(self.variable):
            if isinstance(gradient, Dense):  # accumulation's, which is zero outside its mask
                ids = ops.where(gradient.mask, ops.arange(size, dtype="int32"), size)
                gradient = Rows(ids, gradient.values, distinct=True)
            rows = gradient if gradient.distinct else access.merge(gradient, size)
            is_new = ops.equal(storage.read(self.flag), 0)
            self.backend.control.run_if(is_new, self._measure, [*self.variables, self.sums])
            return super().step(self._change_of(rows, moment), moment)

    def _measure(self) -> None:
        storage = self.backend.storage
        weights, mean = storage.read(self.variable), ops.mean(storage.read(self.rows))
        squares = ops.sum(ops.einsum("ij,ij->i", weights, weights))  # with no copy of the table
        storage.write(self.sums, ops.stack([squares, ops.zeros_like(squares), mean])[None])

    def _change_of(self, rows: Rows, moment: Moment) -> Rows:
        """Returns what the rows' weights lose in this step, and moves the sums on."""
        access, storage, formula = self.backend.rows, self.backend.storage, self.formulas.step
        scalars = {
            name: storage.to_device_of(storage.tensor(value, formula.dtype), self.variable)
            for name, value in moment.after.items()
            if name in _SCALARS and value is not None
        }
        stored = [access.gather(variable, rows) for variable in self.variables]
        work = self._catch_up_at_moment(rows, moment)
        weights, factors, *_ = new_values(work, stored, None, rows.ids)
        squares, error, mean = ops.unstack(storage.read(self.sums)[0])
        lost = (
            scalars["weight_decay"] * scalars["learning_rate"] if formula.has_weight_decay else 0.0
        )
        gained, old = (
            squares * lost * (lost - 2),
            Factors(factors, storage.read(self.columns), mean),
        )
        size = self.variable.shape[0]
        change, total, new = adafactor.change_of(rows.values, old, squares + gained, size, scalars)
        # Kahan's summation, as a step's share of the sum may be below its last bit.
        gained += error + total - 2 * (1 - lost) * ops.sum(weights * change)
        sums = squares + gained, gained - ((squares + gained) - squares), new.mean
        storage.write(self.sums, ops.stack(sums)[None])
        storage.write(self.columns, new.columns)
        rows = dataclasses.replace(rows, ids=access.after(rows.ids, [gained]), values=change)
        self._stepped = rows, new.rows
        return rows

    def follow_clock(self, now: Tensor) -> None:
        if stepped := vars(self).pop("_stepped", None):  # the update has stamped these rows
            with self.backend.storage.on_device_of(self.variable):
                self.backend.rows.scatter(self.rows, *stepped)
        super().follow_clock(now)

    def _pass(self) -> None:
        """Keras keeps the product of the factors too, though it never reads that."""
        super()._pass()
        access, storage = self.backend.rows, self.backend.storage
        columns, mean = storage.read(self.columns), ops.mean(storage.read(self.rows))

        def multiply(rows: Rows) -> None:
            factors = Factors(access.gather(self.rows, rows), columns, mean)
            access.scatter(self.derived[0], rows, adafactor.second_moment(factors))

        row_bytes = self.variable.shape[1] * ITEM_BYTES[dtype_of(self.variable)]
        for_each_slice(multiply, self.variable, self.derived, 2 * row_bytes + 24)


_SCALARS = (
    "rate",
    "beta",
    "epsilon_1",
    "epsilon_2",
    "clip_threshold",
    "learning_rate",
    "weight_decay",
)


def _no_sums() -> Tensor:
    return ops.zeros((1, 3))
