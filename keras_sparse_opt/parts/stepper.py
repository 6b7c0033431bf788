"""What a rule's optimizer and a wrapper have in common in a step: the variables and gradients."""

import abc
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import keras

from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.tensors import Tensor, Variable, path_of
from keras_sparse_opt.deferred import DeferredTable
from keras_sparse_opt.parts.arguments import Arguments
from keras_sparse_opt.runtime.interface import Findings
from keras_sparse_opt.saving.store import Store
from keras_sparse_opt.state.rows import RowArrays
from keras_sparse_opt.training.report import VariableSummary

if TYPE_CHECKING:
    from keras_sparse_opt.parts.updater import Updater


class Stepper(abc.ABC):
    """The part that builds an optimizer's state and takes its steps.

    Attributes:
        findings: What the capture of rows has learnt from the latest loss.
    """

    def __init__(self, arguments: Arguments, store: Store) -> None:
        self.optimizer, self.backend = arguments.optimizer, arguments.backend
        self.arguments, self.store, self.findings = arguments, store, Findings()
        arguments.on_change = self.follow_argument

    @abc.abstractmethod
    def apply(self, grads: list[Any], variables: Sequence[Variable] | None) -> None:
        """`Optimizer.apply`."""

    @abc.abstractmethod
    def finalize(self, variables: Sequence[Variable]) -> None:
        """`Optimizer.finalize_variable_values`."""

    @abc.abstractmethod
    def follow_argument(self, name: str, old: Any) -> None:
        """Follows the change of an attribute, or raises to have it undone."""

    @abc.abstractmethod
    def updaters(self) -> Sequence["Updater"]:
        """Those that take this optimizer's steps, once they are built."""

    @abc.abstractmethod
    def summary_lines(self) -> list[VariableSummary]:
        """Those of `Optimizer.summary`."""

    @abc.abstractmethod
    def state_for(self, variable: Variable) -> RowArrays | None:
        """`None` for a variable that takes no steps."""

    def deferred_tables(self) -> list[DeferredTable]:
        return [table for each in self.updaters() for table in each.deferred.tables.values()]

    def watch(self, loss: Tensor) -> Tensor:
        """Shows the loss to the capture of rows."""
        backend = self.backend
        if not backend.capture.needs_watch:
            return loss
        trained = [variable for each in self.updaters() for variable in each.worth_capturing()]
        with backend.guard.stored(self.deferred_tables()):
            return backend.capture.watch(
                loss, trained if self.optimizer.built else None, self.findings
            )

    def build(self, variables: list[Variable], build_keras: Callable[[], None]) -> None:
        build_keras()

    def checked_variables(
        self, grads: Sequence[Any], variables: Sequence[Variable] | None
    ) -> list[Variable]:
        """The variables of a call to `apply`, which builds the optimizer if need be."""
        optimizer = self.optimizer
        if variables is None:
            check_built(optimizer, "apply(grads)")
            variables = internals.trained_variables(optimizer)
        variables = list(variables)
        if len(grads) != len(variables):
            raise ValueError(
                f"Expected one gradient for each of the {len(variables)} variables. Received: "
                f"{len(grads)} gradients. Pass `None` for a variable that has none."
            )
        if len({internals.key_of(optimizer, variable) for variable in variables}) < len(variables):
            raise ValueError(
                f"Expected each variable once. Received: {[path_of(v) for v in variables]}. "
                "Add up the gradients of the one that repeats."
            )
        if not optimizer.built:
            optimizer.build(variables)
        internals.check_known(optimizer, variables)
        self.arguments.note_step()
        return variables

    def count_step(self) -> None:
        step = internals.step_variable(self.optimizer)
        self.backend.storage.increment(step)
        self.arguments.traces.mark(step)


def check_built(optimizer: keras.optimizers.Optimizer, method: str) -> None:
    if not optimizer.built:
        raise ValueError(
            f"`{method}` needs a built optimizer. Received: one that has no variables yet. "
            "Call `fit`, or `optimizer.build(model.trainable_variables)`, first."
        )
