"""Creates the state of a rule's optimizer, in the order in which it is saved."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras

from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.shards import set_shard, shard_of, whole_shape
from keras_sparse_opt.core.tensors import Tensor, Variable, compute_dtype, dtype_of, path_of
from keras_sparse_opt.rules.formula import AVERAGE, BUFFER, SEEN
from keras_sparse_opt.runtime.interface import Storage
from keras_sparse_opt.state.hybrid import keras_side_of
from keras_sparse_opt.state.hyperparameters import Hyperparameters
from keras_sparse_opt.state.plan import Plan, make_plans
from keras_sparse_opt.state.rows import filled
from keras_sparse_opt.state.table import first_average
from keras_sparse_opt.training.accumulation import PRESENT


class Role(NamedTuple):
    """The purpose of one of an optimizer's variables, with the variable whose state it is."""

    name: str
    shape: Sequence[int]
    owner: Variable | None = None


class Builder:
    """Adds variables to an optimizer.

    Attributes:
        roles: What each of them is for, by its `id`.
        late_copies: Those that start as a copy of a variable which had no value yet, with that.
    """

    def __init__(self, optimizer: keras.optimizers.Optimizer, storage: Storage) -> None:
        self.optimizer, self.storage, self.roles = optimizer, storage, dict[int, Role]()
        self.late_copies: list[tuple[Variable, Variable]] = []

    def for_keras(self, variable: Variable, role: str) -> Variable:
        """State that Keras's `build` asks for. A hybrid's has the dtype that Keras gives it."""
        side = keras_side_of(self.optimizer)
        # Keras assigns such a copy afterwards, which is lost if TensorFlow is tracing the step.
        is_copy = role == AVERAGE or (side and role in side.copies)
        is_late = is_copy and not self.storage.is_initialized(variable)
        initial = (lambda: first_average(variable)) if is_copy and not is_late else 0.0
        dtype = dtype_of(variable) if side else compute_dtype(variable)
        state = self._add(variable, role, len(variable.shape), initial, dtype)
        self.late_copies += [(state, variable)] if is_late else []
        return state

    def make_late_copies(self) -> None:
        for state, variable in self.late_copies:
            self.storage.write(state, keras.ops.cast(self.storage.read(variable), dtype_of(state)))

    def arrays_for(self, plan: Plan) -> dict[str, Variable]:
        optimizer, variable = self.optimizer, plan.variable
        # Frozen rows' counters are stopped at once, and a graph may make its variables later.
        with self.storage.eagerly() if plan.frozen else contextlib.nullcontext():
            if side := keras_side_of(optimizer):
                arrays = side.arrays_of(variable)
            else:
                arrays = {spec.role: self._add(variable, *spec) for spec in plan.specs}
        if plan.is_table:
            self.storage.tune_memory([variable, *arrays.values()])
        if optimizer.use_ema:
            arrays[AVERAGE] = internals.average_of(optimizer, variable)
        if optimizer.gradient_accumulation_steps:
            arrays[BUFFER] = internals.accumulator_of(optimizer, variable)
            arrays[SEEN] = self._add(variable, SEEN, 1, 0.0, "float32")
        return arrays

    def shared(self, name: str, shape: tuple[int, ...], initial: float, dtype: str) -> Variable:
        """State that belongs to the whole optimizer."""
        return self.optimizer.add_variable(shape, _Initial(initial), dtype, name=name)

    def foreseen(self, variables: Sequence[Variable], stepped: Sequence[Variable]) -> list[Role]:
        """Returns the arrays that `build` would add for these variables, of which some step."""
        roles, optimizer = [], self.optimizer
        plans = make_plans(Hyperparameters(optimizer, self.storage, optimizer.rule(), {}), stepped)
        for plan in plans:
            shape = whole_shape(plan.variable)
            shapes = {spec.role: shape[: spec.rank] for spec in plan.specs}
            shapes |= {AVERAGE: shape} if optimizer.use_ema else {}
            shapes |= {SEEN: shape[:1]} if optimizer.gradient_accumulation_steps else {}
            roles += [Role(role, sizes, plan.variable) for role, sizes in shapes.items()]
        if optimizer.gradient_accumulation_steps:
            roles += [
                *(Role(BUFFER, whole_shape(v), v) for v in variables),
                Role(PRESENT, [len(plans)]),
            ]
        return roles + [Role(state.name, ()) for state in optimizer.rule().shared]

    def _add(self, variable: Variable, role: str, rank: int, initial: Any, dtype: str) -> Variable:
        """State that has the first `rank` axes of `variable`, and lives where it does."""
        shape, name = tuple(variable.shape[:rank]), f"{path_of(variable).replace('/', '_')}_{role}"
        with self.storage.scope_for_state_of(variable):
            options = {"layout": self.storage.layout(variable, rank), "name": name}
            state = self.optimizer.add_variable(shape, _Initial(initial), dtype, **options)
        self.roles[id(state)] = Role(role, whole_shape(variable)[:rank], variable)
        return set_shard(state, shard_of(variable))


class _Initial(keras.initializers.Initializer):
    """A number or a function. Keras's `Constant` would allocate the tensor twice, in float32."""

    def __init__(self, value: float | Callable[[], Tensor]) -> None:
        self.value = value

    def __call__(self, shape: Sequence[int], dtype: str) -> Tensor:
        if callable(self.value):
            return keras.ops.cast(self.value(), dtype)
        return filled(shape, self.value, dtype)
