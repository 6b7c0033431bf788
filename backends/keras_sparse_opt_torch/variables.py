"""Reaches the tensor inside a Keras variable.

Private API: `Variable._value`, as `value` takes longer than a small update, and the current
`StatelessScope`.
"""

import torch
from keras.src.backend.common.stateless_scope import get_stateless_scope

from keras_sparse_opt.tensors import Variable


def read(variable: Variable) -> torch.Tensor:
    return variable._value if get_stateless_scope() is None else variable.value


def writable(variable: Variable) -> torch.Tensor:
    """The tensor to write the variable's new value into."""
    if (scope := get_stateless_scope()) is None:
        return variable._value
    scope.add_update((variable, variable.value.clone()))  # it belongs to the caller
    return variable.value


def is_on_host(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values can be read for free. A subclass may have none."""
    return tensor.is_cpu and type(tensor) in (torch.Tensor, torch.nn.Parameter)
