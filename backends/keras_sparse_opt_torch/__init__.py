"""keras_sparse_opt on torch."""

from keras_sparse_opt_torch.backend import Backend

__all__ = ["Backend"]
