"""Checks of the arguments that every rule's optimizer takes."""

from typing import Any

import keras
from keras import ops

from keras_sparse_opt.core import checks, per_table
from keras_sparse_opt.core.tensors import dtype_of, is_tensor_or_variable
from keras_sparse_opt.parts.arguments import declared

_CLIPS = ("clipnorm", "clipvalue", "global_clipnorm")


def _clip(name: str, value: Any) -> Any:
    """Keras's clipping branches on the value, so no compiled step could read it anew."""
    if isinstance(value, keras.Variable):
        raise ValueError(
            f"`{name}` must be a number. Received: {name}={value!r}. To change it, assign a new "
            f"number to `optimizer.{name}`."
        )
    return checks.non_negative(name, value)


def _strength(name: str, value: Any) -> float:
    if is_tensor_or_variable(value):
        raise ValueError(
            f"`{name}` must be a number. Received: {name}={value!r}. To change it, assign a new "
            "number to `optimizer.table_l2`."
        )
    return checks.non_negative(name, value)


def _off_or(check: checks.Check) -> checks.Check:
    """Keras takes both `None` and 0 for "off"."""
    return lambda name, value: (
        value if value is None or checks.is_zero(value) else check(name, value)
    )


CHECKS = declared(
    weight_decay=checks.optional(checks.live(checks.non_negative)),
    **dict.fromkeys(_CLIPS, checks.optional(_clip)),
    ema_momentum=checks.optional(checks.live(checks.number, schedules=False)),
    loss_scale_factor=checks.loss_scale,
    gradient_accumulation_steps=_off_or(checks.at_least(2)),
    lazy=checks.flag,
    tables=checks.optional(checks.patterns),
    use_locking=checks.flag,
    seed=checks.integer,
    table_l2=per_table.each(_strength),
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
    """What Keras's constructor insists on, which a later assignment must keep to as well."""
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
