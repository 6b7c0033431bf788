"""Modes that watch torch's ops, and one that makes up an accelerator."""

import collections
import contextlib

import keras
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from helpers import DEVICE

# Keras gives a meaning of its own to plain "meta".
ACCELERATOR = torch.device("cuda:0" if DEVICE == "gpu" else "meta:1")
_COPIES = (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)


def _tensors(*values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


class Recorder(TorchDispatchMode):
    """`crossed` has the elements of each copy between the host and the accelerator."""

    def __init__(self):
        super().__init__()
        self.calls, self.devices, self.crossed = collections.Counter(), set(), []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.calls[function.overloadpacket.__name__] += 1
        devices = {tensor.device for tensor in _tensors(args, result)}
        self.devices |= {device.type for device in devices}
        if function in _COPIES and devices == {ACCELERATOR, torch.device("cpu")}:
            self.crossed.append(result.numel())
        return result


class _Remote(torch.Tensor):
    """A tensor on the made-up accelerator. It has values, unlike others on a meta device."""

    __torch_function__, is_meta = torch._C._disabled_torch_function_impl, False

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=ACCELERATOR, **layout
        )
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


def _run(function, args, kwargs):
    """Like CUDA, it refuses to mix devices. Like XLA, it has no sparse tensors."""
    tensors, target = _tensors(args, kwargs), kwargs.get("device")
    is_remote = any(isinstance(tensor, _Remote) for tensor in tensors)
    if not is_remote and target != ACCELERATOR:
        return function(*args, **kwargs)
    if function.overloadpacket is torch.ops.aten.to:  # it comes whole where autograd is off
        with _Factories():
            return function.decompose(*args, **kwargs)
    if "sparse" in str(function):
        raise NotImplementedError(f"{function} has no kernel for this device")
    if is_remote and function not in _COPIES and any(t.is_cpu and t.ndim for t in tensors):
        raise RuntimeError(f"{function} expected all tensors to be on the same device")
    own_args, own = tree_map_only(_Remote, lambda tensor: tensor.on_host, (args, dict(kwargs)))
    own.update({"device": torch.device("cpu")} if target == ACCELERATOR else {})
    result = function(*own_args, **own)
    if function is torch.ops.aten.copy_.default:
        return args[0]
    if target not in (None, ACCELERATOR):
        return result
    result = tree_map_only(torch.Tensor, _Remote, result)
    return return_and_correct_aliasing(function, args, kwargs, result)


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


class _FromData(TorchFunctionMode):
    """These two would drop their values for a meta device, before any op is dispatched."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device"):
            return function(*args, **{**kwargs, "device": "cpu"}).to(kwargs["device"])
        return function(*args, **kwargs)


@contextlib.contextmanager
def accelerator():
    """Keras works on the GPU if the tests have one, and otherwise on the made-up accelerator."""
    with contextlib.ExitStack() as stack:
        if DEVICE != "gpu":
            stack.enter_context(_Factories())
            stack.enter_context(_FromData())
        stack.enter_context(keras.device(str(ACCELERATOR)))
        yield
