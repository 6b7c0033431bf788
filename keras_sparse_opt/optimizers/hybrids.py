"""Extends Keras's `Muon`, `ScheduleFreeAdamW` and `Adafactor` in place, for `kso.attach`.

A *hybrid* keeps Keras's class, variables and saved form. Our pipeline runs its step, in which a
rule of ours takes the tables that defer, and Keras's `update_step` every other variable.
"""

import functools
import warnings
from collections.abc import Sequence
from concurrent import futures
from contextlib import ExitStack
from typing import Any, ClassVar

import keras
import numpy as np

from keras_sparse_opt.core import checks, interrupts, stock
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.shards import shard_of
from keras_sparse_opt.core.tensors import Variable, path_of
from keras_sparse_opt.optimizers.base import Optimizer
from keras_sparse_opt.rules import adafactor, adam, schedule_free
from keras_sparse_opt.rules.declaration import Rule, State
from keras_sparse_opt.rules.formula import BUFFER, SEEN
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.state.hybrid import KerasSide
from keras_sparse_opt.state.moving import copy_rows, read_rows, savable

_MOMENTS = State("momentum"), State("velocity")
_OURS = {"lazy": False, "table_l2": None, "frozen_rows": None, "use_locking": False, "seed": 0}
_set_class = vars(object)["__class__"].__set__


class _Muon(KerasSide):
    decay = "adam_weight_decay"

    def rule(self) -> Rule:
        betas = self.optimizer.adam_beta_1, self.optimizer.adam_beta_2
        idle = adam.adam_idle(*betas, self.optimizer.epsilon, False)
        return Rule(adam.muons_adam, [*_MOMENTS, None], adam.muons_scalars, idle=idle)

    def check(self, variable: Variable) -> None:
        if not internals.takes_adamw(self.optimizer, variable):
            _check_whole(variable, "`Muon`'s orthogonal step")

    def obstacle(self, variable: Variable) -> str | None:
        if internals.takes_adamw(self.optimizer, variable):
            return super().obstacle(variable)
        return "`Muon` orthogonalises all of it, unless `exclude_layers` names it"

    def decay_of(self, variable: Variable) -> Any:
        is_adamw = internals.takes_adamw(self.optimizer, variable)
        return getattr(self.optimizer, self.decay if is_adamw else "weight_decay")


class _ScheduleFree(KerasSide):
    copies = ("momentum",)

    def rule(self) -> Rule:
        decay = self.optimizer.weight_decay
        idle = schedule_free.idle(not (decay is None or checks.is_zero(decay)))
        scalars = functools.partial(schedule_free.scalars, _weight_leads())
        return Rule(schedule_free.schedule_free, _MOMENTS, scalars, idle=idle)


@functools.cache
def _weight_leads() -> bool:
    """Keras's step takes z before it writes it, but where variables are mutable it gets the new z.

    So its numbers differ between backends, and two steps show which this one gives.
    """

    def leads() -> bool:
        weight, optimizer = keras.Variable([1.0]), keras.optimizers.ScheduleFreeAdamW(1.0, 0.5)
        for _ in range(2):
            optimizer.apply([keras.ops.ones(1)], [weight])
        return bool(weight.numpy()[0] < -0.625)  # it is -0.75 if so, and otherwise -0.5

    with futures.ThreadPoolExecutor(1) as pool:  # outside the caller's scopes and traces
        return pool.submit(leads).result()


class _Adafactor(KerasSide):
    is_factored = True

    def rule(self) -> Rule:
        return adafactor.rule(checks.non_negative("epsilon_1", self.optimizer.epsilon_1))

    def arrays_of(self, variable: Variable) -> dict[str, Variable]:
        rows = internals.factors_of(self.optimizer, variable)[0]
        if rows.shape and (layout := current_backend().storage.layout(variable, 1)) is not None:
            internals.lay_out(rows, layout)  # Keras would give each device all of them
        return super().arrays_of(variable) | ({adafactor.ROW_FACTOR: rows} if rows.shape else {})

    def check(self, variable: Variable) -> None:
        _check_whole(variable, "`Adafactor`")

    def obstacle(self, variable: Variable) -> str | None:
        is_matrix = len(variable.shape) == 2
        return super().obstacle(variable) if is_matrix else "it is no matrix, as our rule expects"


SIDES = {"Muon": _Muon, "ScheduleFreeAdamW": _ScheduleFree, "Adafactor": _Adafactor}


def _check_whole(variable: Variable, who: str) -> None:
    if shard_of(variable):
        raise NotImplementedError(
            f"Expected all of '{path_of(variable)}' in one place, as {who} needs. Received: a "
            "table that is sharded. Give it another optimizer, with `kso.MultiOptimizer`."
        )


