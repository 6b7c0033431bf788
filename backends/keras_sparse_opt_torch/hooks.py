"""Turns the dense backward pass of a look-up into a sparse COO gradient.

An identity node on the loss runs first in the backward pass, and arms two kinds of hook for that
pass alone. A pre-hook on each look-up takes its rows and returns `None`, which skips the dense
backward. A hook on the table adds the rows to the empty sparse gradient that the identity node
gave it. The rows thus arrive through autograd, so `.grad`, `autograd.grad` and accumulation over
several passes all see them.

A hook of the user's would see the gradient without its rows, so a table that has one stays dense.

Private API: the names of autograd nodes, their `_saved_*` attributes, the dicts that hold hooks and
the id of the running backward pass. Whatever is missing or unknown leaves the gradient dense.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from keras_sparse_opt.core import causes
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.tensors import is_large
from keras_sparse_opt.runtime.interface import Findings

COMPILED = Cause(
    "its look-up is inside `torch.compile`",
    "Call `kso.attach(model)` after `compile`, or keep the look-up out with "
    "`layer.call = torch.compiler.disable(layer.call)`",
    "large",
)
HOOKED = Cause(
    "a hook on it, or on its look-up's autograd node, expects the whole gradient",
    "Hook the rows that the look-up returns instead",
    "large",
)

_pass_id: Any = getattr(torch._C, "_current_graph_task_id", None)
_engine: Any = getattr(torch.autograd.Variable, "_execution_engine", None)
_PACKAGE = __name__.partition(".")[0]
_MOSTLY_ZEROS = 0.01  # Keras gives torch a sparse input as a dense tensor


class _Lookup(NamedTuple):
    node: Any
    ids: torch.Tensor
    padding: int | None = None  # an id that gets no gradient


def watch(
    loss: torch.Tensor, parameters: Iterable[torch.Tensor], findings: Findings
) -> torch.Tensor:
    """Returns the loss to differentiate. `findings` gets why each parameter is dense."""
    by_id, found = {id(parameter): parameter for parameter in parameters}, findings.causes
    found.update(dict.fromkeys(by_id, causes.USED_WHOLE))
    tables = []
    for key, readers in _readers(loss.grad_fn, by_id).items():
        lookups = [lookup for node in readers if (lookup := _as_lookup(node))]
        if len(lookups) == len(readers) and _pass_id and _engine:
            tables.append(_Table(by_id[key], lookups))
            found[key] = None
        elif any(node.name().startswith("CompiledFunction") for node in readers):
            found[key] = COMPILED
        elif all(node.name() == "ToCopyBackward0" for node in readers):
            found[key] = causes.CAST
        elif is_large(by_id[key]):
            if key not in findings.fed_sparsely:  # once, as counting waits for the device
                findings.fed_sparsely[key] = any(map(_multiplies_a_sparse_input, readers))
            found[key] = causes.SPARSE_INPUT if findings.fed_sparsely[key] else found[key]
    if tables:
        loss = _Arm.apply(loss, tables, found, *(table.parameter for table in tables))
    return loss


def works() -> bool:
    """Whether a plain look-up is captured on this version of torch."""
    with torch.enable_grad():
        table = torch.ones(2, 1, device="cpu", requires_grad=True)
        loss = torch.nn.functional.embedding(torch.tensor([1], device="cpu"), table).sum()
        return torch.autograd.grad(watch(loss, [table], Findings()), [table])[0].is_sparse


def _readers(root: Any, wanted: dict[int, torch.Tensor]) -> dict[int, list[Any]]:
    """For each wanted parameter in the graph, the nodes that read it."""
    readers: dict[int, list[Any]] = {}
    seen, stack = {root}, [root]
    while stack:
        node = stack.pop()
        for child, _ in node.next_functions:
            if child is None:
                continue
            if type(child).__name__ == "AccumulateGrad":
                if (key := id(child.variable)) in wanted:
                    readers.setdefault(key, []).append(node)
            elif child not in seen:
                seen.add(child)
                stack.append(child)
    return readers


def _as_lookup(node: Any) -> _Lookup | None:
    try:
        name = node.name()
        if name == "EmbeddingBackward0":
            if not (node._saved_scale_grad_by_freq or node._saved_sparse):
                padding = node._saved_padding_idx  # -1, for none, may come back unsigned
                return _Lookup(node, node._saved_indices, padding if 0 <= padding < 2**63 else None)
        elif name == "IndexSelectBackward0" and node._saved_dim == 0:
            if node._saved_self_sym_sizes:
                return _Lookup(node, node._saved_index)
        elif name == "IndexBackward0":  # table[ids]
            ids, *others = node._saved_indices
            if not others and ids is not None and ids.dtype in (torch.int32, torch.int64):
                return _Lookup(node, torch.where(ids < 0, ids + node._saved_self_sym_sizes[0], ids))
    except AttributeError:
        pass
    return None


def _multiplies_a_sparse_input(node: Any) -> bool:
    name = {"MmBackward0": "_saved_self", "SparseAddmmBackward0": "_saved_mat1"}.get(node.name())
    given = getattr(node, name, None) if name else None
    if given is None or given.requires_grad or given.is_meta:
        return False
    is_dense = given.layout == torch.strided
    return not is_dense or bool(given.count_nonzero() < _MOSTLY_ZEROS * given.numel())


def _sparse(like: torch.Tensor, ids: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return torch.sparse_coo_tensor(ids[None], values, like.shape, check_invariants=False)


class _Table(NamedTuple):
    parameter: torch.Tensor
    lookups: list[_Lookup]

    def hindrance(self) -> Cause | None:
        """Why its rows can't be diverted after all, now that the backward pass has begun."""
        try:
            groups = [self.parameter._backward_hooks, self.parameter._post_accumulate_grad_hooks]
            for node, *_ in self.lookups:  # a node shows its hooks only through a handle
                with node.register_hook(_no_change) as handle:
                    groups.append(dict(handle.hooks_dict_ref()))
        except AttributeError:
            return causes.private_api_changed("torch", torch.__version__)
        hooks = [hook for group in groups if group for hook in group.values()]
        are_ours = all(str(getattr(hook, "__module__", "")).startswith(_PACKAGE) for hook in hooks)
        return None if are_ours else HOOKED


