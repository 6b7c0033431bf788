"""The look-ups of an attached table on torch."""

from collections.abc import Sequence
from typing import Any

import torch
from keras import ops

from keras_sparse_opt.core.keras_internals import stateless_scope, stored_value, torch_device
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.runtime.engine import forced_path
from keras_sparse_opt.runtime.guard import Deferred
from keras_sparse_opt.runtime.row_access import are_inside
from keras_sparse_opt.runtime.steps import ReadRows, ShortCut, Steps
from keras_sparse_opt_torch.bags import ids_on_host
from keras_sparse_opt_torch.capture.look_up import look_up
from keras_sparse_opt_torch.guard import Watching
from keras_sparse_opt_torch.storage import needs_plain_ops


class TorchSteps(Steps):
    smallest_table = 2**20

    def can_look_up(self, operands: Sequence[Tensor], in_step: bool, is_pending: bool) -> bool:
        return is_pending and not needs_plain_ops() and super().can_look_up(operands, in_step, True)

    def stored_rows(self, table: Variable, ids: Tensor) -> Tensor | None:
        # A table that is no larger than the batch stays in the cache, so prefetching gains nothing.
        is_quicker = not needs_plain_ops() and table.shape[0] > ids.numel()
        flat = ids_on_host(table, ids) if is_quicker and len(table.shape) == 2 else None
        return None if flat is None else look_up(stored_value(table), ids, flat, None)

    def short_cut(self, table: Deferred, ids: Tensor, read: ReadRows | None) -> ShortCut | None:
        """It doesn't check the table again: to move or convert that, or its state, catches up."""
        if len(table.variable.shape) != 2 or ids_on_host(table.variable, ids) is None:
            return None
        matrix, prepared_for = stored_value(table.variable), _circumstances(ids)
        size = len(matrix)

        def short_cut(ids: Any) -> Tensor | None:
            if _circumstances(ids) != prepared_for:
                return None
            flat = ids.reshape(-1).contiguous()
            with Watching(False):
                return look_up(matrix, ids, flat, read) if are_inside(flat.numpy(), size) else None

        return short_cut

    def look_up(self, table: Variable, ids: Tensor, caught_up: ReadRows | None) -> Tensor:
        ids = ops.convert_to_tensor(ids)
        rows = ops.take(table.value, ids, axis=0)
        if caught_up:
            with torch.no_grad():  # the look-up's backward pass has no use for the rows
                stored = rows.detach().view(ids.numel(), *table.shape[1:])
                if (new := caught_up(ids.reshape(-1), stored)) is not stored:
                    stored.copy_(new)
        return rows


def _circumstances(ids: Any) -> tuple[Any, ...] | None:
    """Returns all that decides how a look-up runs, apart from its table and the ids' values."""
    if stateless_scope() or needs_plain_ops() or not isinstance(ids, torch.Tensor):
        return None
    kind = type(ids), ids.dtype, ids.device, ids.layout, ids.numel() > 0
    return kind, torch_device(), forced_path()
