"""The one way in which rows of any variable are read, written and copied outside a step.

A large array is moved in place and a slice at a time, so that little more memory is needed. Rows
are numbered in the whole table, so for a sharded one all processes make each call alike.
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
from keras_sparse_opt.core.shards import Shard, is_local, own_places, shard_of, whole_shape
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of, keeping_float64, path_of
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.runtime.interface import Kind

SLICES = 256  # of a large array
LEAST_SLICE = 2**20  # bytes; smaller ones would spend their time in Python

_SHARE = 0.04  # of the table's bytes, for the temporaries of one slice


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


def bytes_of(variable: Variable) -> int:
    return math.prod(variable.shape) * numpy_dtype(dtype_of(variable)).itemsize


def slices_of(size: int, row_bytes: int, share: int = SLICES) -> Iterator[slice]:
    """Yields slices that each have a power of two of rows: of a large array, 1/`share` at most."""
    length = 2 ** (max(size // share, LEAST_SLICE // row_bytes, 1).bit_length() - 1)
    return (slice(start, min(start + length, size)) for start in range(0, size, length))


def is_spread(variable: Variable) -> bool:
    """Whether other processes have rows of the variable that this one lacks."""
    return (current_backend().shards.held(variable) or Shard(0)).shards > 1


class Held:
    """The rows of a variable that this process has, as an array that takes their places.

    Attributes:
        first: Where the variable stores the first of them.
    """

    def __init__(self, variable: Variable) -> None:
        self.variable, self.path, self.trainable = variable, path_of(variable), variable.trainable
        self.shard = current_backend().shards.held(variable) or Shard(variable.shape[0])
        self.shape = self.shard.count_below(self.shard.size), *variable.shape[1:]
        self.dtype, self.first = dtype_of(variable), 0 if is_local(variable) else self.shard.rows(0)

    def __getitem__(self, places: Any) -> np.ndarray:
        if isinstance(places, np.ndarray):
            return current_backend().storage.to_host(self.variable, places + self.first)
        start, stop, _ = (slice(None) if places is ... else places).indices(self.shape[0])
        stored = slice(start + self.first, stop + self.first)
        return current_backend().storage.to_host(self.variable, stored)


def held(variable: Variable) -> Any:
    """Returns the variable, or else its `Held` if it is sharded."""
    return Held(variable) if current_backend().shards.held(variable) else variable


def read_rows(source: Any, rows: Any = ...) -> np.ndarray:
    """Returns the rows at a slice or at some ids, on the host. It may be a view, so don't keep it.

    Args:
        source: A variable, a number that stands for every row, or anything that takes an index.
    """
    if not isinstance(source, keras.Variable):
        return np.asarray(source) if isinstance(source, float | int) else source[rows]
    if (own := held(source)) is source:
        return current_backend().storage.to_host(source, rows)
    if (shard := own.shard).shards == 1:
        return own[rows]
    if not isinstance(rows, np.ndarray):
        rows = np.arange(*(slice(None) if rows is ... else rows).indices(shard.size))
    result = np.empty((len(rows), *own.shape[1:]), numpy_dtype(own.dtype))
    is_own = shard.owners(rows) == shard.number
    parts, _ = current_backend().shards.gathered((is_own, own[shard.places(rows[is_own])]))
    for its, values in parts:
        result[its] = values
    return result


def check_whole(variables: Sequence[Variable], is_export: bool = False) -> None:
    """Raises if a file can't get all of a sharded table from this process."""
    for variable in variables:
        if shard_of(variable) and (is_export or is_spread(variable)):
            raise NotImplementedError(
                f"Expected all of '{variable.path}' {'on one device' if is_export else 'here'}. "
                "Received: a table that is sharded. Nothing was written. Save it with "
                "`kso.Checkpoints`, and restore that in one process to save or export it whole."
            )