def _no_change(*gradients: Any) -> None:
    pass


class _Diversion:
    """One table's rows in one backward pass. Dynamo would otherwise try to compile the hooks."""

    def __init__(self, table: _Table, handles: list[Any]) -> None:
        self.parameter, self.pass_id = table.parameter, _pass_id()
        self.ids: list[torch.Tensor] = []
        self.values: list[torch.Tensor] = []
        for node, ids, padding in table.lookups:
            handles.append(node.register_prehook(functools.partial(self.take, ids, padding)))
        handles.append(self.parameter.register_hook(self.deliver))

    def no_rows(self) -> torch.Tensor:
        table = self.parameter
        ids = torch.empty(0, dtype=torch.int64, device=table.device)
        return _sparse(table, ids, table.new_empty((0, *table.shape[1:])))

    @torch.compiler.disable
    def take(
        self, ids: torch.Tensor, padding: int | None, gradients: tuple[torch.Tensor | None]
    ) -> tuple[None] | None:
        (gradient,) = gradients
        if _pass_id() != self.pass_id or gradient is None or gradient.layout != torch.strided:
            return None
        # Copies, as the caller may refill its ids, and other tables may get this same gradient.
        layout = {"copy": True, "memory_format": torch.contiguous_format}
        ids = ids.to(self.parameter.device, torch.int64, **layout)
        if padding is None:
            gradient = gradient.to(**layout)
        else:  # with a gradient of zero, the padding row would still take a step
            ids, gradient = ids[is_real := ids != padding], gradient[is_real]
        self.ids.append(ids.view(-1))
        self.values.append(gradient.reshape(ids.numel(), *self.parameter.shape[1:]))
        return (None,)

    @torch.compiler.disable
    def deliver(self, gradient: torch.Tensor) -> torch.Tensor | None:
        if _pass_id() != self.pass_id or not self.ids:
            return None
        is_rows = gradient.is_sparse and gradient.sparse_dim() == 1
        if is_rows and gradient._nnz():  # joined, as adding would sum 16-bit repeats in 16 bits
            self.ids.append(gradient._indices()[0])
            self.values.append(gradient._values())
        rows = _sparse(self.parameter, _joined(self.ids), _joined(self.values))
        return rows if is_rows else gradient + rows


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _remove(handles: list[Any]) -> None:
    while handles:
        handles.pop().remove()


class _Arm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, loss: torch.Tensor, tables: list[_Table], found: Any, *parameters: Any
    ) -> Any:
        ctx.tables, ctx.found = tables, found
        return loss.clone()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():  # create_graph=True: the caller will differentiate it again
            return gradient, None, None, *[None] * len(ctx.tables)
        handles: list[Any] = []
        # The hooks go when the pass ends, or with the graph if the pass fails.
        _engine.queue_callback(weakref.finalize(ctx, _remove, handles))
        empties = []
        for table in ctx.tables:
            cause = ctx.found[id(table.parameter)] = table.hindrance()
            empties.append(None if cause else _Diversion(table, handles).no_rows())
        return gradient, None, None, *empties
