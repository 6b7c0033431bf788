"""Reaches the tensor inside a Keras variable, whose `value` takes longer than a small update."""

import torch

from keras_sparse_opt.keras_internals import stateless_scope, stored_value
from keras_sparse_opt.tensors import Variable


def read(variable: Variable) -> torch.Tensor:
    return stored_value(variable) if stateless_scope() is None else variable.value


def writable(variable: Variable) -> torch.Tensor:
    """The tensor to write the variable's new value into."""
    if (scope := stateless_scope()) is None:
        return stored_value(variable)
    scope.add_update((variable, variable.value.clone()))  # it belongs to the caller
    return variable.value


def is_on_host(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values can be read for free. A subclass may have none."""
    return tensor.is_cpu and type(tensor) in (torch.Tensor, torch.nn.Parameter)
