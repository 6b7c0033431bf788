"""Tries a new kernel against the native path on small tables, before it writes a real one.

A card or a release of Triton that we have never seen must cost speed, and never a wrong weight.
"""

import dataclasses
import numbers
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import torch

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.gradients import Dense, Gradient, Pooling, Rows
from keras_sparse_opt.core.tensors import Tensor, Variable, dtype_of
from keras_sparse_opt.rules.formula import COUNT, NOW, Advance, Formula
from keras_sparse_opt.runtime.engine import Read, Update, Work
from keras_sparse_opt.runtime.tensor_engines import NativeEngine
from keras_sparse_opt_torch.engines.gpu import graphs, launch
from keras_sparse_opt_torch.storage import read

if TYPE_CHECKING:
    from keras_sparse_opt.gpu.emit import Kernel

_ROWS, _BAGS, _RUN = 23, 7, 18  # so a hot id spans three chunks, and a bag two tiles
_STEP = 9
_FAINTEST = 1 / 16  # a smaller rate would hide a wrong step
# Sixteen bits may round to either neighbour.
_TOLERANCES = {torch.float64: 1e-9, torch.float16: 2**-9, torch.bfloat16: 2**-6}


@torch.no_grad()
def agrees(kernel: "Kernel", native: NativeEngine, like: Work, as_graph: bool = False) -> bool:
    """Takes the formula, dtypes and scalars of a real update, and touches none of its memory."""
    with (
        keras_internals.outside_stateless_scope(),
        keras_internals.no_autocast(),
        keras_internals.x64(),
        keras.device(str(kernel.device)),
    ):
        sample = _Sample(kernel, like)
        values = sample.warmed_up(native)
        ours, theirs = [], []
        for gradient in sample.gradients():
            ours.append(sample.work(values, gradient))
            theirs.append(sample.work(values, gradient))
        if isinstance(like, Read):
            expected = [native.read(update) for update in theirs]
            received = [launch.result_of(kernel, update) for update in ours]
            if kernel.mode == "square":
                expected, received = ([t.sum() for t in each] for each in (expected, received))
        else:
            native.run(theirs, native.path)
            write = launch.Writer(kernel, graphs.Graphs(kernel.device, 0) if as_graph else None)
            if as_graph:  # recorded on other tables, and so replayed on these
                write([sample.work(values, update.gradient) for update in ours])
            write(ours)
            if write.graphs and write.graphs.has_failed:
                return False
            expected, received = (
                [read(v) for update in each for v in update.variables] for each in (theirs, ours)
            )
        return all(map(_is_close, received, expected))


def _is_close(received: torch.Tensor, expected: torch.Tensor) -> bool:
    if not expected.is_floating_point():
        return torch.equal(received, expected)
    tolerance = _TOLERANCES.get(expected.dtype, 1e-4)
    received, expected = received.double(), expected.double()
    floor = min(tolerance, 1e-4) * float(expected.nan_to_num(0, 0, 0).abs().mean())
    return torch.allclose(received, expected, tolerance, floor, equal_nan=True)


