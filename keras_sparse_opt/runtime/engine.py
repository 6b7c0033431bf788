"""An update, and the interface of the things that run one."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Gradient
from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.rules.formula import Formula


@dataclasses.dataclass(slots=True)
class Update:
    """One variable's step, ready for any engine.

    Attributes:
        variables: One for each of the formula's `arrays`: the weight, then its state.
        gradient: To catch up, advance or sum, it names the rows and has no values. To look up,
            the ids may be negative, and the values are the rows as they are stored.
        salt: Sets this variable's rounding noise apart from the others'.
        table: The variable is a table.
        history: For a formula that is `coasting`, its entries. No update may write to it.
    """

    formula: Formula
    variables: Sequence[Variable]
    gradient: Gradient
    scalars: Mapping[str, Tensor]
    salt: int = 0
    table: bool = False
    history: Tensor | None = None


@dataclasses.dataclass(slots=True)
class Job:
    """An update that an engine has agreed to run.

    Attributes:
        compiled: Whatever the engine has made in order to run it.
    """

    update: Update
    compiled: Any = None


class Engine(abc.ABC):
    """One way to run updates. `forced` is the value of `settings.forced_path()` for this step.

    Attributes:
        path: Its name in `summary()` and in `KERAS_SPARSE_OPT_PATH`.
    """

    path: str

    @abc.abstractmethod
    def prepare(self, updates: Sequence[Update], forced: str) -> Sequence[Job | Cause | None]:
        """For each update, a job or the cause for declining it. It writes nothing.

        `None` declines one that is on another kind of device, and leaves the cause to that one's
        engine. It sees the updates together, since one may be worth running only beside another.
        """

    @abc.abstractmethod
    def run(self, jobs: Sequence[Job], forced: str) -> None:
        """Runs one or more of the jobs that it prepared."""

    @abc.abstractmethod
    def read(self, job: Job) -> Tensor:
        """The result of a job whose formula `reads`. By its task, that is:

        - "look_up": a row for each id. It may overwrite and return those that it got.
        - "sum": for each bag, the weighted sum of its rows.
        - "dot": for each id, the dot product of its row and its bag's gradient.
        - "square": a vector whose sum is the squared norm of the gradient, with repeats summed.

        The last three take pooled rows, leave out ids outside the table, and give the formula's
        dtype.
        """

    def copy_cause(self, update: Update) -> Cause | None:
        """Why the whole table is copied when this engine writes some of its rows, if it is."""
        return None
