"""The arrays that any optimizer keeps for the rows of one variable."""

import functools
from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np
from keras import ops

from keras_sparse_opt.core import interrupts, keras_internals, precision, stock
from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of
from keras_sparse_opt.rules.formula import AVERAGE
from keras_sparse_opt.runtime.backend import Backend


class RowArrays:
    """Reads, writes and resets given rows of them. By itself it serves a stock optimizer.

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
        """What each array is known to hold for a row that was never used, an average aside."""
        return stock.initial_values(self.optimizer, self.arrays.keys() - {AVERAGE})

    def read_rows(self, rows: Rows) -> dict[str, Tensor]:
        """The rows of each array, as they are stored."""
        return {role: self.backend.rows.gather(array, rows) for role, array in self.arrays.items()}

    def write_rows(self, rows: Rows, values: Mapping[str, Tensor]) -> None:
        for role, value in values.items():
            array = self.arrays[role]
            self.backend.rows.scatter(array, rows, ops.cast(value, dtype_of(array)))

    def fresh_rows(self, rows: Rows) -> dict[str, Tensor]:
        """Each array's values for rows that were never used. An average holds their weights."""
        count, arrays = rows.ids.shape[0], self.arrays
        values = {
            role: filled((count, *arrays[role].shape[1:]), value, dtype_of(arrays[role]))
            for role, value in self.initial_values.items()
        }
        if AVERAGE in arrays:
            values[AVERAGE] = self.backend.rows.gather(self.variable, rows)
        return values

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
    ) -> Callable[..., None]:
        """`Control.between_steps`, on each copy of the variable and on its device."""
        backend, step = self.backend, keras_internals.step_variable(self.optimizer)
        others = [self.variable, *self.arrays.values(), step, *read]
        others = [each for each in others if not any(each is own for own in written)]

        def on_device(*arguments: Tensor) -> None:
            with backend.storage.on_device_of(self.variable):
                function(*arguments)

        compiled = backend.control.between_steps(on_device, written, others, in_place)

        @interrupts.held_back()
        def run(*arguments: Tensor) -> None:
            with precision.keeping_float64([self.variable]), keras_internals.no_autocast():
                backend.replicas.on_each(lambda: compiled(*arguments), [self.variable])

        return run


def rows_at(ids: Tensor, inside: bool = False) -> Rows:
    """Distinct rows, with no values. An id outside the table is padding."""
    return Rows(ops.convert_to_tensor(ids), ops.zeros((0,)), distinct=True, inside=inside)


def padded(ids: np.ndarray, size: int) -> np.ndarray:
    """JAX compiles for each count of ids, so there are few counts. It would copy for a lone id."""
    extra = 2 ** (max(len(ids), 2) - 1).bit_length() - len(ids)
    return np.pad(ids, (0, extra), constant_values=size).astype("int32")


def row_writer(backend: Backend, variable: Variable) -> Callable[[np.ndarray, np.ndarray], None]:
    """A function that sets distinct rows of any variable in place, outside a step."""
    pads = backend.rows.needs_static_shapes()

    def write(ids: Tensor, values: Tensor) -> None:
        with backend.storage.on_device_of(variable):
            values = ops.cast(ops.convert_to_tensor(values), dtype_of(variable))
            backend.rows.scatter(variable, rows_at(ids, inside=not pads), values)

    compiled = backend.control.between_steps(write, [variable], [], True)

    @interrupts.held_back()
    def run(ids: np.ndarray, values: np.ndarray) -> None:
        ids = padded(ids, variable.shape[0]) if pads else ids.astype("int32")
        if extra := len(ids) - len(values):
            values = np.pad(values, [(0, extra), *[(0, 0)] * (values.ndim - 1)])
        with precision.keeping_float64([variable]), keras_internals.no_autocast():
            backend.replicas.on_each(lambda: compiled(ids, values), [variable])

    return run


def filled(shape: Sequence[int], value: float, dtype: str) -> Tensor:
    """`ops.full` would round the value to float32."""
    if dtype == "float64":
        return ops.convert_to_tensor(np.full(shape, value), dtype)
    return ops.full(shape, value, dtype)
