"""Watches the parameters themselves, which torch hands out freely, while their steps are pending.

A parameter then has a class whose `__torch_function__` sees each Python-level use, and a dispatch
key that sees the ops which skip that, such as `torch.tensor`'s and `torch.func`'s. A view that was
taken earlier has neither, so a table that has one is exposed.
"""

import contextlib
import gc
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._pytree import tree_leaves

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.keras_internals import stored_value
from keras_sparse_opt.runtime.guard import Deferred, Guard
from keras_sparse_opt.runtime.patches import Patches
from keras_sparse_opt_torch.storage import is_capturing, is_plain

_VIEWED = Cause(
    "another tensor or process shares its memory, as a `state_dict()` or a `.detach()` does, and "
    "could read it at any time",
    "Delete that view, or clone it",
    "large",
)

_TABLE = "_keras_sparse_opt_table"
_KEY_NAME = "TESTING_ONLY_GenericWrapper"  # the one key above autograd that torch leaves free
_KEY = torch._C._dispatch_key_parse(_KEY_NAME)
_KEYS = torch._C.DispatchKeySet(_KEY)

# The functions and attributes that neither read nor write a tensor's values.
_HARMLESS = frozenset(
    """
    grad _grad grad_fn backward requires_grad requires_grad_ is_leaf register_hook _backward_hooks
    register_post_accumulate_grad_hook _post_accumulate_grad_hooks shape size dim ndim numel
    nelement __len__ __hash__ dtype device layout is_cpu is_cuda is_meta is_sparse
    is_floating_point is_complex element_size new_empty
    """.split()  # noqa: SIM905
)


class TorchGuard(Guard):
    blindness = None

    def __init__(self) -> None:
        self._library = torch.library.Library("_", "IMPL")
        self._library.fallback(_dispatch, _KEY_NAME)

    def watch_pending(self, table: Deferred, patches: Patches) -> None:
        for parameter in map(stored_value, table.guarded):
            if is_plain(parameter) and parameter.device.type not in ("meta", "xla"):
                _set_key(parameter, True)
                patches.on_undo(_set_key, parameter, False)
            patches.set(parameter, _TABLE, table)
            patches.extend(parameter, _Pending)

    def obstacle(self, table: Deferred) -> Cause | None:
        if is_capturing():  # its replays would leave rows behind without our knowing
            raise ValueError(
                "Expected no CUDA graph around a step that defers idle rows. Received: a capture "
                "of one. Give the optimizer `lazy=True`, or leave the model unattached."
            )
        return super().obstacle(table)

    def exposure(self, table: Deferred) -> Cause | None:
        if not _has_a_view(table):
            return None
        if not table.exposure:
            gc.collect(1)  # torch 2.10 leaves an op's arguments in a cycle, among the young objects
        return _VIEWED if _has_a_view(table) else None

    @contextlib.contextmanager
    def catching_up(self, table: Deferred) -> Iterator[None]:
        """Opens a scope that no tracer or transform sees, and that is no change to autograd."""
        tensors, recording = tuple(map(stored_value, table.guarded)), torch._C._get_tracing_state()
        torch._C._set_tracing_state(None)
        try:
            with (
                super().catching_up(table),
                torch._C._DisableFuncTorch(),
                unset_fake_temporarily(),
                disable_proxy_modes_tracing(),
                torch.autograd._unsafe_preserve_version_counter(tensors),
            ):
                yield
        finally:
            torch._C._set_tracing_state(recording)

    def _unwatched(self) -> contextlib.AbstractContextManager[Any]:
        return Watching(False)

    def _watched_again(self) -> contextlib.AbstractContextManager[Any]:
        return Watching(True)


def _has_a_view(table: Deferred) -> bool:
    for parameter in map(stored_value, table.guarded):
        memory = parameter.untyped_storage()  # which holds the memory too
        is_shared = parameter.is_cpu and memory.is_shared()
        if is_shared or torch._C._storage_Use_Count(memory._cdata) > 2:
            return True
    return False


class Watching:
    """Turns both the class's hook and the key on or off, sooner than a generator would."""

    def __init__(self, is_on: bool) -> None:
        self.is_on = is_on

    def __enter__(self) -> None:
        on, off = torch._C._EnableTorchFunction, torch._C.DisableTorchFunctionSubclass
        self.hook = on() if self.is_on else off()
        self.key = torch._C._SetExcludeDispatchKeyGuard(_KEY, not self.is_on)
        self.hook.__enter__()
        self.key.__enter__()

    def __exit__(self, *error: Any) -> None:
        self.key.__exit__(*error)
        self.hook.__exit__(*error)


class _Pending:
    """The mixin of a parameter whose steps are pending. A catch-up takes it off."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_attribute = getattr(func, "__name__", None) in ("__get__", "__set__")
        name = getattr(func.__self__ if is_attribute else func, "__name__", None)
        if name in _HARMLESS or _is_dynamo_inspecting():
            with torch._C.DisableTorchFunctionSubclass():
                # The attribute runs no op. A backward pass inherits the scope, and its hooks may
                # read the table.
                if name in ("grad", "backward"):
                    return func(*args, **kwargs)
                with torch._C._ExcludeDispatchKeyGuard(_KEYS):
                    return func(*args, **kwargs)
        return _after_catching_up(func, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _before_access(self)
        return self.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        _before_access(self)
        return self.__deepcopy__(memo)


@torch.compiler.disable
def _after_catching_up(func: Any, args: Any, kwargs: Any) -> Any:
    _before_access(args, kwargs)
    if any(isinstance(each, _Pending) for each in tree_leaves((args, kwargs))):
        with Watching(False):  # another thread has taken a step since
            return func(*args, **kwargs)
    result = func(*args, **kwargs)
    if func is torch.Tensor.detach and _is_making_a_parameter():
        return torch.nn.Parameter(result)  # it insists on the type of its argument
    return result


def _is_making_a_parameter() -> bool:
    frames = itertools.islice(keras_internals.frames(), 8)
    return any(frame.f_code is torch.nn.Parameter.__new__.__code__ for frame in frames)


@torch.compiler.disable
def _dispatch(op: Any, *args: Any, **kwargs: Any) -> Any:
    if op.overloadpacket.__name__ not in _HARMLESS and not _is_dynamo_inspecting():
        _before_access(args, kwargs)
    with Watching(False):
        return op(*args, **kwargs)


def _before_access(*values: Any) -> None:
    for value in tree_leaves(values):
        if isinstance(value, _Pending) and (table := vars(value).get(_TABLE)):
            table.before_access()


def _is_dynamo_inspecting() -> bool:
    """Whether Dynamo is asking about a tensor in a frame that it compiles. It reads no value."""
    if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        return False  # the op is the model's own
    return torch._guards.CompileContext.try_get() is not None


class _Keyed(torch.Tensor):
    """A wrapper subclass, which is the only kind of tensor that takes an extra dispatch key."""

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


def _set_key(parameter: torch.Tensor, has_key: bool) -> None:
    """A parameter takes its keys from the data that it is given, here its own memory."""
    with Watching(False), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        kind = {"dtype": parameter.dtype, "device": parameter.device}
        with torch.inference_mode(False), torch.no_grad():
            data = torch.empty(0, **kind)
            if has_key:
                data = torch.Tensor._make_wrapper_subclass(
                    _Keyed, (0,), _extra_dispatch_keys=_KEYS, **kind
                )
            place = parameter.storage_offset(), parameter.shape, parameter.stride()
            data.set_(parameter.untyped_storage(), *place)
            parameter.data = data
