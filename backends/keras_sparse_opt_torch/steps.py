"""Look-ups that catch up on torch, where the rows can simply be overwritten."""

from collections.abc import Callable

import keras
import torch
from keras import ops

from keras_sparse_opt.core.keras_internals import LIST_TORCH_PARAMETERS
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.runtime.steps import Host, Replace, Steps
from keras_sparse_opt_torch.storage import needs_plain_ops


class TorchSteps(Steps):
    def hook_trainer(self, model: keras.Model, host: Host, replace: Replace) -> None:
        def list_parameters(method: Callable[[], None]) -> None:
            with host._unguarded():  # it reads none of their values
                method()

        super().hook_trainer(model, host, replace)
        replace(LIST_TORCH_PARAMETERS, list_parameters)

    def can_look_up(self, ids: Tensor, in_step: bool) -> bool:
        return not needs_plain_ops() and super().can_look_up(ids, in_step)

    def look_up(
        self, table: Variable, ids: Tensor, caught_up: Callable[[Tensor, Tensor], Tensor] | None
    ) -> Tensor:
        ids = ops.convert_to_tensor(ids)
        rows = ops.take(table, ids, axis=0)
        if caught_up:
            with torch.no_grad():  # the look-up's backward pass has no use for the rows
                stored = rows.detach().view(ids.numel(), *table.shape[1:])
                if (new := caught_up(ids.reshape(-1), stored)) is not stored:
                    stored.copy_(new)
        return rows
