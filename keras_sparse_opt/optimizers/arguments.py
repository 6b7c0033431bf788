"""The checks of the optimizers' arguments. A constructor names each check in an annotation."""

from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import keras
from keras import ops

from keras_sparse_opt.core import checks, per_table
from keras_sparse_opt.core.tensors import dtype_of, is_tensor_or_variable

# A number, a `LearningRateSchedule` or, for the learning rate, a function of no arguments.
Rate: TypeAlias = float | Callable[..., Any]
Number = Annotated[Rate, checks.live(checks.number)]
NonNegative = Annotated[Rate, checks.live(checks.non_negative)]
Fraction = Annotated[Rate, checks.live(checks.fraction)]
BelowOne = Annotated[Rate, checks.live(checks.below_one)]
Initial = Annotated[float, checks.non_negative]
Flag = Annotated[bool, checks.flag]

_CLIPS = ("clipnorm", "clipvalue", "global_clipnorm")


def _plain_number(name: str, value: Any) -> float:
    """Checks an argument whose value no compiled step reads anew. Keras clips by a tensor too."""
    if isinstance(value, keras.Variable) or (name not in _CLIPS and is_tensor_or_variable(value)):
        raise ValueError(
            f"`{name}` must be a number. Received: {name}={value!r}. To change it, assign a new "
            f"number to `optimizer.{name.partition('[')[0]}`."
        )
    return checks.non_negative(name, value)


def _off_or(check: checks.Check) -> checks.Check:
    """Lets a check take `None` and 0, both of which Keras takes for "off"."""
    return lambda name, value: (
        value if value is None or checks.is_zero(value) else check(name, value)
    )


CHECKS = dict(
    weight_decay=checks.optional(checks.live(checks.non_negative)),
    **dict.fromkeys(_CLIPS, checks.optional(_plain_number)),
    ema_momentum=checks.optional(checks.live(checks.number, schedules=False)),
    loss_scale_factor=checks.loss_scale,
    gradient_accumulation_steps=_off_or(checks.at_least(2)),
    lazy=checks.flag,
    tables=checks.optional(checks.patterns),
    use_locking=checks.flag,
    seed=checks.integer,
    table_l2=per_table.each(_plain_number),
    frozen_rows=per_table.each(per_table.row_set),
)


def checked_rate(rate: Any) -> Any:
    """A float, a schedule, a function or a `keras.Variable`."""
    if callable(rate):
        return rate
    rate = checks.live(checks.non_negative)("learning_rate", rate)
    if not is_tensor_or_variable(rate) or isinstance(rate, keras.Variable):
        return rate
    # Around a `tf.Variable` or a torch tensor, a Keras variable shares its memory and follows it.
    if hasattr(rate, "assign") or hasattr(rate, "copy_"):
        return keras.Variable(rate, dtype=dtype_of(rate), trainable=False, name="learning_rate")
    return float(ops.convert_to_numpy(rate))


def check_combination(optimizer: keras.optimizers.Optimizer) -> None:
    """Raises for arguments that Keras's constructor refuses together, also if set later."""
    clips = {name: value for name in _CLIPS if (value := getattr(optimizer, name)) is not None}
    if len(clips) > 1:
        raise ValueError(
            f"Expected at most one of {_CLIPS}. Received: {clips}. Set the other to `None` first."
        )
    if optimizer.use_ema:
        if not isinstance(optimizer.ema_momentum, keras.Variable):
            checks.fraction("ema_momentum", optimizer.ema_momentum)
        if frequency := optimizer.ema_overwrite_frequency:
            checks.at_least(1)("ema_overwrite_frequency", frequency)
            checks.integer("ema_overwrite_frequency", frequency)
