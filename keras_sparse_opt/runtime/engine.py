"""Updates and reads, the interface of the engines that run them, and the choice of a path."""

import abc
import collections
import dataclasses
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Dense, Gradient, Rows
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.rules.formula import Advance, CatchUp, CurrentWeight, Formula, FromBuffer

ReadKind: TypeAlias = Literal["look_up", "sum", "dot", "square"]

_PATHS = ("auto", "fused", "native", "portable", "dense")


@dataclasses.dataclass(slots=True, eq=False)
class Update:
    """Writes some rows of a variable and of its state.

    Attributes:
        variables: One for each of the formula's `arrays`: the weight, then its state.
        gradient: Unless the formula is a step, it only names the rows.
        salt: Sets this variable's rounding noise apart from the others'.
        table: The variable is a table.
        history: For a formula with deferred steps, their entries. No update may write to it.
    """

    formula: Formula | FromBuffer | CatchUp | Advance
    variables: Sequence[Variable]
    gradient: Gradient
    scalars: Mapping[str, Tensor]
    salt: int = 0
    table: bool = False
    history: Tensor | None = None

    @property
    def batch(self) -> Gradient:
        return self.gradient

    @property
    def is_by_element(self) -> bool:
        """Whether every element steps, and by itself, so that the rows don't matter."""
        formula, gradient = self.formula, self.gradient
        if not (isinstance(formula, Formula) and isinstance(gradient, Dense)):
            return False
        has_rows = formula.row_wise or any(array.per_row for array in formula.arrays)
        return gradient.mask is None and not (has_rows or formula.rounding)


@dataclasses.dataclass(slots=True, eq=False)
class Read:
    """Computes a tensor from some rows of a table, and writes no variable. See `Update`.

    Attributes:
        kind: What it gives. All but the first take pooled rows, leave out ids outside the table,
            and give the formula's dtype.

            - "look_up": a row for each id, which may be negative. The batch's values are the rows
              as they are stored, and the engine may overwrite and return them. If the ids are known
              to be `inside`, the values are just memory to spare.
            - "sum": for each bag, the weighted sum of its rows.
            - "dot": for each id, the dot product of its row and its bag's values.
            - "square": a vector whose sum is the squared norm of the batch, with repeats summed.
    """

    kind: ReadKind
    formula: CurrentWeight
    variables: Sequence[Variable]
    batch: Rows
    scalars: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    salt: int = 0
    history: Tensor | None = None


Work: TypeAlias = Update | Read
Runner: TypeAlias = Callable[[Sequence[Any]], Tensor | None]


class Job(NamedTuple):
    """An update or a read that an engine has agreed to do, with whatever it has compiled for it."""

    work: Any
    compiled: Any = None


def turns_of(jobs: Sequence[Job]) -> list[int]:
    """Returns for each job how many before it have its table."""
    counts = collections.defaultdict[int, Any](itertools.count)
    return [next(counts[id(job.work.variables[0])]) for job in jobs]


class Engine(abc.ABC):
    """One way to run updates and reads. `forced` is this step's `forced_path()`.

    Attributes:
        path: Its name in `summary()` and in `KERAS_SPARSE_OPT_PATH`.
        takes_turns: One runner may get several updates of the same table.
    """

    path: str
    takes_turns = False

    @abc.abstractmethod
    def prepare(self, works: Sequence[Work], forced: str) -> Sequence[Job | Cause | None]:
        """Returns a job for each work, or the cause for declining it. It writes nothing.

        `None` declines one that is on another kind of device, and leaves the cause to that one's
        engine. It sees them together, since one may be worth running only beside another.
        """

    @abc.abstractmethod
    def runner(self, jobs: Sequence[Job], forced: str) -> Runner:
        """Returns a function that runs these updates, or this read, or any with their signature.

        It takes the works, keeps none of them, and returns a read's result.
        """

    def copy_cause(self, update: Update) -> Cause | None:
        """Why the whole table is copied when this engine writes some of its rows, if it is."""
        return None


def forced_path() -> str:
    """Returns the path that the environment sets. A step reads it once, and passes it down."""
    path = os.environ.get("KERAS_SPARSE_OPT_PATH") or "auto"
    if path not in _PATHS:
        raise ValueError(
            f"KERAS_SPARSE_OPT_PATH must be unset or one of {_PATHS}. Received: {path!r}"
        )
    return path
