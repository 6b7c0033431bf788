"""An optimizer's arguments at one step, as the pipeline takes them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.training.clipping import Clip, clip_of


class Options(NamedTuple):
    """The options of one step. Each is `None` where it is off.

    Attributes:
        forced: The value of `settings.forced_path()`.
        calls: The variable that counts the calls to `apply`.
        variables: All of the optimizer's variables.
        argument: Takes a name and a default, and gives the optimizer's attribute of that name.
    """

    forced: str
    calls: Variable
    variables: list[Variable]
    argument: Callable[[str, Any], Any]
    clip: Clip | None
    loss_scale: Tensor | None
    accumulation_steps: int | None
    ema_momentum: Tensor | None
    ema_overwrite_frequency: int | None

    @property
    def iterations(self) -> Tensor:
        """The updates so far. With accumulation, one takes several calls."""
        steps = self.accumulation_steps
        return ops.floor_divide(self.calls, steps) if steps else self.calls


def options_of(optimizer: keras.optimizers.Optimizer, forced: str = "auto") -> Options:
    return Options(
        forced,
        keras_internals.step_variable(optimizer),
        keras_internals.own_variables(optimizer),
        functools.partial(getattr, optimizer),
        clip_of(optimizer),
        optimizer.loss_scale_factor,
        optimizer.gradient_accumulation_steps or None,
        optimizer.ema_momentum if optimizer.use_ema else None,
        optimizer.ema_overwrite_frequency or None,
    )
