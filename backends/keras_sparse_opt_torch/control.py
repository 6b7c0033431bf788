"""Keeps a step out of `torch.compile`, which would break its graph at every line."""

from collections.abc import Callable
from typing import Any

import torch

from keras_sparse_opt.runtime.interface import Control, Result


class TorchControl(Control):
    @torch.compiler.disable
    def uncompiled(self, function: Callable[..., Result], *args: Any) -> Result:
        return function(*args)
