"""keras_sparse_opt on JAX."""

from keras_sparse_opt_jax.backend import Backend

__all__ = ["Backend"]
