"""How an update rule is declared."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from keras_sparse_opt.core import checks
from keras_sparse_opt.core.tensors import Tensor


@dataclasses.dataclass(frozen=True)
class State:
    """One piece of state that a rule keeps.

    Args:
        name: Its name in `optimizer.state_of(variable)` and in saved files.
        initial: Its value before the first step.
        per: `"element"` is shaped like the variable. `"row"` is one number for each row of a
            table, and one for each element of any other variable. `"optimizer"` is one number in
            all, which `Rule.prepare` reads and writes by name.
        idle_decay: For a rule that is `still_when_idle`, the name of the hyperparameter that a
            zero gradient multiplies this state by.
        inertia: For state that goes on moving the weight, as a momentum does: the share of that
            movement which each step passes on, as a hyperparameter's name or a number. 0 suits a
            sum from which the weight is solved. `table_l2` needs it so as not to overshoot zero.
    """

    name: str
    initial: float = 0.0
    per: Literal["element", "row", "optimizer"] = "element"
    idle_decay: str | None = None
    inertia: str | float | None = None

    def __post_init__(self) -> None:
        checks.number("initial", self.initial)
        if self.per not in ("element", "row", "optimizer"):
            raise ValueError(
                f'`per` must be "element", "row" or "optimizer". Received: per={self.per!r}'
            )
        if not isinstance(self.inertia, str | None):
            checks.fraction("inertia", self.inertia)
        if self.inertia is not None and self.per != "element":
            raise ValueError(
                f'State with `inertia` must be per="element". Received: per={self.per!r}'
            )


@dataclasses.dataclass(frozen=True)
class Idle:
    """The effect of any number of zero gradients on a row, so that `kso.attach` can defer them.

    A few numbers, the same for all rows that have been idle equally long, sum up the steps missed.
    They reach the two functions as a dict, `past`. Both work in arithmetic and `keras.ops`.

    Args:
        start: The numbers by name, for a row that has missed no step.
        advance: `advance(past, ...)` returns the numbers after one more step. Its other parameters
            are filled by name, as `update`'s are. One more name is known: `kept` is the share of
            the weight that this step's weight decay leaves. Multiply any distance so far by it.
        catch_up: `catch_up(weight, *state, past)` returns the `(weight, *state)` of now. The weight
            that it receives has had all of its weight decay.
        is_linear: Promises that the new weight is linear in the old one and in those numbers that
            change from one idle step to the next. `use_ema` then stays on rows too.
    """

    start: Mapping[str, float]
    advance: Callable[..., Mapping[str, Tensor]]
    catch_up: Callable[..., Sequence[Tensor]]
    is_linear: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.start, Mapping) or not self.start:
            raise ValueError(
                f"`start` must be a dict of one or more numbers. Received: {self.start}"
            )
        for name, value in self.start.items():
            checks.number(f"start[{name!r}]", value)

    @functools.cached_property
    def inputs(self) -> dict[str, Any]:
        """The parameters of `advance` that are filled by name, with their defaults."""
        return dict(list(_defaults(self.advance).items())[1:])


@dataclasses.dataclass(frozen=True)
class Rule:
    """An update rule: its state and a pure function, as `Optimizer.rule` returns them.

    Args:
        update: `update(weight, *state, gradient, ...)` returns the new `(weight, *state)`. It
            works element by element, in arithmetic and `keras.ops`. The parameters after
            `gradient` are filled by name: `learning_rate`, `step` (counted from 1), `row_mean`,
            what `prepare` returns, or an attribute of the optimizer. A `LearningRateSchedule`
            attribute arrives as its current value. A bool, string or `None` attribute arrives
            as it is, and the function may branch on it.
        state: The `State`s, in the order that `update` takes and returns them. `None` stands for
            one that is switched off: `update` receives `None`, and what it returns is ignored.
        prepare: Works out scalars once a step. Its parameters are filled by name too, and it
            returns a dict.
        row_mean: A function of the gradient. `update` receives its mean over each row of a
            table, and its plain value for any other variable.
        still_when_idle: Promises that a zero gradient leaves the weight as it is, and changes
            state only by its `idle_decay`. `lazy=False` then needs no pass over the table.
        idle: For a rule that is not still when idle, a `kso.Idle` that states what it does then.
            After `kso.attach`, `lazy=False` needs no pass over the table. A string instead says
            why there is none, for `summary()`.
    """

    update: Callable[..., Sequence[Tensor]]
    state: Sequence[State | None] = ()
    prepare: Callable[..., Mapping[str, Tensor]] | None = None
    row_mean: Callable[[Tensor], Tensor] | None = None
    still_when_idle: bool = False
    idle: Idle | str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "state", tuple(self.state))
        if not all(state is None or isinstance(state, State) for state in self.state):
            raise ValueError(f"`state` must be a list of `kso.State`. Received: {self.state!r}")
        names = [state.name for state in self.state if state]
        if len(set(names)) != len(names):
            raise ValueError(f"Each `State` needs a name of its own. Received: {names}")
        if not isinstance(self.idle, Idle | str | None) or (self.idle and self.still_when_idle):
            raise ValueError(
                "`idle` must be a `kso.Idle` or a string, on a rule that is not `still_when_idle`. "
                f"Received: idle={self.idle!r} and still_when_idle={self.still_when_idle}"
            )
        parameters = list(inspect.signature(self.update).parameters)
        if parameters[len(self.arguments) + 1 :][:1] != ["gradient"]:
            raise ValueError(
                f"`update` must take the weight, {len(self.arguments)} state argument(s) and then "
                f"one named `gradient`. Received: a function of {parameters}"
            )

    @functools.cached_property
    def arguments(self) -> tuple[State | None, ...]:
        """The state that `update` takes."""
        return tuple(state for state in self.state if not state or state.per != "optimizer")

    @functools.cached_property
    def slots(self) -> tuple[State, ...]:
        """The state that is kept for each variable."""
        return tuple(state for state in self.arguments if state)

    @functools.cached_property
    def shared(self) -> tuple[State, ...]:
        """The state that is kept once, for the whole optimizer."""
        return tuple(state for state in self.state if state and state.per == "optimizer")

    @functools.cached_property
    def inputs(self) -> dict[str, Any]:
        """The parameters of `update` that are filled by name, with their defaults."""
        inputs = dict(list(_defaults(self.update).items())[len(self.arguments) + 2 :])
        if self.row_mean:
            inputs.pop("row_mean", None)
        return inputs

    @functools.cached_property
    def all_inputs(self) -> dict[str, Any]:
        """The rule's inputs, with those of `idle` that come from the optimizer."""
        idle = self.idle.inputs if isinstance(self.idle, Idle) else {}
        return {**{name: idle[name] for name in idle if name != "kept"}, **self.inputs}

    @functools.cached_property
    def prepare_inputs(self) -> dict[str, Any]:
        return _defaults(self.prepare) if self.prepare else {}


def _defaults(function: Callable[..., Any]) -> dict[str, Any]:
    return {name: p.default for name, p in inspect.signature(function).parameters.items()}
