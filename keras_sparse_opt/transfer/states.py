"""Describes an optimizer's state in one form, whether the optimizer is ours or stock."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.stock import check_state_is_named
from keras_sparse_opt.core.tensors import Variable
from keras_sparse_opt.optimizers.base import Optimizer, updater_of
from keras_sparse_opt.parts.router import state_in
from keras_sparse_opt.state.table import TableState


class Progress(NamedTuple):
    """How far an optimizer that takes steps has come.

    Attributes:
        partial: The calls to `apply` since the latest update, under accumulation.
        accumulation: Its steps, and whose form the buffers have.
    """

    updates: int
    partial: int
    accumulation: tuple[int, bool]


class VariableState(NamedTuple):
    """One variable's state.

    Attributes:
        classes: The name of the optimizer's class, and then those of its bases.
        arrays: By role. They are variables, or NumPy arrays once they are set aside.
        initial: By role, the value before the first step, if it is known.
        decays: By role, what each step that a row with a `last_step` has missed multiplies it by.
        rows: For state set aside whose table has been moved since, each row's place in it, or -1.
    """

    classes: list[str]
    progress: Progress
    arrays: Mapping[str, Any]
    initial: Mapping[str, float]
    decays: Mapping[str, float]
    rows: np.ndarray | None = None


def progress_of(leaf: Any) -> Progress:
    steps = leaf.gradient_accumulation_steps or 1
    updates, partial = divmod(int(internals.step_variable(leaf).numpy()), steps)
    return Progress(updates, partial, (steps, isinstance(leaf, Optimizer)))


def states_of(leaf: Any) -> list[tuple[Variable, VariableState]]:
    if not leaf.built:
        return []
    if not isinstance(leaf, Optimizer):
        check_state_is_named(leaf)
    classes, progress, found = [cls.__name__ for cls in type(leaf).__mro__], progress_of(leaf), []
    for variable in internals.trained_variables(leaf):
        if state := state_in(leaf, variable):
            decays = state.decays_by_role if isinstance(state, TableState) else {}
            own = VariableState(classes, progress, state.arrays, state.initial_values, decays)
            found.append((variable, own))
    return found


def shared_state(leaf: Any) -> dict[str, Variable]:
    """The rule's state for the whole optimizer."""
    if not leaf.built:
        return {}
    if isinstance(leaf, Optimizer):
        return dict(updater_of(leaf).parameters.shared_state)
    is_nadam = isinstance(leaf, keras.optimizers.Nadam)
    return {"u_product": internals.scalar_state(leaf, "u_product")} if is_nadam else {}
