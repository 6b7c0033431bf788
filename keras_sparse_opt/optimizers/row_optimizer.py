"""The public methods of anything of ours that takes a step: an optimizer, or a wrapper of some."""

from collections.abc import Callable, Sequence
from typing import Any

from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.tensors import Tensor, Variable, path_of
from keras_sparse_opt.optimizers.saved_state import SavedState
from keras_sparse_opt.runtime.interface import Findings
from keras_sparse_opt.training import report


class RowOptimizer(SavedState):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._findings = Findings()

    def scale_loss(self, loss: Tensor) -> Tensor:
        """Scales the loss as Keras does. On torch, it also starts the capture of rows."""
        variables = self._watched() if self.built else None
        loss = super().scale_loss(loss)
        return self._backend.control.uncompiled(
            self._backend.capture.watch, loss, variables, self._findings
        )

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
            self._backend.control.uncompiled(self._apply, list(grads), trainable_variables)

    def summary(self, print_fn: Callable[[str], object] | None = None) -> report.Summary:
        """Prints each variable's path, why it is dense if it is, and the bytes of its state.

        Args:
            print_fn: Receives the text in place of `print`.

        Returns:
            A list with one record a variable, whose fields are `name`, `update` ("rows" or
            "dense"), `path` ("fused", "native" or "portable"), `state_bytes` and `reason`. They
            describe the latest step, so `update` and `path` are `None` before the first.
        """
        self._check_built("summary")
        return report.show(f"{type(self).__name__} '{self.name}'", self._summary_lines(), print_fn)

    def state_of(self, variable: Variable) -> dict[str, Variable]:
        """The rule's state for one variable, by name."""
        self._check_built("state_of")
        internals.check_known(self, [variable])
        return self._state_of(variable)

    def _state_of(self, variable: Variable) -> dict[str, Variable]:
        raise NotImplementedError

    def _apply(self, grads: list[Any], variables: Sequence[Variable] | None) -> None:
        raise NotImplementedError

    def _watched(self) -> list[Variable]:
        """The variables whose gradients may come as rows."""
        return internals.trained_variables(self)

    def _summary_lines(self) -> list[report.VariableSummary]:
        raise NotImplementedError

    def _tables(self) -> list[Variable]:
        raise NotImplementedError

    def _check_built(self, method: str) -> None:
        if not self.built:
            raise ValueError(
                f"`{method}` needs a built optimizer. Received: one that has no variables yet. "
                "Call `fit`, or `optimizer.build(model.trainable_variables)`, first."
            )

    def _variables_for(
        self, grads: Sequence[Any], variables: Sequence[Variable] | None
    ) -> list[Variable]:
        """The variables of a call to `apply`, which builds the optimizer if need be."""
        if variables is None:
            self._check_built("apply(grads)")
            variables = internals.trained_variables(self)
        variables = list(variables)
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
        self._note_tracing()
        return variables

    def _advance(self) -> None:
        step = internals.step_variable(self)
        self._backend.storage.write(step, self._backend.storage.read(step) + 1)
