"""Look-ups that catch up on torch, where the rows can simply be overwritten."""

from collections.abc import Callable, Sequence

import torch
from keras import ops

from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.runtime.steps import Steps
from keras_sparse_opt_torch.storage import needs_plain_ops


class TorchSteps(Steps):
    smallest_table = 2**20

    def can_look_up(self, operands: Sequence[Tensor], in_step: bool, is_pending: bool) -> bool:
        return is_pending and not needs_plain_ops() and super().can_look_up(operands, in_step, True)

    def look_up(
        self, table: Variable, ids: Tensor, caught_up: Callable[[Tensor, Tensor], Tensor] | None
    ) -> Tensor:
        ids = ops.convert_to_tensor(ids)
        rows = ops.take(table.value, ids, axis=0)
        if caught_up:
            with torch.no_grad():  # the look-up's backward pass has no use for the rows
                stored = rows.detach().view(ids.numel(), *table.shape[1:])
                if (new := caught_up(ids.reshape(-1), stored)) is not stored:
                    stored.copy_(new)
        return rows
