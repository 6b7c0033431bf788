"""A sampled softmax's losses in one autograd node, as torch would pass over the scores for each op.

The gradient of a score is its softmax times a number for the example. That number moves to the
narrow operands of the products, so the backward pass does nothing else with the scores.
"""

from typing import Any

import torch
from torch.autograd import forward_ad

from keras_sparse_opt.core.tensors import Tensor
from keras_sparse_opt_torch.storage import needs_plain_ops


def sampled_losses(
    hidden: Tensor, rows: Tensor, offsets: Tensor, left_out: Tensor | None
) -> Tensor | None:
    """`RowAccess.sampled_losses`. Plain ops serve mixed precision and forward derivatives."""
    operands = hidden, rows, offsets
    if needs_plain_ops() or torch._C._is_any_autocast_enabled() or not len(hidden):
        return None
    for each in operands:
        if each.dtype != hidden.dtype or forward_ad.unpack_dual(each).tangent is not None:
            return None
    return _SampledLosses.apply(*operands, left_out)


def _scored(hidden: Tensor, rows: Tensor, offsets: Tensor, left_out: Tensor | None) -> Any:
    """Returns the softmax of the negatives, and the log of their odds against the label."""
    count, lowest = len(hidden), torch.finfo(hidden.dtype).min / 2  # -inf for all would give NaN
    scores = torch.addmm(offsets[count:].clamp(min=lowest), hidden, rows[count:].T)
    scores = scores if left_out is None else scores.masked_fill_(left_out, lowest)
    chances, own = scores.softmax(1), torch.linalg.vecdot(hidden, rows[:count]) + offsets[:count]
    if torch.is_grad_enabled():  # maxima that tie differently would give a wrong derivative
        return chances, scores.logsumexp(1) - own
    return chances, scores.amax(1) - own - chances.amax(1).log()


class _SampledLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *operands: Tensor) -> Tensor:
        chances, odds = _scored(*operands)
        ctx.save_for_backward(*operands, chances, odds)
        return torch.logaddexp(odds, odds.new_zeros(()))

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, rows, offsets, left_out, chances, odds = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph=True: the saved results have no graph
            chances, odds = _scored(hidden, rows, offsets, left_out)
        shares, (own, others) = gradient * odds.sigmoid(), rows.tensor_split([len(hidden)])
        to_hidden = to_rows = None
        if ctx.needs_input_grad[0]:
            to_hidden = (chances @ others - own) * shares[:, None]
        if ctx.needs_input_grad[1]:
            pulls = hidden * shares[:, None]
            to_rows = torch.cat([-pulls, (pulls.T @ chances).T])
        return to_hidden, to_rows, torch.cat([-shares, shares @ chances]), None
