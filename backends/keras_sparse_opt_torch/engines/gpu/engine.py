"""The engine that runs updates in the GPU kernel."""

import functools
import math
import numbers
import warnings
import weakref
from collections.abc import MutableMapping, Sequence
from typing import Any

import torch

from keras_sparse_opt.core.causes import Cause, from_error
from keras_sparse_opt.core.gradients import Dense
from keras_sparse_opt.core.tensors import dtype_of
from keras_sparse_opt.program.nodes import Program
from keras_sparse_opt.program.trace import trace
from keras_sparse_opt.rules.formula import AnyFormula, Formula
from keras_sparse_opt.runtime.engine import Job, Read, Runner, Update, Work
from keras_sparse_opt_torch.engines.gpu import graphs, launch, trial
from keras_sparse_opt_torch.engines.native import STRIDED, InPlace, TorchEngine
from keras_sparse_opt_torch.storage import is_capturing, is_plain, read

_WIDEST = 8192  # a row must fit in registers

_SIZE = Cause(f"the GPU kernel takes rows of 1 to {_WIDEST:,} elements, and fewer than 2**31")
_QUANTIZED = Cause("the GPU kernel reads no quantized table")
_NO_TABLE = Cause("the GPU kernel steps the rows of a dense gradient for tables alone")
_GRAPH = Cause(
    "a CUDA graph is being captured, and the GPU kernel has yet to be tried",
    "Take a step before the capture",
)
_DISAGREES = Cause(
    "on a small table the GPU kernel gave other numbers than the native path, so it is not used",
    "Please report this, with the card and the versions of torch and Triton",
)


class TorchGpuEngine(InPlace):
    """Updates that have the same kernel share its launches.

    Attributes:
        device_type: The one that it serves. Triton's interpreter can serve the CPU.
    """

    path = "fused"
    device_type = "cuda"

    def __init__(self, native: TorchEngine) -> None:
        self.native = native
        # Weak, since a rule may refer to its optimizer, and so to the tables.
        self.by_formula: MutableMapping[AnyFormula, dict[Any, Any]] = weakref.WeakKeyDictionary()
        self.by_program: dict[Any, Any] = {}

    def prepare(self, works: Sequence[Work], forced: str) -> list[Job | Cause | None]:
        return [self._answer(work) for work in works]

    def runner(self, jobs: Sequence[Job], forced: str) -> Runner:
        if isinstance(jobs[0].work, Read):
            return functools.partial(_read, jobs[0].compiled)
        groups: dict[Any, list[int]] = {}
        for place, job in enumerate(jobs):
            groups.setdefault(job.compiled, []).append(place)
        writers = [(self._writer(jobs[places[0]]), places) for places in groups.values()]

        def write(updates: Sequence[Update]) -> None:
            for writer, places in writers:
                with _made_current(writer.kernel.device):
                    writer([updates[place] for place in places])

        return write

    def _writer(self, job: Job) -> launch.Writer:
        """A batch of another size gets another writer, so the graphs are kept with the formula."""
        kernel, known = job.compiled, self.by_formula[job.work.formula]
        if not kernel.can_be_recorded or is_capturing():
            return launch.Writer(kernel, None)
        return launch.Writer(kernel, known.setdefault(kernel, graphs.Graphs(kernel.device)))

    def _answer(self, work: Work) -> Job | Cause | None:
        formula, gradient, table = work.formula, work.batch, read(work.variables[0])
        if (device := table.device).type != self.device_type:
            return None
        for tensor in (table, *map(read, work.variables[1:])):
            is_there = is_plain(tensor) and tensor.device == device
            if not (is_there and tensor.is_contiguous()) or tensor.data_ptr() % 16:
                return STRIDED
        if not table.is_floating_point():
            return _QUANTIZED
        width = math.prod(table.shape[1:])
        if isinstance(work, Update) and isinstance(gradient, Dense) and not work.table:
            if gradient.mask is not None or (isinstance(formula, Formula) and formula.row_wise):
                return _NO_TABLE
            width = 1  # each element steps by itself, so one kernel serves all shapes
        if not (0 < width <= _WIDEST and table.numel()):
            return _SIZE
        if max(launch.sizes_of(table, gradient, width)) > launch.MOST:
            return _SIZE
        is_listed = isinstance(gradient, Dense) or (gradient.distinct and not gradient.pooling)
        mode = work.kind if isinstance(work, Read) else "listed" if is_listed else "sorted"
        scalars = [work.scalars[name] for name in formula.scalar_names]
        kinds = tuple(None if isinstance(s, numbers.Real) else dtype_of(s) for s in scalars)
        key = (tuple(map(dtype_of, work.variables)), width, kinds, mode, device)
        known = self.by_formula.setdefault(formula, {})
        if (kernel := known.get(key)) is None:
            if is_capturing():
                return _GRAPH
            kernel = known[key] = self._kernel_for(work, key)
        return kernel if isinstance(kernel, Cause) else Job(work, kernel)

    def _kernel_for(self, work: Work, key: tuple[Any, ...]) -> Any:
        """A kernel that has passed its trial, or the cause for having none."""
        try:
            program = trace(work.formula)
        except Exception as error:  # a user's rule may raise anything on symbols
            return from_error("the GPU kernel can't hold the rule", error)
        if (program, key) not in self.by_program:
            self.by_program[program, key] = self._tried(work, program, *key)
        return self.by_program[program, key]

    def _tried(self, work: Work, program: Program, *key: Any) -> Any:
        *layout, mode, device = key
        try:
            from keras_sparse_opt.gpu.emit import Kernel, Layout
        except Exception as error:
            return from_error("Triton can't be imported", error)
        try:
            with _made_current(device):
                kernel = Kernel(program, Layout(*layout), mode, device)
                if trial.agrees(kernel, self.native, work):
                    kernel.can_be_recorded = mode == "sorted" and self._records(kernel, work)
                    return kernel
        except Exception as error:
            return from_error("Triton can't run the GPU kernel", error)
        warnings.warn(f"On {device}, {_DISAGREES}.", RuntimeWarning, stacklevel=2)
        return _DISAGREES

    def _records(self, kernel: Any, work: Work) -> bool:
        return kernel.device.type != "cuda" or trial.agrees(kernel, self.native, work, True)


def _read(kernel: Any, works: Sequence[Read]) -> torch.Tensor:
    with _made_current(kernel.device):
        return launch.result_of(kernel, *works)


def _made_current(device: torch.device) -> Any:
    """Triton launches on the current device's current stream."""
    return torch.cuda.device(-1 if device.index is None else device.index)
