"""Runs a kernel on torch's tensors. Nothing here waits for the device."""

import dataclasses
import functools
import numbers
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from keras_sparse_opt.core.gradients import Dense, Gradient, Pooling, Rows
from keras_sparse_opt.rules.formula import Formula
from keras_sparse_opt.runtime.engine import Read, Update, Work
from keras_sparse_opt_torch.engines.gpu import graphs
from keras_sparse_opt_torch.storage import read, writable

if TYPE_CHECKING:
    from keras_sparse_opt.gpu.emit import Kernel

# Keys and places are int32, with room for padding.
MOST = 2**31 - 2**12

_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")


class _Tasks:
    """The tasks of one launch, laid out as the skeleton says, and the tensors they point to."""

    def __init__(self, kernel: "Kernel", written: frozenset[int] = frozenset()) -> None:
        self.kernel, self.written = kernel, written
        self.words: list[int] = []
        self.held: list[torch.Tensor] = []
        self.count = self.places = self.keys = 0

    def add(self, work: Work, arrays: Sequence[torch.Tensor]) -> None:
        gradient, width, mode = work.batch, self.kernel.width, self.kernel.mode
        rows, count = sizes_of(arrays[0], gradient, width)
        ids = gradient.mask if isinstance(gradient, Dense) else gradient.ids
        has_values = isinstance(work.formula, Formula) or mode in ("look_up", "dot", "square")
        values = gradient.values if has_values else None
        pooling = gradient.pooling if isinstance(gradient, Rows) else None
        bag_count, bags, weights, _ = pooling or Pooling(count)
        run = count // bag_count if bags is None and bag_count else 1
        sizes = [(values, bag_count * width), (weights, count), (bags, count)]
        fits = all(tensor is None or tensor.numel() == size for tensor, size in sizes)
        if not fits or (bags is None and run * bag_count != count):
            raise ValueError(
                f"Expected a weight and one of {bag_count} rows of values for each of {count} ids. "
                "Received: sizes that don't match. Give ids and weights the same structure."
            )
        address, real = self.address, getattr(torch, work.formula.dtype)
        self.words += (self.places, self.keys, work.salt, rows, count)
        self.words += (address(ids), 0 if ids is None else ids.itemsize)
        self.words += (address(values, None if mode == "look_up" else real),)
        self.words += (0 if values is None else bag_count, run, address(bags, torch.int32))
        self.words += (address(weights, real), address(work.history, real))
        self.words += [array.data_ptr() for array in arrays]
        for name in work.formula.scalar_names:
            scalar = work.scalars[name]
            is_number = isinstance(scalar, numbers.Real)
            self.words += _WORD.unpack(_DOUBLE.pack(scalar)) if is_number else [address(scalar)]
        self.count, self.keys = self.count + 1, self.keys + rows + 1
        self.places += -(-count // self.kernel.span) * self.kernel.span

    def address(self, tensor: torch.Tensor | None, dtype: torch.dtype | None = None) -> int:
        if tensor is None:
            return 0
        tensor = tensor if dtype in (None, tensor.dtype) else tensor.to(dtype)
        self.held.append(tensor := _usable(tensor, self.kernel.device, self.written))
        return tensor.data_ptr()

    def upload(self, into: torch.Tensor | None = None) -> torch.Tensor:
        device: Any = self.kernel.device
        if device.type == "cuda":  # from any other memory, the copy would wait
            words = graphs.pinned(self.words)
        else:
            words = torch.tensor(self.words, dtype=torch.int64, device="cpu")
        if into is None:
            return words.to(device, non_blocking=True)
        return into.copy_(words, non_blocking=True)


def sizes_of(table: torch.Tensor, gradient: Gradient, width: int) -> tuple[int, int]:
    """The rows of that width in the variable, and the ids that the gradient has for them."""
    rows = table.numel() // width
    return rows, rows if isinstance(gradient, Dense) else gradient.ids.numel()


class Writer:
    """Runs one kernel's updates. Once its sizes repeat, it is one upload and one CUDA graph.

    The launches read every address and number from the upload, so the graph suits any later step.
    """

    def __init__(self, kernel: "Kernel", recorded: graphs.Graphs | None) -> None:
        self.kernel, self.graphs = kernel, recorded

    def __call__(self, updates: Sequence[Update]) -> None:
        kernel, dtype = self.kernel, updates[0].formula.dtype
        arrays = [[writable(variable) for variable in update.variables] for update in updates]
        tensors = [tensor for group in arrays for tensor in group]
        written = frozenset(tensor.untyped_storage().data_ptr() for tensor in tensors)
        launches = [_Tasks(kernel, written)]
        for update, group in zip(updates, arrays, strict=True):
            rows, count = sizes_of(group[0], update.gradient, kernel.width)
            if launches[-1].keys + rows > MOST or launches[-1].places + count > MOST:
                launches.append(_Tasks(kernel, written))
            if count:
                launches[-1].add(update, group)
        for tasks in launches:
            if tasks.count and kernel.mode == "sorted":
                self._sorted(tasks, dtype)
            elif tasks.count:
                fields = len(tasks.words) // tasks.count
                kernel.main(tasks.places // kernel.tile, tasks.upload(), tasks.count, fields)
        # Autograd must see the write, to refuse a stale graph that saved these tensors.
        torch.autograd.graph.increment_version(tensors)

    def _sorted(self, tasks: _Tasks, dtype: str) -> None:
        # The last task takes the added places, as it does its own padding.
        places = min(graphs.rounded_up(tasks.places, self.kernel.span), MOST)
        sizes = tasks.count, places, len(tasks.words)
        launch = functools.partial(_run_sorted, self.kernel, tasks.count, places, dtype)
        if not (self.graphs and self.graphs.replayed(sizes, tasks.upload, launch)):
            _run_sorted(self.kernel, tasks.count, tasks.places, dtype, tasks.upload())


def result_of(kernel: "Kernel", work: Read) -> torch.Tensor:
    arrays, rows, tasks = list(map(read, work.variables)), work.batch, _Tasks(kernel)
    table, count, real = arrays[0], rows.ids.numel(), getattr(torch, work.formula.dtype)
    if kernel.mode == "look_up":
        result = _usable(rows.values.to(table.dtype), table.device)
        work = dataclasses.replace(work, batch=Rows(rows.ids, result))
    elif kernel.mode == "sum":
        assert rows.pooling
        result = table.new_empty((rows.pooling.size, kernel.width), dtype=real)
    else:
        padded = -(-count // kernel.span) * kernel.span
        result = table.new_empty(padded if kernel.mode == "square" else count, dtype=real)
    if not count:
        return result.zero_()
    tasks.add(work, arrays)
    if kernel.mode == "square":
        _run_sorted(kernel, 1, tasks.places, work.formula.dtype, tasks.upload(), result)
        return result
    task = order = starts = tasks.upload()
    if kernel.mode != "sum":
        kernel.main(-(-count // kernel.tile), task, *[result] * (kernel.mode == "dot"))
        return result
    if rows.pooling and rows.pooling.bags is not None:
        bags, order = rows.pooling.bags.to(table.device).sort(stable=True)
        each = torch.arange(len(result) + 1, dtype=bags.dtype, device=table.device)
        starts = torch.searchsorted(bags, each)
    kernel.main(len(result), task, order, starts, result)
    return result


def _run_sorted(
    kernel: "Kernel",
    count: int,
    places: int,
    dtype: str,
    words: torch.Tensor,
    result: torch.Tensor | None = None,
) -> None:
    given, chunks = (words, count, len(words) // count), places // kernel.chunk
    keys = words.new_empty(places, dtype=torch.int32)
    kernel.make_keys(places // kernel.span, *given, keys)
    keys, order = keys.sort(stable=True)
    sums = words.new_empty(chunks * kernel.width, dtype=getattr(torch, dtype))
    kernel.sum_chunks(chunks, *given, keys, order, sums, across=kernel.strips)
    kernel.join_chunks(chunks, *given, keys, sums, across=kernel.strips)
    result = sums if result is None else result  # a step gives none
    kernel.main(places // kernel.tile, *given, keys, order, sums, result)


def _usable(
    tensor: torch.Tensor, device: Any, written: frozenset[int] = frozenset()
) -> torch.Tensor:
    """A copy, unless it is plain memory on the device that won't change under the kernel's feet."""
    is_plain = tensor.device == device and tensor.is_contiguous() and not tensor.is_neg()
    is_aligned = is_plain and not tensor.data_ptr() % 16
    if is_aligned and tensor.untyped_storage().data_ptr() not in written:
        return tensor
    return tensor.to(device, copy=True, memory_format=torch.contiguous_format)
