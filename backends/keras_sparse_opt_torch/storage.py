"""Variables on torch. It reaches inside them, as `value` takes longer than a small update."""

import contextlib
import functools
from typing import Any

import keras
import ml_dtypes
import numpy as np
import torch

from keras_sparse_opt.core.keras_internals import stateless_scope, stored_value, torch_device
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of, path_of
from keras_sparse_opt.runtime.interface import Storage
from keras_sparse_opt.runtime.patches import plain_class

_PLAIN = torch.Tensor, torch.nn.Parameter
_LAZILY = 2**18  # bytes
_NUMBERS: dict[torch.dtype, Any] = {torch.float32: np.float32, torch.int32: int, torch.int64: int}


def read(variable: Variable) -> torch.Tensor:
    return stored_value(variable) if stateless_scope() is None else variable.value


def writable(variable: Variable) -> torch.Tensor:
    """The tensor to write the variable's new value into."""
    if (scope := stateless_scope()) is None:
        return stored_value(variable)
    scope.add_update((variable, variable.value.clone()))  # it belongs to the caller
    return variable.value


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor is of no subclass, which might have no memory of its own."""
    return type(tensor) in _PLAIN or plain_class(tensor) in _PLAIN


def is_on_host(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values can be read for free."""
    return tensor.is_cpu and is_plain(tensor)


def copy_of(tensor: torch.Tensor, *kind: Any) -> torch.Tensor:
    """A contiguous copy, on the device and of the dtype in `kind` if it has those.

    A large one is made only if its source is written to, or is still held at the step.
    """
    if not kind and tensor.nbytes >= _LAZILY and is_on_host(tensor) and tensor.is_contiguous():
        memory = tensor.untyped_storage()
        if memory.nbytes() == tensor.nbytes and memory.resizable() and not memory.is_shared():
            return torch._lazy_clone(tensor)
    return tensor.to(*kind, copy=True, memory_format=torch.contiguous_format)


def kind_of(tensor: Any) -> Any:
    if isinstance(tensor, torch.Tensor):
        return type(tensor), tensor.shape, tensor.dtype, tensor.device
    return type(tensor)


def is_capturing() -> bool:
    """Whether the running code is being recorded as a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def other_device(tensor: torch.Tensor) -> str | None:
    """The tensor's device, unless that is the one on which Keras works."""
    if (name := torch_device()) == "cpu" and tensor.is_cpu:
        return None
    device, current = tensor.device, _parsed(name)
    index = current.index
    if index is None:
        index = torch.cuda.current_device() if tensor.is_cuda else device.index
    is_current = device.type == current.type and device.index in (None, index)
    return None if is_current else str(device)


def on_device_of(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    return keras.device(str(tensor.device))


@functools.cache
def _parsed(name: str) -> torch.device:
    return torch.device("xla" if name == "tpu" else name)


@functools.lru_cache(256)
def _vector(numbers: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.tensor(numbers, dtype=dtype, device=device)


def needs_plain_ops() -> bool:
    """Whether torch is recording the ops, or `torch.func` is transforming them, as in a `vmap`."""
    is_recorded = torch.jit.is_tracing() or torch.compiler.is_exporting()
    return is_recorded or torch._C._are_functorch_transforms_active()


class TorchStorage(Storage):
    read = staticmethod(read)

    def tensor(self, value: Any, dtype: str | None = None) -> Tensor:
        if isinstance(value, torch.Tensor):
            kind = getattr(torch, dtype) if dtype else value.dtype
            return value if value.dtype == kind else value.to(kind)
        return super().tensor(value, dtype)

    def like(self, numbers: tuple[int, ...], tensor: Tensor) -> Tensor:
        make = _vector.__wrapped__ if needs_plain_ops() or not is_plain(tensor) else _vector
        return make(numbers, tensor.dtype, tensor.device)

    def host_value(self, tensor: Tensor) -> np.ndarray | None:
        return tensor.detach().numpy() if is_on_host(tensor) else None

    def awaited(self, tensor: Tensor) -> np.ndarray | None:
        has_values = is_plain(tensor) and not tensor.is_meta
        return tensor.detach().cpu().numpy() if has_values else None

    def number(self, scalar: Tensor) -> Tensor:
        kind = _NUMBERS.get(scalar.dtype)
        is_free = is_on_host(scalar) and not needs_plain_ops()
        return kind(scalar.item()) if kind and is_free else scalar

    def other_device(self, variable: Variable) -> str | None:
        with torch._C.DisableTorchFunctionSubclass():  # a guard would run for each attribute
            return other_device(read(variable))

    def to_device_of(self, value: Any, variable: Variable) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            device = read(variable).device if isinstance(value, torch.Tensor) else None
        return value if device is None or value.device == device else value.to(device)

    def check_supported(self, variable: Variable) -> None:
        is_sharded = isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel)
        if is_sharded or type(variable.value).__name__ == "DTensor":
            raise NotImplementedError(
                "On torch, keras_sparse_opt expects whole variables on each rank. Received: "
                f"'{path_of(variable)}' under `ModelParallel`. Use `DataParallel`, or shard the "
                "table on the JAX backend."
            )

    def to_host(self, variable: Variable, rows: Any) -> np.ndarray:
        tensor = read(variable).detach()[rows].cpu()
        if not hasattr(ml_dtypes, dtype := dtype_of(variable)):
            return tensor.numpy()
        bits = tensor.view(getattr(torch, f"uint{8 * tensor.element_size()}"))
        return bits.numpy().view(getattr(ml_dtypes, dtype))

    def write(self, variable: Variable, value: Tensor) -> None:
        writable(variable).copy_(value)

    def assign(self, variable: Variable, value: Any) -> None:
        """Sets a variable from an array without the copy that Keras would make."""
        is_array = isinstance(value, np.ndarray) and value.dtype == np.float32
        super().assign(
            variable, torch.from_numpy(value) if is_array and value.flags.carray else value
        )

    def increment(self, variable: Variable) -> None:
        writable(variable).add_(1)

    def clear(self, variable: Variable) -> None:
        writable(variable).zero_()

    def random_state(self) -> bytes:
        return torch.get_rng_state().numpy().tobytes()

    def set_random_state(self, state: bytes) -> None:
        if state:
            torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
