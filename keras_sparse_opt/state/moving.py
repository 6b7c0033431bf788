"""The one way in which rows of any variable are read, written and copied outside a step.

A large array is moved in place and a slice at a time, so that little more memory is needed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import ml_dtypes
import numpy as np
from keras import ops

from keras_sparse_opt.core import interrupts, keras_internals
from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of, keeping_float64
from keras_sparse_opt.runtime.backend import current_backend

SLICES = 256  # of a large array
_LEAST_SLICE = 2**20  # bytes; smaller ones would spend their time in Python

_SHARE = 0.04  # of the table's bytes, for the temporaries of one slice


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


def bytes_of(variable: Variable) -> int:
    return math.prod(variable.shape) * numpy_dtype(dtype_of(variable)).itemsize


def slices_of(size: int, row_bytes: int, share: int = SLICES) -> Iterator[slice]:
    """Yields slices that each have a power of two of rows: of a large array, 1/`share` at most."""
    length = 2 ** (max(size // share, _LEAST_SLICE // row_bytes, 1).bit_length() - 1)
    return (slice(start, min(start + length, size)) for start in range(0, size, length))


def read_rows(source: Any, rows: Any = ...) -> np.ndarray:
    """Returns the rows at a slice or at some ids, on the host. It may be a view, so don't keep it.

    Args:
        source: A variable, a number that stands for every row, or anything that takes an index.
    """
    if isinstance(source, keras.Variable):
        return current_backend().storage.to_host(source, rows)
    return np.asarray(source) if isinstance(source, float | int) else source[rows]


def copy_rows(
    source: Any, target: Variable, rows: np.ndarray | None = None, fresh: Any = None
) -> None:
    """Sets a variable from a source, in the variable's own dtype.

    Args:
        source: As for `read_rows`.
        rows: For each of the target's rows, its id in the source. By default, the same.
        fresh: Another source, for the rows whose id is outside the first. By default they stay.
    """
    backend, shape, dtype = current_backend(), tuple(target.shape), dtype_of(target)
    is_whole = bytes_of(target) <= _LEAST_SLICE or isinstance(source, np.ndarray | float | int)
    if source is target and rows is None:
        return
    if isinstance(source, keras.Variable) and backend.replicas.spans_processes(source):
        if rows is None:  # no host may have all of it
            with backend.storage.on_device_of(target):
                return backend.storage.assign(target, ops.cast(ops.copy(source.value), dtype))
        source = source.numpy()
    if is_whole and rows is None:
        values = np.broadcast_to(read_rows(source), shape).astype(numpy_dtype(dtype))
        with keeping_float64([target]):
            return backend.storage.assign(target, values)
    source, write = np.array(read_rows(source)) if source is target else source, row_writer(target)
    for part in slices_of(shape[0], bytes_of(target) // shape[0]) if math.prod(shape) else ():
        places = np.arange(part.start, part.stop)
        if rows is None:
            write(places, read_rows(source, part))
            continue
        ids = np.pad(rows[part], (0, len(places) - len(rows[part])), constant_values=-1)
        is_kept = (ids >= 0) & (ids < source.shape[0])
        write(places[is_kept], read_rows(source, ids[is_kept]))
        if fresh is not None:
            write(places[~is_kept], read_rows(fresh, places[~is_kept]))


def row_writer(variable: Variable) -> Callable[[np.ndarray, Any], None]:
    """Returns a function that takes distinct ids and their values, and sets those rows in place."""
    access, dtype = current_backend().rows, dtype_of(variable)
    pads = access.needs_static_shapes()

    def scatter(ids: Tensor, values: Tensor) -> None:
        values = ops.cast(ops.convert_to_tensor(values), dtype)
        access.scatter(variable, rows_at(ids, inside=not pads), values)

    def write(ids: np.ndarray, values: Any) -> None:
        if count := len(ids):
            ids = padded(ids, variable.shape[0]) if pads else ids.astype("int32")
            given = np.zeros((len(ids), *variable.shape[1:]), numpy_dtype(dtype))
            given[:count] = values
            compiled(ids, given)

    compiled = outside_steps(scatter, variable, [variable], in_place=True)
    return write


def outside_steps(
    function: Callable[..., None],
    table: Variable,
    written: Sequence[Variable],
    read: Sequence[Variable] = (),
    in_place: bool = False,
) -> Callable[..., None]:
    """Returns `Control.between_steps` of a function, for each copy of a table and on its device."""
    backend = current_backend()
    read = [variable for variable in (table, *read) if not any(variable is v for v in written)]

    def on_device(*arguments: Tensor) -> None:
        with backend.storage.on_device_of(table):
            function(*arguments)

    compiled = backend.control.between_steps(on_device, written, read, in_place)

    @interrupts.held_back()
    def run(*arguments: Tensor) -> None:
        with keeping_float64([table]), keras_internals.no_autocast():
            backend.replicas.on_each(lambda: compiled(*arguments), [table])

    return run


def rows_at(ids: Tensor, inside: bool = False) -> Rows:
    """Distinct rows, with no values. An id outside the table is padding."""
    return Rows(ops.convert_to_tensor(ids), ops.zeros((0,)), distinct=True, inside=inside)


def padded(ids: np.ndarray, size: int) -> np.ndarray:
    """Pads ids to a power of two, as JAX compiles for each count and copies for a lone id."""
    extra = 2 ** (max(len(ids), 2) - 1).bit_length() - len(ids)
    return np.pad(ids, (0, extra), constant_values=size).astype("int32")


def slice_at(start: Tensor, count: int, size: int) -> Rows:
    """`count` rows from `start` on, wrapping round at the table's end. It has no values."""
    ids = ops.arange(count, dtype="int32") + (start - size)  # a sum might overflow int32
    return Rows(ids % size, ops.zeros((0,)), distinct=True, inside=True)


def for_each_slice(
    function: Callable[[Rows], None],
    table: Variable,
    written: Sequence[Variable],
    bytes_per_row: int,
) -> None:
    """Calls a function on slices that cover the table. The last may take some rows again.

    Args:
        written: The variables that the function writes.
        bytes_per_row: What the function allocates for each row of its slice.
    """
    backend, size = current_backend(), table.shape[0]
    allowed = max(_SHARE * bytes_of(table), _LEAST_SLICE)
    slices = math.ceil(size / max(allowed // bytes_per_row, 2))  # XLA copies for a lone id
    count = math.ceil(size / slices)

    def run(index: Tensor) -> None:
        with backend.storage.on_device_of(table):
            function(slice_at(index * count, count, size))

    backend.control.repeat(slices, run, written)
