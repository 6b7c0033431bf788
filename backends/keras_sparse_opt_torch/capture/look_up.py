"""The autograd node of an attached table's look-up on the host.

Its forward pass reads each row once, where torch's own op would read it before the catch-up does.
For a small batch its backward pass gives the rows itself, and so needs no hook.
"""

from collections.abc import Callable
from typing import Any

import torch

from keras_sparse_opt.core.keras_internals import stored_value
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt_torch.bags import ids_on_host

NAME = "_LookUpBackward"


def looked_up(table: Variable, ids: Tensor, read: Callable[..., Tensor]) -> Tensor | None:
    """Returns `read(matrix, ids, spare)` with a gradient, or `None` if torch's op has to serve.

    `read` gets a vector of ids that are all in the table, and may fill and return `spare`.
    """
    flat = ids_on_host(table, ids) if len(table.shape) == 2 else None
    return None if flat is None else _LookUp.apply(stored_value(table), ids, flat, read)


class _LookUp(torch.autograd.Function):
    """Capture may set `gives_rows` on the node, to a function that says whether it still should."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, ids: Tensor, flat: Tensor, read: Any) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.set_materialize_grads(False)
        ctx.ids, ctx.shape, ctx.gives_rows = ids, matrix.shape, None
        rows = torch.empty((*ids.shape, matrix.shape[1]), dtype=matrix.dtype, device="cpu")
        into = rows.view(len(flat), -1)
        if (found := read(matrix, flat, into)) is not into:
            into.copy_(found)
        return rows

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return None, None, None, None
        (ids,), (size, width) = ctx.saved_tensors, ctx.shape
        if torch.is_grad_enabled() or not (ctx.gives_rows and ctx.gives_rows()):
            whole = torch.ops.aten.embedding_dense_backward(gradient, ids, size, -1, False)
            return whole, None, None, None
        # Copies, as the caller may refill its ids, and other tables may get this same gradient.
        copy: Any = {"copy": True, "memory_format": torch.contiguous_format}
        parts = ids.to(torch.int64, **copy).view(1, -1), gradient.to(**copy).view(-1, width)
        return torch.sparse_coo_tensor(*parts, ctx.shape, check_invariants=False), None, None, None
