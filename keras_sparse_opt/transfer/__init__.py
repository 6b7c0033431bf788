"""`warm_start`, which carries a training run from one model into another."""

from keras_sparse_opt.transfer.warm import warm_start

__all__ = ["warm_start"]
