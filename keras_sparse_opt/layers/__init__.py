"""Keras layers."""

from keras_sparse_opt.layers.embedding_bag import EmbeddingBag

__all__ = ["EmbeddingBag"]