class _Sample:
    """Draws from a generator of its own, so that the user's seeds go on as they would have."""

    def __init__(self, kernel: "Kernel", like: Work) -> None:
        self.kernel, self.like, self.formula = kernel, like, like.formula
        self.random = np.random.default_rng(0)
        self.scalars = {name: _felt(name, like.scalars[name]) for name in like.formula.scalar_names}
        self.history = None
        if like.history is not None:
            shape = max(len(like.history), _ROWS + 1), like.history.shape[1]
            self.history = self.tensor(self.random.uniform(0.6, 0.9, shape))

    def tensor(self, value: np.ndarray, dtype: str | None = None) -> torch.Tensor:
        kind = getattr(torch, dtype or self.formula.dtype)
        return torch.as_tensor(value, dtype=kind, device=self.kernel.device)

    def work(self, values: list[torch.Tensor], batch: Any) -> Any:
        """Like the real one, on copies of `values`."""
        if self.kernel.mode == "look_up":
            batch = Rows(batch.ids, values[0][batch.ids % _ROWS])
        fields = {"variables": list(map(_variable, values)), "scalars": self.scalars, "salt": 77}
        fields |= (
            {"batch": batch} if isinstance(self.like, Read) else {"gradient": batch, "table": True}
        )
        return dataclasses.replace(self.like, history=self.history, **fields)  # type: ignore[arg-type]

    def warmed_up(self, native: NativeEngine) -> list[torch.Tensor]:
        """The arrays after one step, so that the state is of the rule's own making."""
        values: list[torch.Tensor] = []
        shape = _ROWS, self.kernel.width
        for array, variable in zip(self.formula.arrays, self.like.variables, strict=True):
            start = np.full(shape[:1] if array.per_row else shape, array.initial)
            start = start if values else self.random.uniform(-1, 1, shape)
            values.append(self.tensor(start, dtype_of(variable)))
        if not isinstance(self.formula, Advance):
            step = self.formula if isinstance(self.formula, Formula) else self.formula.step
            scalars = {name: self.scalars.get(name, 0.5) for name in step.scalar_names}
            scalars.update(dict.fromkeys((COUNT, NOW), self.tensor(np.array(1), "int32")))
            gradient = Dense(self.tensor(self.random.normal(size=shape)))
            variables = map(_variable, values)
            update = Update(step, list(variables), gradient, scalars, 77, True, self.history)
            native.run([update], native.path)
            values = [read(variable) for variable in update.variables]
        for value in values:
            if not value.is_floating_point():  # counters and stamps
                value.copy_(self.tensor(self.random.integers(_STEP, size=_ROWS), "int32"))
        return values

    def rows(self, *shape: int) -> torch.Tensor:
        """Numbers whose sums are exact in any order, since some rules jump at zero."""
        return self.tensor(self.random.integers(-1024, 1024, shape) / 1024)

    def gradients(self) -> Iterator[Gradient]:
        """Yields a gradient for each branch that the kernel takes at run time."""
        mode, width, count = self.kernel.mode, self.kernel.width, _BAGS * _RUN
        if mode == "listed":
            yield Dense(self.rows(_ROWS, width))
            yield Dense(self.rows(_ROWS, width), self.rows(_ROWS) > 0)
            for dtype in ("int32", "int64"):
                ids = self.tensor(self.random.permutation(_ROWS + 1)[3:], dtype)
                yield Rows(ids, self.rows(len(ids), width) * (ids < _ROWS)[:, None], distinct=True)
            return
        ids = self.random.integers(-2, _ROWS + 2, count)
        ids[self.random.random(count) < 0.7] = 5
        narrow, wide = self.tensor(ids, "int32"), self.tensor(ids, "int64")
        if mode == "look_up":
            yield from (Rows(some, None) for some in (narrow, wide))
            return
        if mode == "sorted":
            yield Rows(wide, self.rows(count, width))
        weights = self.tensor(self.random.integers(-4, 5, count) / 4)
        bags = self.tensor(self.random.integers(_BAGS - 1, size=count), "int32")
        yield Rows(narrow, self.rows(_BAGS, width), pooling=Pooling(_BAGS, None, weights))
        yield Rows(wide, self.rows(_BAGS, width), pooling=Pooling(_BAGS, bags))


def _felt(name: str, scalar: Tensor) -> Any:
    if isinstance(scalar, numbers.Real):
        return float(scalar) if abs(float(scalar)) > _FAINTEST else _FAINTEST
    if name in (COUNT, NOW):
        return torch.full_like(scalar, _STEP)
    return torch.where(scalar.abs() > _FAINTEST, scalar, _FAINTEST)


def _variable(value: torch.Tensor) -> Variable:
    return keras.Variable(value.clone(), dtype=dtype_of(value), trainable=False, name="trial")
