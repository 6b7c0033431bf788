"""`kso.keys` of a JAX array, traced or not."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from keras_sparse_opt.core.key_format import ID_OF_2_TO_THE_63
from keras_sparse_opt_jax.storage import is_traced

stack = jnp.stack


def keys_of(values: jax.Array, padding: int, on_host: Callable[[Any], np.ndarray]) -> jax.Array:
    if not is_traced(values):
        return jnp.asarray(on_host(np.asarray(values)))
    if values.dtype.kind not in "iub":
        raise ValueError(
            f"Expected integers as ids inside `jax.jit`. Received: {values.dtype}. Call `kso.keys` "
            "outside it."
        )
    if values.dtype == "uint64":
        values = jnp.where(values == np.uint64(2**63), np.uint64(ID_OF_2_TO_THE_63 % 2**64), values)
    if values.dtype.itemsize == 8:
        halves = jax.lax.bitcast_convert_type(values, "int32")
    else:
        halves = jnp.stack([values.astype("int32"), -(values < 0).astype("int32")], axis=-1)
    is_padding = jnp.all(halves == np.array([padding], "<i8").view("<i4"), -1, keepdims=True)
    return jnp.where(is_padding, 0, halves ^ np.array([0, -(2**31)], "int32"))
