"""Checkpoints that hold the rows which have changed since the one before."""

from keras_sparse_opt.checkpoints.manager import Checkpoints

__all__ = ["Checkpoints"]
