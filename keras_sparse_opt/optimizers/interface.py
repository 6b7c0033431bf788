"""The methods that our optimizers and our wrappers share, and the way in for other modules."""

import functools
import inspect
import typing
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import keras
import numpy as np

from keras_sparse_opt.core import interrupts, per_table, stock
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.checks import Check
from keras_sparse_opt.core.shards import whole_shape
from keras_sparse_opt.core.tensors import Tensor, Variable, path_of
from keras_sparse_opt.deferred.table import DeferredTable, reset_rows
from keras_sparse_opt.rules.formula import AVERAGE, BUFFER, SEEN
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.runtime.interface import Findings
from keras_sparse_opt.runtime.steps import Host
from keras_sparse_opt.saving.config import deserialised
from keras_sparse_opt.saving.store import Store
from keras_sparse_opt.state.moving import copy_rows
from keras_sparse_opt.state.rows import RowArrays
from keras_sparse_opt.state.table import TableState
from keras_sparse_opt.training import diagnosis, report
from keras_sparse_opt.training.arguments import Arguments
from keras_sparse_opt.training.updater import Updater


class RowOptimizer(keras.optimizers.Optimizer):
    """A Keras optimizer that takes row gradients. A subclass has a rule, or inner optimizers."""

    _checks: ClassVar[Mapping[str, Check]] = {}
    _has_rule: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        groups = [vars(base).get("_checks", {}) for base in reversed(cls.__mro__)]
        if cls.__module__.startswith(__package__) and "__init__" in vars(cls):
            hints = typing.get_type_hints(cls.__init__, include_extras=True).items()
            groups.append({n: h.__metadata__[0] for n, h in hints if hasattr(h, "__metadata__")})
        cls._checks = {name: check for group in groups for name, check in group.items()}
        for name in internals.STEP_HOOKS:
            module = getattr(getattr(cls, name, keras.Optimizer), "__module__", "")
            if not module.startswith("keras."):
                raise _unused_hook(cls, name)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._set_up()

    def _set_up(self) -> None:
        arguments = Arguments(self, self._checks)
        self._updater: Any = Updater(arguments) if self._has_rule else None
        self._store, self._findings = Store(arguments, self._updater), Findings()
        # Weak, as JAX's caches would otherwise keep a dropped model, by way of its table.
        self._attachments: weakref.WeakSet[Any] = weakref.WeakSet()
        self._arguments = arguments
        for name in self._checks:  # those that Keras's constructor has set
            if hasattr(self, name):
                setattr(self, name, getattr(self, name))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in internals.STEP_HOOKS:
            raise _unused_hook(type(self), name)
        if name.startswith("_") or name in ("built", "name") or "_arguments" not in vars(self):
            super().__setattr__(name, value)
        else:
            self._arguments.set(name, value, self._follow_argument)

    def __getattr__(self, name: str) -> Any:
        """Finds the members of the user's subclass that this was before `kso.attach`."""
        was = vars(self).get("_subclass")
        if was and name in stock.added_by(was.cls) and not name.startswith("__"):
            member = inspect.getattr_static(was.cls, name)
            return member.__get__(self, was.cls) if hasattr(member, "__get__") else member
        return object.__getattribute__(self, name)

    def _follow_argument(self, name: str, old: Any) -> None:
        """Follows the change of an attribute, or raises to have it undone."""

    def _step(self, grads: list[Any], variables: list[Variable], may_be_empty: bool) -> None:
        self._updater.apply(grads, variables, self._findings, may_be_empty)

    def build(self, variables: Sequence[Variable]) -> None:
        if self.built:
            return
        variables, count = list(variables), len(internals.own_variables(self))
        build_keras = functools.partial(super().build, variables)
        self._updater.build(variables, build_keras) if self._updater else build_keras()
        self._store.after_build(count)
        for attachment in list(self._attachments):
            attachment.refresh()

    # Steps

    def scale_loss(self, loss: Tensor) -> Tensor:
        """Scales the loss as Keras does. On torch, it also starts the capture of rows."""
        return current_backend().control.uncompiled(self._watched, super().scale_loss(loss))

    def _watched(self, loss: Tensor) -> Tensor:
        if not (backend := current_backend()).capture.needs_watch:
            return loss
        wanted = [diagnosis.worth_capturing(u.deferred, u.report) for u in updaters_in(self)]
        variables = [variable for each in wanted for variable in each] if self.built else None
        with backend.guard.stored(deferred_tables_in(self)):
            return backend.capture.watch(loss, variables, self._findings)

    def apply(
        self, grads: Sequence[Any], trainable_variables: Sequence[Variable] | None = None
    ) -> None:
        """Takes one step.

        Args:
            grads: For each variable, a tensor, a `kso.RowGradient`, a `tf.IndexedSlices`, a torch
                sparse COO tensor or `None`.
            trainable_variables: The variables; by default, those that the optimizer was built on.
        """
        if len(grads):
            current_backend().control.uncompiled(
                self._checked_step, list(grads), trainable_variables
            )

    def _checked_step(self, grads: list[Any], variables: Any, may_be_empty: bool = False) -> None:
        if variables is None:
            _check_built(self, "apply(grads)")
        variables = list(internals.trained_variables(self) if variables is None else variables)
        if len(grads) != len(variables):
            raise ValueError(
                f"Expected one gradient for each of the {len(variables)} variables. Received: "
                f"{len(grads)} gradients. Pass `None` for a variable that has none."
            )
        if len({internals.key_of(self, variable) for variable in variables}) < len(variables):
            raise ValueError(
                f"Expected each variable once. Received: {[path_of(v) for v in variables]}. "
                "Add up the gradients of the one that repeats."
            )
        if not self.built:
            self.build(variables)
        internals.check_known(self, variables)
        self._arguments.note_step()
        self._step(grads, variables, may_be_empty)

    def training_step(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Marks a step of your own loop, so that an attached model may defer idle steps in it.

        Without it the result is the same, at a pass over the table. Build the optimizer first.

        Args:
            function: Runs the forward pass and calls `apply`. It goes inside `tf.function` or
                `jax.jit`. On JAX it takes and returns the weights and the optimizer's state, in
                that order and before anything else. Pass those through `stateless_catch_up`
                before you use them outside it.
        """
        return current_backend().steps.as_step(function, host_of(self))

    def catch_up(self) -> None:
        """Applies every step that an attached model has deferred, in one pass over each table.

        Any access does so by itself. Call it before foreign code reads a table through a pointer.
        """
        for table in deferred_tables_in(self):
            table.before_access()

    def stateless_catch_up(
        self, optimizer_variables: Sequence[Tensor], trainable_variables: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """`catch_up` for the values of a JAX loop. It takes and returns them as `stateless_apply`.

        Args:
            optimizer_variables: The values of `optimizer.variables`.
            trainable_variables: The values of the variables that the optimizer was built on.

        Returns:
            The trainable variables' values, and then the optimizer's.
        """
        _check_built(self, "stateless_catch_up")
        (host := host_of(self)).check_values(trainable_variables, optimizer_variables)
        return current_backend().steps.caught_up(host, trainable_variables, optimizer_variables)

    # State

    def summary(self, print_fn: Callable[[str], object] | None = None) -> report.Summary:
        """Prints each variable's path, why it is dense if it is, and the bytes of its state.

        Args:
            print_fn: Receives the text in place of `print`.

        Returns:
            A list with one record a variable, whose fields are `name`, `update` ("rows" or
            "dense"), `path` ("fused", "native" or "portable"), `state_bytes`, `reason` and
            `idle_rows` ("lazy", "deferred" or "stepped"). They describe the latest step, so
            `update` and `path` are `None` before the first.
        """
        _check_built(self, "summary")
        lines = []
        for leaf in (leaf for leaf in stock.leaves_of(self) if leaf.built):
            if updater := getattr(leaf, "_updater", None):
                lines += [updater.report.line(updater.deferred, s) for s in updater.states.values()]
            else:
                states = (state_in(leaf, each) for each in internals.trained_variables(leaf))
                lines += map(report.stock_line, filter(None, states))
        title = f"{type(self).__name__} '{self.name}'"
        return report.show(title, lines, print_fn)

    def state_of(self, variable: Variable) -> dict[str, Variable]:
        """The rule's state for one variable, by name."""
        _check_built(self, "state_of")
        internals.check_known(self, [variable])
        state = state_in(self, variable)
        others = (AVERAGE, BUFFER, SEEN) if isinstance(state, TableState) else ()
        return {role: v for role, v in state.arrays.items() if role not in others} if state else {}

    def reset_rows(self, table: Variable, ids: Any) -> None:
        """Gives some rows of a table the optimizer state of rows that were never used.

        It costs what the ids cost, and leaves the weights to you. Under `use_ema`, set those
        first: a row's average starts again at its weight.

        Args:
            table: A variable that the optimizer trains.
            ids: Row numbers, in a list, an array or a tensor. One outside the table raises, with
                nothing written.

        Example:

        >>> table, optimizer = keras.Variable([1.0, 1.0]), kso.Adagrad(0.1, 0.5)
        >>> optimizer.apply([kso.RowGradient([0, 1], [3.0, 4.0])], [table])
        >>> optimizer.reset_rows(table, [1])
        >>> print(optimizer.state_of(table)["accumulator"].numpy())
        [9.5 0.5]
        """
        _check_built(self, "reset_rows")
        if not (hasattr(table, "assign") and len(table.shape)):
            raise ValueError(
                f"`table` must be a variable that has rows. Received: {table!r}. For a layer, pass "
                "`layer.embeddings`."
            )
        internals.check_known(self, [table])
        self._arguments.require_state("`reset_rows`")
        size = whole_shape(table)[0]
        ids = np.unique(per_table.id_vector("ids", ids, 0, any_shape=True))
        if ids.max(initial=-1) >= size:
            raise ValueError(
                f"`ids` must be in [0, {size}), as '{path_of(table)}' has {size} rows. Received: "
                f"id {ids.max()}. Nothing was written."
            )
        if (state := state_in(self, table)) and ids.size:
            state.check_resettable()
            reset_rows(state.variable, ids, [state])

    # Saving

    def save_own_variables(self, store: Any) -> None:
        self._store.save(store)

    def load_own_variables(self, store: Any) -> None:
        self._store.load(store, is_foreseeable=type(self).build is RowOptimizer.build)

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Sets all of `variables`, or raises and sets none."""
        if not self.built:
            super().set_weights(weights)  # raises
        expected = [tuple(variable.shape) for variable in self.variables]
        if (received := [tuple(np.shape(weight)) for weight in weights]) != expected:
            raise ValueError(
                f"Expected one array for each of `optimizer.variables`, of shapes {expected}. "
                f"Received: shapes {received}"
            )
        with interrupts.held_back():
            for variable, weight in zip(self.variables, weights, strict=True):
                copy_rows(np.asarray(keras.ops.convert_to_numpy(weight)), variable)
            for updater in updaters_in(self):
                updater.after_restore()

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        return cls(**deserialised(config, custom_objects))


def stores_in(optimizer: keras.optimizers.Optimizer) -> list[Store]:
    """Returns the stores of our optimizers among this one and those inside it."""
    return [
        each._store for each in stock.optimizers_in(optimizer) if isinstance(each, RowOptimizer)
    ]


def updaters_in(optimizer: keras.optimizers.Optimizer) -> list[Updater]:
    """Returns the updaters of the optimizers in this one that are ours, built and have a rule."""
    return [s.updater for s in stores_in(optimizer) if s.updater and s.updater.is_built]


def deferred_tables_in(optimizer: keras.optimizers.Optimizer) -> list[DeferredTable]:
    return [table for each in updaters_in(optimizer) for table in each.deferred.tables.values()]


def host_of(optimizer: RowOptimizer) -> Host:
    return Host(optimizer, functools.partial(deferred_tables_in, optimizer))


def state_in(optimizer: keras.optimizers.Optimizer, variable: Variable) -> RowArrays | None:
    """Returns the state that any optimizer, ours or stock, keeps for a variable that it steps."""
    for leaf in (leaf for leaf in stock.leaves_of(optimizer) if leaf.built):
        if isinstance(leaf, RowOptimizer):
            if state := leaf._updater.state_for(variable):
                return state
        elif stock.trained_by(leaf, [variable]) and not internals.is_overwritten(leaf, variable):
            return RowArrays(current_backend(), leaf, variable, stock.stock_state(leaf, variable))
    return None


def make_ready(optimizer: Any, model: keras.Layer, action: str, builds: bool = False) -> None:
    """Sees to it that an optimizer's state is in its variables, or raises that `action` needs it.

    Args:
        builds: Build it for the model in any case, and not only if state is waiting for that.
    """
    if not optimizer.built and (builds or any(store.waiting for store in stores_in(optimizer))):
        with current_backend().storage.scope_for_state_of(internals.step_variable(optimizer)):
            optimizer.build(model.trainable_variables)
    for store in stores_in(optimizer):
        store.arguments.require_state(action)


def _check_built(optimizer: keras.optimizers.Optimizer, method: str) -> None:
    if not optimizer.built:
        raise ValueError(
            f"`{method}` needs a built optimizer. Received: one that has no variables yet. "
            "Call `fit`, or `optimizer.build(model.trainable_variables)`, first."
        )


def _unused_hook(cls: type, name: str) -> TypeError:
    return TypeError(
        f"Expected `{cls.__name__}` to state its update in `rule(self)`, which returns a "
        f"`kso.Rule`. Received: its own `{name}`, which our optimizers never call."
    )
