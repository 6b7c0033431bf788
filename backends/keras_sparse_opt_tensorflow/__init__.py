"""keras_sparse_opt on TensorFlow."""

from keras_sparse_opt_tensorflow.backend import Backend

__all__ = ["Backend"]
