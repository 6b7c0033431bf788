"""Names and small facts about tensors and variables, the same on every backend."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import keras
from keras import ops

from keras_sparse_opt.core import keras_internals

Tensor: TypeAlias = Any
Variable: TypeAlias = Any  # a keras.Variable, or a bare tf.Variable

# Up to this many elements, a pass over a table costs no more than finding its rows.
SMALL_TABLE = 2**16

SIXTEEN_BIT = {"float16", "bfloat16"}
ITEM_BYTES = {
    "int8": 1,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "int32": 4,
    "int64": 8,
}


def dtype_of(value: Tensor) -> str:
    stored = keras_internals.stored_dtype(value)
    return stored if isinstance(stored, str) else _standardized(value.dtype)


@functools.lru_cache(typed=True)
def _standardized(dtype: Any) -> str:
    return keras.backend.standardize_dtype(dtype)


def dtype_name(value: Any) -> str:
    """Returns the name of an array's or any framework's dtype, and "" for what has none."""
    dtype = getattr(value, "dtype", "")
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def compute_dtype(variable: Variable) -> str:
    """The dtype of the arithmetic on a variable, and of its optimizer state."""
    dtype = dtype_of(variable)
    return "float32" if dtype in SIXTEEN_BIT or dtype == "int8" else dtype


def is_complex_number(value: Any) -> bool:
    """Whether a number, array or tensor is of a complex type."""
    return isinstance(value, complex) or "complex" in dtype_name(value)


def is_schedule(value: Any) -> bool:
    return isinstance(value, keras.optimizers.schedules.LearningRateSchedule)


def is_tensor_or_variable(value: Any) -> bool:
    return isinstance(value, keras.Variable) or ops.is_tensor(value)


def path_of(variable: Variable) -> str:
    return getattr(variable, "path", None) or variable.name.split(":")[0]


def size_of(variable: Variable) -> int:
    return math.prod(variable.shape)


def is_large(variable: Variable) -> bool:
    """Whether a needless pass over it is worth a warning."""
    return size_of(variable) >= 100_000 and variable.shape[0] >= 10_000


def as_column(per_row: Tensor, rank: int) -> Tensor:
    """Reshapes one value a row so that it broadcasts against rows of that rank."""
    return ops.reshape(per_row, (-1,) + (1,) * (rank - 1)) if rank > 1 else per_row


def keeping_float64(variables: Sequence[Variable]) -> contextlib.AbstractContextManager[None]:
    """Returns a scope in which `keras.ops` don't round these variables, as on JAX and torch they
    round float64 unless Keras's `x64_mode` is on."""
    is_wide = "float64" in map(dtype_of, variables)
    return keras_internals.x64() if is_wide else contextlib.nullcontext()
