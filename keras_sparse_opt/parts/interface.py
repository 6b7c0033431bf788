"""The public methods that our optimizers and our wrappers share. Each hands its work to a part."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import keras
import numpy as np

from keras_sparse_opt.core import interrupts
from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.parts import row_reset
from keras_sparse_opt.parts.arguments import Arguments, declared
from keras_sparse_opt.parts.stepper import Stepper, check_built
from keras_sparse_opt.rules.formula import AVERAGE
from keras_sparse_opt.runtime import backend
from keras_sparse_opt.runtime.steps import Host
from keras_sparse_opt.saving.store import Store
from keras_sparse_opt.state.table import BUFFER, SEEN, TableState
from keras_sparse_opt.training import report


@dataclasses.dataclass(eq=False)
class Parts:
    """What an optimizer is made of.

    Attributes:
        attachments: Those of its models, to `refresh` once there is state. They are held weakly, as
            JAX's caches would otherwise keep a dropped model, by way of its table.
    """

    arguments: Arguments
    store: Store
    stepper: Stepper
    attachments: weakref.WeakSet[Any] = dataclasses.field(default_factory=weakref.WeakSet)

    @property
    def host(self) -> Host:
        return Host(self.stepper.optimizer, self.stepper.deferred_tables)


def parts_of(optimizer: "RowOptimizer") -> Parts:
    return vars(optimizer)["_parts"]


class RowOptimizer(keras.optimizers.Optimizer):
    """A Keras optimizer that holds `Parts`. A subclass names its stepper and its arguments."""

    _stepper_class: ClassVar[type[Stepper]]
    _checks = declared()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        groups = [vars(base).get("_checks", {}) for base in reversed(cls.__mro__)]
        cls._checks = {name: check for group in groups for name, check in group.items()}
        for name in internals.STEP_HOOKS:
            module = getattr(getattr(cls, name, keras.Optimizer), "__module__", "")
            if not module.startswith("keras."):
                raise _unused_hook(cls, name)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        arguments = Arguments(self, backend.current(), self._checks)
        store = Store(self, arguments.backend.storage, arguments.names_of)
        self._parts = Parts(arguments, store, self._stepper_class(arguments, store))
        for name in self._checks:  # those that Keras's constructor has set
            if hasattr(self, name):
                setattr(self, name, getattr(self, name))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in internals.STEP_HOOKS:
            raise _unused_hook(type(self), name)
        if name.startswith("_") or name in ("built", "name") or "_parts" not in vars(self):
            super().__setattr__(name, value)
        else:
            self._parts.arguments.set(name, value)

    def build(self, variables: Sequence[Variable]) -> None:
        if self.built:
            return
        parts, variables, count = self._parts, list(variables), len(internals.own_variables(self))
        parts.stepper.build(variables, functools.partial(super().build, variables))
        parts.store.after_build(count)
        for attachment in list(parts.attachments):
            attachment.refresh()

    # Steps

    def scale_loss(self, loss: Tensor) -> Tensor:
        """Scales the loss as Keras does. On torch, it also starts the capture of rows."""
        stepper = self._parts.stepper
        return stepper.backend.control.uncompiled(stepper.watch, super().scale_loss(loss))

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
            stepper = self._parts.stepper
            stepper.backend.control.uncompiled(stepper.apply, list(grads), trainable_variables)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        self._parts.stepper.finalize(var_list)

    def training_step(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Marks a step of your own loop, so that an attached model may defer idle steps in it.

        Without it the result is the same, at a pass over the table. Build the optimizer first.

        Args:
            function: Runs the forward pass and calls `apply`. It goes inside `tf.function` or
                `jax.jit`. On JAX it takes and returns the weights and the optimizer's state, in
                that order and before anything else. Pass those through `stateless_catch_up`
                before you use them outside it.
        """
        return self._parts.stepper.backend.steps.as_step(function, self._parts.host)

    def catch_up(self) -> None:
        """Applies every step that an attached model has deferred, in one pass over each table.

        Any access does so by itself. Call it before foreign code reads a table through a pointer.
        """
        for table in self._parts.stepper.deferred_tables():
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
        check_built(self, "stateless_catch_up")
        steps, host = self._parts.stepper.backend.steps, self._parts.host
        host.check_values(trainable_variables, optimizer_variables)
        return steps.caught_up(host, trainable_variables, optimizer_variables)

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
        check_built(self, "summary")
        title = f"{type(self).__name__} '{self.name}'"
        return report.show(title, self._parts.stepper.summary_lines(), print_fn)

    def state_of(self, variable: Variable) -> dict[str, Variable]:
        """The rule's state for one variable, by name."""
        check_built(self, "state_of")
        internals.check_known(self, [variable])
        state = self._parts.stepper.state_for(variable)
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
        check_built(self, "reset_rows")
        row_reset.reset_rows(self._parts.stepper, table, ids)

    # Saving

    def save_own_variables(self, store: Any) -> None:
        self._parts.store.save(store)

    def load_own_variables(self, store: Any) -> None:
        self._parts.store.load(store, is_foreseeable=type(self).build is RowOptimizer.build)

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
        stepper = self._parts.stepper
        with interrupts.held_back():
            for variable, weight in zip(self.variables, weights, strict=True):
                stepper.backend.storage.assign(variable, weight)
            for updater in stepper.updaters():
                count = int(internals.step_variable(updater.optimizer).numpy())
                for state in updater.states.values():
                    state.mark_frozen()
                    state.restored_at = count


def _unused_hook(cls: type, name: str) -> TypeError:
    return TypeError(
        f"Expected `{cls.__name__}` to state its update in `rule(self)`, which returns a "
        f"`kso.Rule`. Received: its own `{name}`, which our optimizers never call."
    )
