"""Keras layers."""

from keras_sparse_opt.layers.embedding_bag import EmbeddingBag
from keras_sparse_opt.layers.embedding_collection import EmbeddingCollection

__all__ = ["EmbeddingBag", "EmbeddingCollection"]
