"""Updates and reads, and the interface of the engines that run them."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Dense, Gradient, Rows
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.rules.formula import Advance, CatchUp, CurrentWeight, Formula

ReadKind: TypeAlias = Literal["look_up", "sum", "dot", "square"]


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

    formula: Formula | CatchUp | Advance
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
              as they are stored, and the engine may overwrite and return them.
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
Kind = TypeVar("Kind", bound=Work, covariant=True)
Replayer: TypeAlias = Callable[[Sequence[Any]], Tensor | None]


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Job(Generic[Kind]):
    """Work that an engine has agreed to do.

    Attributes:
        compiled: Whatever the engine has made in order to do it.
    """

    work: Kind
    compiled: Any = None


class Engine(abc.ABC):
    """One way to run updates and reads. `forced` is this step's `settings.forced_path()`.

    Attributes:
        path: Its name in `summary()` and in `KERAS_SPARSE_OPT_PATH`.
    """

    path: str

    @abc.abstractmethod
    def prepare(self, works: Sequence[Work], forced: str) -> Sequence[Job[Any] | Cause | None]:
        """For each piece of work, a job or the cause for declining it. It writes nothing.

        `None` declines one that is on another kind of device, and leaves the cause to that one's
        engine. It sees them together, since one may be worth running only beside another.
        """

    @abc.abstractmethod
    def run(self, jobs: Sequence[Job[Update]], forced: str) -> None:
        """Runs one or more of the updates that it prepared."""

    @abc.abstractmethod
    def read(self, job: Job[Read]) -> Tensor:
        """The result of a read that it prepared."""

    def replayer(self, jobs: Sequence[Job[Any]], forced: str) -> Replayer:
        """`run` or `read`, for any works with the signature of these. It keeps none of them."""
        compiled = [job.compiled for job in jobs]
        if isinstance(jobs[0].work, Read):
            return lambda works: self.read(Job(works[0], *compiled))
        return lambda works: self.run(list(map(Job, works, compiled)), forced)

    def copy_cause(self, update: Update) -> Cause | None:
        """Why the whole table is copied when this engine writes some of its rows, if it is."""
        return None
