"""Lists what an optimizer holds in one form, whether it is ours, a stock one or a wrapper."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core import stock
from keras_sparse_opt.core.tensors import Variable
from keras_sparse_opt.optimizers.base import Optimizer

WRAPPERS = keras.optimizers.LossScaleOptimizer, stock.MultiOptimizer


class Progress(NamedTuple):
    """How far an optimizer that takes steps has come.

    Attributes:
        partial: The calls to `apply` since the latest update, under accumulation.
        accumulation: Its steps, and whose form the buffers have.
    """

    updates: int
    partial: int
    accumulation: tuple[int, bool]


class Holding(NamedTuple):
    """One variable's state.

    Attributes:
        classes: The name of the optimizer's class, and then those of its bases.
        arrays: By role. They are variables, or NumPy arrays once they are shelved.
        initial: By role, the value before the first step, if it is known.
        decays: By role, what each step that a row with a `last_step` has missed multiplies it by.
        rows: For shelved state whose table has been moved since, each row's place in it, or -1.
    """

    classes: list[str]
    progress: Progress
    arrays: Mapping[str, Any]
    initial: Mapping[str, float]
    decays: Mapping[str, float]
    rows: np.ndarray | None = None


def parts_of(optimizer: Any) -> Iterator[Any]:
    """The optimizer, and all those inside it."""
    yield optimizer
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        yield from parts_of(optimizer.inner_optimizer)
    elif isinstance(optimizer, stock.MultiOptimizer):
        for inner in optimizer.optimizers:
            yield from parts_of(inner)


def leaves_of(optimizer: Any) -> list[Any]:
    return [part for part in parts_of(optimizer) if not isinstance(part, WRAPPERS)]


def progress_of(leaf: Any) -> Progress:
    steps = leaf.gradient_accumulation_steps or 1
    updates, partial = divmod(int(internals.step_variable(leaf).numpy()), steps)
    return Progress(updates, partial, (steps, isinstance(leaf, Optimizer)))


def holdings_of(leaf: Any) -> list[tuple[Variable, Holding]]:
    if not leaf.built:
        return []
    classes, progress = [cls.__name__ for cls in type(leaf).__mro__], progress_of(leaf)
    if not isinstance(leaf, Optimizer):
        return [
            (variable, Holding(classes, progress, stock.stock_state(leaf, variable), {}, {}))
            for variable in internals.trained_variables(leaf)
            if not internals.is_overwritten(leaf, variable)
        ]
    slots, by_name = leaf._pipeline.rule.slots, leaf._pipeline.idle_decays or {}
    initial = {slot.name: slot.initial for slot in slots}
    decays = {slot.name: by_name[slot.idle_decay] for slot in slots if slot.idle_decay in by_name}
    return [
        (plan.variable, Holding(classes, progress, {**plan.state, **plan.extra}, initial, decays))
        for plan in leaf._pipeline.plans
    ]


def shared_state(leaf: Any) -> dict[str, Variable]:
    """The rule's state for the whole optimizer."""
    if not leaf.built:
        return {}
    if isinstance(leaf, Optimizer):
        return dict(leaf._pipeline.shared_state)
    is_nadam = isinstance(leaf, keras.optimizers.Nadam)
    return {"u_product": internals.scalar_state(leaf, "u_product")} if is_nadam else {}
