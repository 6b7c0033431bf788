"""Remembers what a rate was compiled with. Keras keeps only the value that a callback has left."""

from keras_sparse_opt.core.tensors import Variable

_START = "_keras_sparse_opt_start"


def starting_value(variable: Variable) -> float | None:
    """Returns the value that a rate or an argument had before the first step, if that was seen."""
    return vars(variable).get(_START)


def set_starting_value(variable: Variable, value: float | None) -> None:
    object.__setattr__(variable, _START, value)
