"""The arrays that any optimizer keeps for the rows of one variable."""

import functools
from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np
from keras import ops

from keras_sparse_opt.core import keras_internals, stock
from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of, path_of
from keras_sparse_opt.rules.formula import AVERAGE
from keras_sparse_opt.runtime.backend import Backend
from keras_sparse_opt.runtime.interface import Kind
from keras_sparse_opt.state.moving import outside_steps, rows_at


class RowArrays:
    """Reads, writes and resets given rows of a variable's state. By itself it serves a stock rule.

    Attributes:
        arrays: By role.
    """

    def __init__(
        self,
        backend: Backend,
        optimizer: keras.optimizers.Optimizer,
        variable: Variable,
        arrays: dict[str, Variable],
    ) -> None:
        self.backend, self.optimizer = backend, optimizer
        self.variable, self.arrays = variable, arrays

    @property
    def initial_values(self) -> dict[str, float]:
        """The value of each array for a row that was never used, if known, an average aside."""
        return stock.initial_values(self.optimizer, self.arrays.keys() - {AVERAGE})

    def read_rows(self, rows: Rows) -> dict[str, Tensor]:
        """The rows of each array, as they are stored."""
        return {role: self.backend.rows.gather(array, rows) for role, array in self.arrays.items()}

    def write_rows(self, rows: Rows, values: Mapping[str, Tensor]) -> None:
        for role, value in values.items():
            array = self.arrays[role]
            self.backend.rows.scatter(array, rows, ops.cast(value, dtype_of(array)))

    def fresh_rows(self, rows: Rows) -> dict[str, Tensor]:
        """Returns the state of rows that were never used. An array with no first value, as an
        average, holds their weights."""
        count, arrays = rows.ids.shape[0], self.arrays
        values = {
            role: filled((count, *arrays[role].shape[1:]), value, dtype_of(arrays[role]))
            for role, value in self.initial_values.items()
        }
        copies = arrays.keys() - values.keys()
        return values | dict.fromkeys(copies, self.backend.rows.gather(self.variable, rows))

    def check_resettable(self) -> None:
        """Raises unless every array has a row for each of the variable's, with a known start."""
        stock.check_state_is_named(self.optimizer)
        known, rows = {*self.initial_values, AVERAGE}, self.variable.shape[:1]
        if unknown := [r for r, a in self.arrays.items() if r not in known or a.shape[:1] != rows]:
            raise ValueError(
                f"Expected state for each row of '{path_of(self.variable)}', whose first value is "
                f"known. Received: {unknown} of `{type(self.optimizer).__name__}`. Nothing was "
                "written. Train the table with an optimizer from keras_sparse_opt."
            )

    @functools.cached_property
    def reset_rows(self) -> Callable[[Tensor], None]:
        """Gives the rows at some distinct ids their fresh values, outside a step."""

        def reset(ids: Tensor) -> None:
            self.write_rows(rows := rows_at(ids), self.fresh_rows(rows))

        return self.between_steps(reset, list(self.arrays.values()), in_place=True)

    def between_steps(
        self,
        function: Callable[..., None],
        written: Sequence[Variable],
        read: Sequence[Variable] = (),
        in_place: bool = False,
        kind: Kind | None = None,
    ) -> Callable[..., None]:
        """`outside_steps`, for a function that may also read any of the arrays, and the step."""
        step = keras_internals.step_variable(self.optimizer)
        read = [*self.arrays.values(), step, *read]
        return outside_steps(function, self.variable, written, read, in_place, kind)


def filled(shape: Sequence[int], value: float, dtype: str) -> Tensor:
    """Returns a constant tensor, which `ops.full` would round to float32."""
    if dtype == "float64":
        return ops.convert_to_tensor(np.full(shape, value), dtype)
    return ops.full(shape, value, dtype)
