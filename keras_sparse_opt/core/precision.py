"""Keeps float64 variables in float64.

On JAX and torch, `keras.ops` rounds float64 to float32 unless Keras's `x64_mode` is on, so it is
turned on for the length of a step.
"""

import contextlib
from collections.abc import Sequence

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.tensors import Variable, dtype_of


def keeping_float64(variables: Sequence[Variable]) -> contextlib.AbstractContextManager[None]:
    is_wide = any(dtype_of(variable) == "float64" for variable in variables)
    return keras_internals.x64() if is_wide else contextlib.nullcontext()
