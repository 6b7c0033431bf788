"""Keras layers."""

from keras_sparse_opt.layers.dynamic_embedding import DynamicEmbedding
from keras_sparse_opt.layers.embedding_bag import EmbeddingBag
from keras_sparse_opt.layers.embedding_collection import EmbeddingCollection
from keras_sparse_opt.layers.sampled_softmax import SampledSoftmax

__all__ = ["DynamicEmbedding", "EmbeddingBag", "EmbeddingCollection", "SampledSoftmax"]
