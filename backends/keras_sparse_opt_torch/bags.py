"""Pooled look-ups on torch."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.tensors import Tensor, Variable, compute_dtype, keeping_float64
from keras_sparse_opt.runtime.bags import Bags, Entries, Reader
from keras_sparse_opt.runtime.row_access import RowAccess, are_inside
from keras_sparse_opt_torch.storage import is_on_host, needs_plain_ops, read

_FLOATS = (torch.float32, torch.float64)
_INTEGERS = (torch.int32, torch.int64)
_SHAPE = "keras_sparse_opt.shape"


class TorchBags(Bags):
    def entries(self, tensor: Tensor) -> Entries | None:
        if tensor.layout == torch.jagged:
            tensor = tensor.contiguous()
            values, lengths = tensor.values(), tensor.offsets().diff()
            bags = torch.repeat_interleave(lengths, output_size=len(values)).int()
            return Entries(values, bags, len(lengths), bags)
        if tensor.layout == torch.strided:
            return None
        matrix = tensor.to_sparse_coo().coalesce()
        return Entries(matrix.values(), matrix.indices()[0].int(), len(matrix), matrix.indices())

    def flat(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(-1)

    def known(self, tensor: Tensor, waits: bool = False) -> np.ndarray | None:
        return None if needs_plain_ops() else super().known(tensor, waits)

    def on_gradient(self, value: Tensor, callback: Callable[[], None]) -> Tensor:
        if value.requires_grad:
            value.register_hook(lambda gradient: callback())
        return value

    def needs_plain_ops(self) -> bool:
        return needs_plain_ops()

    def full_sums(self, table: Variable, ids: Tensor) -> Tensor | None:
        is_plain = ids.ndim == 2 and keras_internals.torch_device() == "cpu"
        if not is_plain or (flat := ids_on_host(table, ids)) is None:
            return None
        sums = in_equal_runs(keras_internals.stored_value(table), flat, ids.shape[1])
        if node := sums.grad_fn:
            node.metadata[_SHAPE] = ids.shape
        return sums

    def pool(
        self, table: Variable, rows: Rows, read_rows: Reader, others: Sequence[Variable] = ()
    ) -> Tensor:
        assert rows.pooling
        if needs_plain_ops():
            return self.plain_sums(table.value, rows, compute_dtype(table))
        matrix, (_, bags, weights, _) = read(table), rows.pooling
        is_padded = not others and rows.inside and bags is None and matrix.dtype in _FLOATS
        return _Pool.apply(matrix, weights, _Parts(self.rows, table, rows, read_rows, is_padded))


def ids_on_host(table: Variable, ids: Tensor) -> Tensor | None:
    """Returns the ids as a vector, if all are in a table whose memory may be read directly."""
    if keras_internals.stateless_scope() or needs_plain_ops() or ids.layout != torch.strided:
        return None
    matrix = keras_internals.stored_value(table)
    if not (is_on_host(matrix) and matrix.dtype in _FLOATS):
        return None
    if not (is_on_host(ids) and ids.dtype in _INTEGERS and ids.numel()):
        return None
    flat = ids.reshape(-1).contiguous()
    return flat if are_inside(flat.numpy(), table.shape[0]) else None


def in_equal_runs(
    matrix: torch.Tensor, ids: torch.Tensor, length: int, weights: torch.Tensor | None = None
) -> torch.Tensor:
    """Sums equal runs of ids. It prefetches, so it beats `torch.embedding` even for single ids."""
    starts = torch.arange(0, len(ids), length, dtype=ids.dtype, device=ids.device)
    return torch.embedding_bag(matrix, ids, starts, False, 0, False, weights)[0]


def summed_ids(node: Any) -> torch.Tensor | None:
    """The matrix of ids, if `full_sums` made this autograd node."""
    shape = node.metadata.get(_SHAPE)
    return None if shape is None else node._saved_indices.view(shape)


@dataclasses.dataclass(slots=True)
class _Parts:
    access: RowAccess
    table: Variable
    rows: Rows
    read: Reader
    is_padded: bool  # and fit for torch's own op


class _Pool(torch.autograd.Function):
    """The table's gradient is dense, unless `take` gets it first."""

    @staticmethod
    def forward(ctx: Any, matrix: torch.Tensor, weights: torch.Tensor | None, parts: _Parts) -> Any:
        ids, pooling = parts.rows.ids, parts.rows.pooling
        ctx.parts, ctx.scope, ctx.taken = parts, keras_internals.stateless_scope(), None
        # So that autograd sees a change to any of them. Catching up is none.
        ctx.save_for_backward(ids, weights, matrix if ctx.needs_input_grad[1] else None)
        if not (parts.is_padded and pooling and len(ids)):
            return parts.read("sum", parts.rows)
        return in_equal_runs(matrix.detach(), ids, len(ids) // pooling.size, weights)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "Expected a plain backward pass through `EmbeddingBag`. Received: "
                "create_graph=True. For higher derivatives, use `Embedding` and a sum."
            )
        parts, dense, dots = ctx.parts, None, None
        taken, ctx.taken = ctx.taken, None
        rows = taken or _rows(ctx, gradient)
        with (
            keras_internals.back_in(ctx.scope),
            keeping_float64([parts.table]),
            parts.access.storage.on_device_of(parts.table),
        ):
            if ctx.needs_input_grad[0] and not taken:
                dense = parts.access.densify(rows, parts.table)
            if ctx.needs_input_grad[1]:
                dots = parts.read("dot", rows)
        return dense, dots, None


def _rows(node: Any, gradient: torch.Tensor) -> Rows:
    ids, weights, _ = node.saved_tensors
    rows = node.parts.rows
    pooling = rows.pooling._replace(weights=None if weights is None else weights.detach())
    return Rows(ids, gradient, inside=rows.inside, pooling=pooling)


def is_pooling(node: Any) -> bool:
    return isinstance(getattr(node, "parts", None), _Parts)


def take(node: Any, gradient: torch.Tensor) -> Rows:
    """The table's gradient in this backward pass, which the node then leaves out."""
    node.taken = _rows(node, gradient)  # a checkpoint unpacks its saved tensors only once
    return node.taken
