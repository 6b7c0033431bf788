"""A sparse gradient that stays pooled for our optimizers, and is filled in for anyone else."""

import functools
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from keras import tree

from keras_sparse_opt.core import keras_internals, pooled
from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.runtime.row_access import is_inside
from keras_sparse_opt_torch.storage import on_device_of

_POOLED = "_keras_sparse_opt_pooled"


class _Pooled(torch.Tensor):
    """An empty sparse tensor. Any op on it first gives it its rows, and makes it a plain one."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in tree.flatten((args, kwargs)):
            _fill(each)
        return func(*args, **kwargs or {})


def sparse(like: torch.Tensor, ids: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return torch.sparse_coo_tensor(ids[None], values, like.shape, check_invariants=False)


@functools.cache
def has_sparse_tensors(device: torch.device) -> bool:
    ids = torch.zeros(1, dtype=torch.int64, device=device)
    try:
        with warnings.catch_warnings():  # torch 2.11 gives this once, whatever the arguments
            warnings.filterwarnings("ignore", "Sparse invariant checks")
            sparse(ids, ids, ids.float()).clone()._values()
    except RuntimeError:
        return False
    return True


def filled(like: torch.Tensor, rows: Rows) -> torch.Tensor:
    if rows.pooling is None:
        return sparse(like, rows.ids, rows.values)
    with keras_internals.x64(), on_device_of(rows.values):
        ids, values = rows.ids.long(), pooled.unpooled(rows).values.to(like.dtype)
        if not rows.inside:
            ids, values = ids[is_real := is_inside(ids, like.shape[0])], values[is_real]
    return sparse(like, ids, values)


def holding(empty: torch.Tensor, rows: Rows) -> torch.Tensor:
    vars(empty)[_POOLED], empty.__class__ = (rows, tuple(empty.shape)), _Pooled
    return empty


def set_as_grad(parameter: torch.Tensor, gradient: torch.Tensor) -> None:
    """A later backward pass adds to it without an op that we would see, so it is filled first."""
    reference = weakref.ref(gradient)
    parameter.grad = gradient
    weakref.finalize(gradient, parameter.register_hook(lambda _: _fill(reference())).remove)


def rows_of(gradient: torch.Tensor, shape: Sequence[int]) -> Rows | None:
    rows, held = vars(gradient)[_POOLED] if isinstance(gradient, _Pooled) else (None, None)
    return rows if held == tuple(shape) else None


@torch.compiler.disable
def _fill(tensor: Any) -> None:
    if isinstance(tensor, _Pooled):
        rows, _ = getattr(tensor, _POOLED)
        delattr(tensor, _POOLED)
        tensor.__class__ = torch.Tensor
        with torch.no_grad():
            tensor.copy_(filled(tensor, rows))
