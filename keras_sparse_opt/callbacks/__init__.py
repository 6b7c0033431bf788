"""Keras callbacks."""

from keras_sparse_opt.callbacks.checkpoint import Checkpoint
from keras_sparse_opt.callbacks.periodic import Evict

__all__ = ["Checkpoint", "Evict"]
