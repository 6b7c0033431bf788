"""The public methods of anything of ours that takes a step: an optimizer, or a wrapper of some."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.tensors import Tensor, Variable, path_of
from keras_sparse_opt.optimizers.saved_state import SavedState
from keras_sparse_opt.runtime.interface import Findings
from keras_sparse_opt.training import report
from keras_sparse_opt.training.lag import Lag, unguarded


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
            self._backend.control.uncompiled(
                self._unguarded_apply, list(grads), trainable_variables
            )

    def _unguarded_apply(self, grads: list[Any], variables: Sequence[Variable] | None) -> None:
        with self._unguarded():
            self._apply(grads, variables)

    def training_step(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Marks a step of your own loop, so that an attached model's rows may lag behind in it.

        Without it the result is the same, at a pass over the table. Build the optimizer first.

        Args:
            function: Runs the forward pass and calls `apply`. It goes inside `tf.function` or
                `jax.jit`. On JAX it takes and returns the weights and the optimizer's state, in
                that order and before anything else. Pass those through `stateless_catch_up`
                before you use them outside it.
        """
        return self._backend.steps.as_step(function, self)

    def catch_up(self) -> None:
        """Brings every row of an attached model up to date, in one pass over each lagging table.

        Any access through Keras does so by itself, and so does the end of `fit`. Call it before you
        use a raw tensor or variable that you took from the table earlier.
        """
        for lag in self._lags():
            lag.before_access()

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
        self._check_built("stateless_catch_up")
        groups = internals.trained_variables(self), self.variables
        values = [*trainable_variables, *optimizer_variables]
        if (len(trainable_variables), len(values)) != (len(groups[0]), sum(map(len, groups))):
            raise ValueError(
                f"Expected the values of {len(groups[1])} optimizer variables and {len(groups[0])} "
                f"trainable ones. Received: {len(optimizer_variables)} and "
                f"{len(trainable_variables)} values."
            )
        with keras.StatelessScope(
            list(zip([*groups[0], *groups[1]], values, strict=True))
        ) as scope:
            for lag in self._lags():
                lag.catch_up()
        weights, state = ([scope.get_current_value(v) for v in group] for group in groups)
        return weights, state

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

    def _lags(self) -> list[Lag]:
        raise NotImplementedError

    def _serve(self, model: int, tables: set[int] | None) -> None:
        """Takes the `id`s of a model and of the tables whose look-ups we see. `None` detaches."""
        raise NotImplementedError

    def _warn_again(self) -> None:
        raise NotImplementedError

    def _unguarded(self) -> contextlib.AbstractContextManager[None]:
        lags = self._lags()
        return unguarded(self._backend, lags) if lags else contextlib.nullcontext()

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
        self._backend.storage.increment(internals.step_variable(self))
