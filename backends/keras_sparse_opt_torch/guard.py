"""Guards the parameters themselves, which torch hands out freely. They call back from any op.

Private API: `DisableTorchFunctionSubclass`, and the `CompileContext` of `torch.compile`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from keras import tree

from keras_sparse_opt.core.keras_internals import stored_value
from keras_sparse_opt.core.tensors import Variable
from keras_sparse_opt.runtime.guard import Guard
from keras_sparse_opt.runtime.steps import current_step

_CALLBACK = "_keras_sparse_opt_callback"

# The functions and attributes that neither read nor write a tensor's values.
_HARMLESS = frozenset(
    """
    grad _grad grad_fn backward requires_grad requires_grad_ is_leaf register_hook _backward_hooks
    register_post_accumulate_grad_hook
    _post_accumulate_grad_hooks shape size dim ndim numel nelement __len__ __hash__ dtype device
    layout is_cpu is_cuda is_meta is_sparse is_floating_point is_complex element_size new_empty
    """.split()  # noqa: SIM905
)


class TorchGuard(Guard):
    def cover(self, variables: Sequence[Variable], callback: Callable[[], None]) -> None:
        def outside_steps() -> None:
            """A step asks for `variable.value` just to reach its `grad`."""
            if not (torch.compiler.is_compiling() or current_step.get().lags):
                callback()

        super().cover(variables, outside_steps)

    def cover_tensors(
        self, variables: Sequence[Variable], callback: Callable[[], None] | None
    ) -> None:
        for parameter in map(stored_value, variables):
            if callback and type(parameter) is torch.nn.Parameter:
                vars(parameter)[_CALLBACK], parameter.__class__ = callback, _Lagging
            elif not callback and vars(parameter).pop(_CALLBACK, None):
                parameter.__class__ = torch.nn.Parameter


class _Lagging(torch.nn.Parameter):
    """The class of a parameter while its rows lag. Once it has called back, it is a plain one."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_attribute = getattr(func, "__name__", None) in ("__get__", "__set__")
        name = getattr(func.__self__ if is_attribute else func, "__name__", None)
        if name not in _HARMLESS and not _is_dynamo_inspecting():
            _call_back(tree.flatten((args, kwargs)))
            if not any(isinstance(each, cls) for each in tree.flatten((args, kwargs))):
                return func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _call_back([self])
        return torch.nn.Parameter.__reduce_ex__(self, protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        _call_back([self])
        return torch.nn.Parameter.__deepcopy__(self, memo)


def _call_back(values: Sequence[Any]) -> None:
    for value in values:
        if isinstance(value, _Lagging):
            vars(value)[_CALLBACK]()


def _is_dynamo_inspecting() -> bool:
    """It asks much of each tensor in a frame that it compiles, and reads the values of none."""
    if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        return False  # the op is the model's own
    return torch._guards.CompileContext.try_get() is not None
