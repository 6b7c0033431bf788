"""`kso.keys` of a JAX array, traced or not."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from keras_sparse_opt_jax.storage import is_traced


def keys_of(values: jax.Array, padding: int, on_host: Callable[[Any], np.ndarray]) -> jax.Array:
    if not is_traced(values):
        return jnp.asarray(on_host(np.asarray(values)))
    if not jnp.issubdtype(values.dtype, jnp.integer):
        raise ValueError(
            f"Expected integers as ids inside `jax.jit`. Received: {values.dtype}. Call `kso.keys` "
            "outside it."
        )
    if values.dtype.itemsize == 8:
        halves = jax.lax.bitcast_convert_type(values, "int32")
    else:
        halves = jnp.stack([values.astype("int32"), -(values < 0).astype("int32")], axis=-1)
    is_padding = jnp.all(halves == np.array([padding], "<i8").view("<i4"), -1, keepdims=True)
    return jnp.where(is_padding, 0, halves ^ np.array([0, -(2**31)], "int32"))
