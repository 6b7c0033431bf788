"""Turns what a caller passes as a gradient into a checked `Rows` or `Dense`."""

import numbers
from typing import Any

import numpy as np
from keras import ops, tree

from keras_sparse_opt.core import causes
from keras_sparse_opt.core.gradients import Dense, Gradient, RowGradient, Rows, with_values
from keras_sparse_opt.core.tensors import (
    Tensor,
    Variable,
    compute_dtype,
    dtype_of,
    is_complex_number,
    path_of,
)
from keras_sparse_opt.runtime.backend import Backend
from keras_sparse_opt.runtime.interface import Findings
from keras_sparse_opt.runtime.row_access import are_inside

_ON_THE_HOST = (np.ndarray, np.generic, list, tuple, numbers.Number)


def take_in(
    backend: Backend, gradient: Any, variable: Variable, findings: Findings, forced: str
) -> Gradient | None:
    """Captures and checks one gradient, and casts it to the variable's compute dtype."""
    if gradient is None or isinstance(gradient, Rows | Dense):
        return gradient
    if is_given := isinstance(gradient, RowGradient):
        taken: Gradient = Rows(*gradient)
    elif isinstance(gradient, _ON_THE_HOST):
        taken = Dense(gradient)
    else:
        taken = backend.capture.find(gradient, variable, findings, forced != "dense")
    with backend.storage.on_device_of(variable):
        checked = _checked(backend, taken, variable)
        if forced == "dense" and isinstance(checked, Rows) and not is_given:
            return Dense(backend.rows.densify(checked, variable), cause=causes.TURNED_OFF)
    return checked


def _checked(backend: Backend, taken: Gradient, variable: Variable) -> Gradient:
    storage, dtype = backend.storage, compute_dtype(variable)
    if taken.values is None:
        raise ValueError(f"The values for '{path_of(variable)}' must be a tensor. Received: None")
    values = storage.to_device_of(storage.tensor(_real(taken.values, variable), dtype), variable)
    if isinstance(taken, Dense):
        _check_shape(values, tuple(variable.shape), variable, "The gradient")
        return with_values(taken, values)
    if taken.pooling:  # only a capture makes those, and their ids outside the table are padding
        return with_values(taken, values)
    return _checked_rows(backend, taken, values, variable)


def _real(values: Any, variable: Variable) -> Any:
    """Refuses a complex value, whose imaginary part a cast would drop."""
    if isinstance(values, list | tuple):
        is_complex = any(map(is_complex_number, tree.flatten(values)))
    else:
        is_complex = is_complex_number(values)
    if is_complex:
        raise ValueError(
            f"The gradient for '{path_of(variable)}' must be real. Received: complex values. "
            "Pass their real part."
        )
    return _in_native_order(values)


def _in_native_order(values: Any) -> Any:
    is_swapped = isinstance(values, np.ndarray) and not values.dtype.isnative
    return values.astype(values.dtype.newbyteorder("=")) if is_swapped else values


def _checked_rows(backend: Backend, rows: Rows, values: Tensor, variable: Variable) -> Rows:
    if len(variable.shape) == 0:
        raise ValueError(
            "A row gradient needs a variable of rank 1 or more. Received: the scalar "
            f"'{path_of(variable)}'. Pass its gradient as a plain tensor."
        )
    ids, inside = rows.ids, rows.inside
    if not hasattr(ids, "dtype"):
        ids = np.asarray(ids) if np.size(ids) else np.zeros(np.shape(ids), "int32")
    ids = backend.storage.to_device_of(_in_native_order(ids), variable)
    dtype = ids.dtype.name if isinstance(ids, np.ndarray) else dtype_of(ids)
    if len(ids.shape) != 1 or dtype not in ("int32", "int64"):
        raise ValueError(
            f"The indices for '{path_of(variable)}' must be a vector of int32 or int64. Received: "
            f"shape {tuple(ids.shape)} and dtype {dtype}. Flatten or cast them first."
        )
    shape = (ids.shape[0], *variable.shape[1:])
    if ids.shape[0] == 0 and tuple(values.shape) == (0,):
        values = ops.reshape(values, shape)
    _check_shape(values, shape, variable, "The values of the row gradient")
    # Before any conversion: JAX would wrap an int64 id around into the table.
    known = (
        None if inside else ids if isinstance(ids, np.ndarray) else backend.storage.host_value(ids)
    )
    if known is not None:
        _check_range(known, variable)
        inside = True
    ids = backend.storage.tensor(ids)
    return Rows(ids, values, rows.distinct, inside, rows.cause)


def _check_shape(values: Tensor, expected: tuple[Any, ...], variable: Variable, what: str) -> None:
    if getattr(values.shape, "rank", 0) is None:  # a TensorFlow graph may not know it
        return
    received = tuple(values.shape)
    if received == expected:
        return
    if len(received) != len(expected) or any(
        None not in (a, b) and a != b for a, b in zip(received, expected, strict=True)
    ):
        raise ValueError(
            f"{what} for '{path_of(variable)}' must have shape {expected}. Received: shape "
            f"{received}. A dense gradient is shaped like its variable, and a `RowGradient` has "
            "one row of values for each index."
        )


def _check_range(ids: np.ndarray, variable: Variable) -> None:
    size = variable.shape[0]
    if not are_inside(ids, size):
        bad = ids[(ids < 0) | (ids >= size)][0]
        raise ValueError(
            f"The indices for '{path_of(variable)}' must be in [0, {size}), as it has {size} rows. "
            f"Received: index {bad}. Nothing was written; drop or remap that index."
        )
