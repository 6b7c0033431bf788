"""`kso.keys` of a torch tensor, as inside a `DataLoader`. Keras may be on any backend."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from keras_sparse_opt.core.key_format import ID_OF_2_TO_THE_63, PADDING_ID

stack = torch.stack


def keys_of(values: torch.Tensor, padding: int, on_host: Callable[[Any], np.ndarray]) -> Any:
    if values.layout == torch.jagged:
        values = values.contiguous()
        flat = keys_of(values.values(), padding, on_host)
        return torch.nested.nested_tensor_from_jagged(flat, values.offsets())
    if values.is_floating_point() or values.is_complex():
        return torch.from_numpy(on_host(values.numpy(force=True))).to(values.device)
    ids = values.to(torch.int64)
    if values.dtype == torch.uint64:
        ids = torch.where(ids == PADDING_ID, ID_OF_2_TO_THE_63, ids)
    flipped = torch.where(ids == padding, 0, ids ^ PADDING_ID).reshape(-1)
    return flipped.view(torch.int32).view(*values.shape, 2)
