"""The autograd node of an attached table's look-up on the host.

Its forward pass reads each row once, where torch's own op would read it before the catch-up does.
For a small batch its backward pass gives the rows itself, and so needs no hook.
"""

from typing import Any

import torch

from keras_sparse_opt.core.tensors import Tensor
from keras_sparse_opt.runtime.steps import ReadRows
from keras_sparse_opt_torch.bags import in_equal_runs
from keras_sparse_opt_torch.storage import copy_of

NAME = "_LookUpBackward"


def look_up(matrix: Tensor, ids: Tensor, flat: Tensor, read: ReadRows | None) -> Tensor:
    """Returns the rows that `read` gives, or else the stored ones, with a gradient.

    `flat` has the ids as a vector, and all are in the matrix.
    """
    return _LookUp.apply(matrix, ids, flat, read)


class _LookUp(torch.autograd.Function):
    """Capture may set `gives_rows` on the node, to a function that says whether it still should."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, ids: Tensor, flat: Tensor, read: Any) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.set_materialize_grads(False)
        ctx.ids, ctx.shape, ctx.gives_rows = ids, (shape := matrix.shape), None
        rows = matrix.new_empty((*ids.shape, shape[1]))
        into = rows.view(flat.numel(), shape[1])
        found = read(flat, into) if read else in_equal_runs(matrix.detach(), flat, 1)
        if found is not into:
            into.copy_(found)
        return rows

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return None, None, None, None
        (ids,), (size, width) = ctx.saved_tensors, ctx.shape
        if torch.is_grad_enabled() or not (ctx.gives_rows and ctx.gives_rows()):
            flat, whole = ids.flatten().long(), gradient.new_zeros(size, width)  # int32 is slower
            return whole.index_add_(0, flat, gradient.reshape(len(flat), width)), None, None, None
        # Copies, as the caller may refill its ids, and other tables may get this same gradient.
        parts = copy_of(ids, torch.int64).view(1, -1), copy_of(gradient).view(-1, width)
        return torch.sparse_coo_tensor(*parts, ctx.shape, check_invariants=False), None, None, None