def savable(variable: Variable) -> Any:
    """Returns what one of Keras's files must get for a variable: all of it, as on one device."""
    check_whole([variable])
    return read_rows(variable) if shard_of(variable) else variable


def copy_rows(
    source: Any, target: Variable, rows: np.ndarray | None = None, fresh: Any = None
) -> None:
    """Sets a variable from a source, in the variable's own dtype.

    Args:
        source: As for `read_rows`.
        rows: For each of the target's rows, its id in the source. By default, the same.
        fresh: Another source, for the rows whose id is outside the first. By default they stay.
    """
    backend, shape, dtype = current_backend(), whole_shape(target), dtype_of(target)
    is_whole = bytes_of(target) <= LEAST_SLICE or isinstance(source, np.ndarray | float | int)
    if source is target and rows is None:
        return
    # A source of the shape that is stored needs no exchange. That may be a shard of the same rows.
    is_alike = rows is None and shard_of(source) in (None, shard_of(target))
    if shard_of(target):
        is_alike = is_alike and getattr(source, "shape", None) == target.shape
        is_whole = is_alike and is_local(target)
    if isinstance(source, keras.Variable) and backend.replicas.spans_processes(source):
        if is_alike:  # no host may have all of it
            with backend.storage.on_device_of(target):
                return backend.storage.assign(target, ops.cast(ops.copy(source.value), dtype))
        source = source if shard_of(source) else source.numpy()
    if is_whole and rows is None and not shard_of(source):
        values = np.broadcast_to(read_rows(source), target.shape).astype(numpy_dtype(dtype))
        with keeping_float64([target]):
            return backend.storage.assign(target, values)
    source, write = np.array(read_rows(source)) if source is target else source, row_writer(target)
    row_bytes = bytes_of(target) // target.shape[0] if math.prod(shape) else 0
    for part in slices_of(shape[0], row_bytes) if row_bytes else ():
        places = np.arange(part.start, part.stop)
        if rows is None:
            write(places, read_rows(source, part))
            continue
        ids = np.pad(rows[part], (0, len(places) - len(rows[part])), constant_values=-1)
        is_kept = (ids >= 0) & (ids < whole_shape(source)[0])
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
        is_own, ids = own_places(variable, ids)
        if count := len(ids):
            ids = padded(ids, variable.shape[0]) if pads else ids.astype("int32")
            given = np.zeros((len(ids), *variable.shape[1:]), numpy_dtype(dtype))
            given[:count] = values[is_own] if np.ndim(values) and is_own is not ... else values
            compiled(ids, given)

    compiled = outside_steps(scatter, variable, [variable], (), True, (row_writer, None))
    return write


def outside_steps(
    function: Callable[..., None],
    table: Variable,
    written: Sequence[Variable],
    read: Sequence[Variable] = (),
    in_place: bool = False,
    kind: Kind | None = None,
) -> Callable[..., None]:
    """Returns `Control.between_steps` of a function, for each copy of a table and on its device."""
    backend = current_backend()
    read = [variable for variable in (table, *read) if not any(variable is v for v in written)]

    def on_device(*arguments: Tensor) -> None:
        with backend.storage.on_device_of(table):
            function(*arguments)

    compiled = backend.control.between_steps(on_device, written, read, in_place, kind)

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
    if isinstance(start, int) and start + count <= size:
        ids = ops.arange(start, start + count, dtype="int32")
    else:  # a plain sum might overflow int32
        ids = (ops.arange(count, dtype="int32") + (start - size)) % size
    return Rows(ids, ids[:0], distinct=True, inside=True)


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
    allowed = max(_SHARE * bytes_of(table), LEAST_SLICE)
    slices = math.ceil(size / max(allowed // bytes_per_row, 2))  # XLA copies for a lone id
    count = math.ceil(size / slices)

    def run(index: Tensor) -> None:
        with backend.storage.on_device_of(table):
            function(slice_at(index * count, count, size))

    backend.control.repeat(slices, run, written)