def _fixed(name: str, value: Any) -> Any:
    if value is not _OURS[name]:
        raise ValueError(
            f"Expected {name}={_OURS[name]}, as Keras's own code takes part of this optimizer's "
            f"step. Received: {name}={value!r}. Give the tables one of our optimizers, with "
            "`kso.MultiOptimizer`."
        )
    return value


class Hybrid(Optimizer):
    """Comes before the stock class, which is what `__class__` gives and what a file names."""

    _checks: ClassVar = dict.fromkeys(("lazy", "table_l2", "frozen_rows"), _fixed)
    amsgrad = False  # Adam's idle steps ask for it

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[1](*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self).__bases__[1]

    @classmethod
    def from_config(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[1].from_config(*args, **kwargs)  # type: ignore[attr-defined]

    def get_config(self) -> dict[str, Any]:
        return self.__class__.get_config(self)  # type: ignore[attr-defined]

    def __reduce__(self) -> Any:
        load, arguments = super().__reduce__()
        return getattr(self.__class__, load.__name__), arguments

    def rule(self) -> Rule:
        return self._keras_side.rule()

    def _saved(self) -> Sequence[Variable]:
        """Keras's variables, without those that our accumulation has added."""
        added = set(map(id, self._accumulations_own()))
        return [each for each in internals.own_variables(self) if id(each) not in added]

    def _accumulations_own(self) -> list[Variable]:
        if not (self._updater.is_built and (accumulator := self._updater.pipeline.accumulator)):
            return []
        return [*(state.arrays[SEEN] for state in accumulator.states), accumulator.present]

    def _buffers(self) -> list[Variable]:
        """These hold the mean gradient so far, where Keras's step has the sum."""
        states = self._updater.states.values()
        return [state.arrays[BUFFER] for state in states if BUFFER in state.arrays]

    def _take_keras_state(self) -> None:
        """Follows a write of state as Keras has it."""
        if steps := self._buffers() and self.gradient_accumulation_steps:
            for buffer in self._buffers():
                copy_rows(read_rows(buffer) / steps, buffer)
            self._updater.pipeline.accumulator.resume(internals.step_count(self) % steps > 0, False)

    def save_own_variables(self, store: Any) -> None:
        means, steps = set(map(id, self._buffers())), self.gradient_accumulation_steps
        for index, variable in enumerate(self._saved()):
            value = savable(variable)
            store[str(index)] = read_rows(value) * steps if id(variable) in means else value

    @interrupts.held_back()
    def load_own_variables(self, store: Any) -> None:
        if len(store.keys()) != len(variables := self._saved()):
            return warnings.warn(  # as Keras does
                f"Skipping the state of '{self.name}', which has {len(variables)} variables where "
                f"the file has {len(store.keys())}. Build it first, with the saved options.",
                stacklevel=2,
            )
        expected = [tuple(variable.shape) for variable in variables]
        if (received := [store[str(at)].shape for at in range(len(variables))]) != expected:
            raise ValueError(
                f"Expected state of shapes {expected} for '{self.name}'. Received: {received}. "
                "None of it was loaded. Compile with the optimizer that was saved."
            )
        for index, variable in enumerate(variables):
            copy_rows(np.asarray(store[str(index)]), variable)
        self._take_keras_state()


@functools.cache
def _hybrid_of(cls: type) -> type:
    return type(cls.__name__, (Hybrid, cls), {"__module__": cls.__module__})


def extend(optimizer: Any, kind: str, tables: Sequence[str] | None, undo: ExitStack) -> None:
    """Makes a hybrid of a stock optimizer, built or not. `undo` retracts it, also if it raises."""
    plain = set(vars(optimizer))
    _set_class(optimizer, _hybrid_of(optimizer.__class__))
    undo.callback(retract, optimizer)
    vars(optimizer).update(_OURS, tables=tables, _keras_side=SIDES[kind](optimizer))
    try:
        optimizer._set_up()
    finally:
        vars(optimizer)["_added"] = " ".join(vars(optimizer).keys() - plain)
    if isinstance(rate := internals.stored_rate(optimizer), keras.Variable) and not optimizer.built:
        stock.set_starting_value(rate, float(rate.numpy()))
    if optimizer.built:
        optimizer._updater.build(internals.trained_variables(optimizer), lambda: None)
        optimizer._take_keras_state()


def retract(optimizer: Any) -> None:
    if optimizer._updater.is_built:
        optimizer._updater.release()
    for buffer in optimizer._buffers():
        copy_rows(read_rows(buffer) * optimizer.gradient_accumulation_steps, buffer)
    for variable in optimizer._accumulations_own():
        internals.untrack(optimizer, variable)
    _set_class(optimizer, optimizer.__class__)
    for name in vars(optimizer).pop("_added").split():
        vars(optimizer).pop(name)
