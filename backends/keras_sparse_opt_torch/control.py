"""Keeps a step out of `torch.compile`, and tells when it is like an earlier one."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from keras_sparse_opt.core.gradients import Dense
from keras_sparse_opt.core.keras_internals import stateless_scope, stored_value, torch_device
from keras_sparse_opt.runtime.engine import Read, Work
from keras_sparse_opt.runtime.interface import Control, Result
from keras_sparse_opt_torch.storage import is_capturing, kind_of, needs_plain_ops


class TorchControl(Control):
    transform_modules = "torch.utils.checkpoint", "torch._functorch.vmap"

    @torch.compiler.disable  # it would break its graph at every line
    def uncompiled(self, function: Callable[..., Result], *args: Any) -> Result:
        return function(*args)

    def recomputed(self, function: Callable[..., Result]) -> Callable[..., Result]:
        if needs_plain_ops() or not torch.is_grad_enabled():
            return function
        return functools.partial(
            checkpoint, function, use_reentrant=False, preserve_rng_state=False
        )

    def signature(self, works: Sequence[Work]) -> Hashable | None:
        if stateless_scope() is not None or is_capturing():
            return None
        facts: list[Any] = [torch_device()]
        first: dict[int, int] = {}  # the first work that has each history, dict and list
        for place, work in enumerate(works):
            batch, scalars = work.batch, work.scalars
            facts += weakref.ref(work.formula), work.salt, kind_of(batch.values)
            facts += work.kind if isinstance(work, Read) else work.table, type(batch)
            facts += first.setdefault(id(scalars), place), first.setdefault(id(work.history), place)
            if first[id(scalars)] == place:
                facts += map(kind_of, scalars.values())
            if isinstance(batch, Dense):
                facts.append(batch.mask is None)
            else:
                facts += kind_of(batch.ids), batch.distinct
                if pooling := batch.pooling:
                    facts += pooling.is_single, kind_of(pooling.bags), kind_of(pooling.weights)
            facts.append(has_variables := first.setdefault(id(work.variables), place))
            for tensor in map(stored_value, work.variables if has_variables == place else ()):
                is_aligned = not (tensor.is_cuda and tensor.data_ptr() % 16)
                facts += type(tensor), tensor.shape, tensor.dtype, tensor.device
                facts.append(is_aligned and tensor.is_contiguous())
        return tuple(facts)
