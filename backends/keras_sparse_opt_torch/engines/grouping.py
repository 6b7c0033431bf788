"""Steps many small dense variables at once, so that the number of launches doesn't grow with them.

torch's `_foreach` ops can't express every rule, so the rule runs once on the variables laid end to
end, and one `_foreach_copy_` writes the results back.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from keras_sparse_opt.core.gradients import Dense
from keras_sparse_opt.rules.formula import Formula
from keras_sparse_opt.runtime.engine import Update
from keras_sparse_opt.runtime.tensor_step import new_values
from keras_sparse_opt_torch.storage import writable

_SMALL = 2**15  # elements; above this, the extra copy costs more than the launches


def run(updates: Sequence[Update], generic: Callable[[Update], None]) -> None:
    groups: dict[Any, list[tuple[Update, list[torch.Tensor]]]] = {}
    for update in updates:
        formula, gradient = update.formula, update.gradient
        has_rows = update.table or any(array.per_row for array in formula.arrays)
        is_whole = isinstance(gradient, Dense) and gradient.mask is None and not has_rows
        if is_whole and isinstance(formula, Formula) and gradient.values.numel() <= _SMALL:
            tensors = [writable(variable) for variable in update.variables]
            key = (formula.has_weight_decay, formula.has_limit, tensors[0].dtype)
            groups.setdefault(key, []).append((update, tensors))
        else:
            generic(update)
    for group in groups.values():
        columns = list(zip(*(tensors for _, tensors in group), strict=True))
        flat_gradient = _flat([update.gradient.values for update, _ in group])
        new = new_values(group[0][0], [_flat(column) for column in columns], flat_gradient)
        targets = [tensor for column in columns for tensor in column]
        sources = [
            piece
            for value, column in zip(new, columns, strict=True)
            for piece in torch._utils._unflatten_dense_tensors(value, column)
        ]
        torch._foreach_copy_(targets, sources)


def _flat(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch._utils._flatten_dense_tensors(tensors)
