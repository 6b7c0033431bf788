"""Keras callbacks."""

from keras_sparse_opt.callbacks.evict import Evict

__all__ = ["Evict"]
