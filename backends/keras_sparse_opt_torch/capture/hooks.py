"""Turns the dense backward pass of a look-up into a sparse COO gradient.

An identity node on the loss runs first in the backward pass. It gives each table an empty sparse
gradient, and arms a `RowRedirect` that adds the rows to it. The rows thus arrive through autograd,
so `.grad`, `autograd.grad` and accumulation over several passes all see them.

A hook of the user's would see the gradient without its rows, so a table that has one stays dense.

Private API: the names of autograd nodes, their `_saved_*` attributes, the dicts that hold hooks and
the id of the running backward pass. Whatever is missing or unknown leaves the gradient dense.
"""

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from keras_sparse_opt.core import causes, pooled
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.core.gradients import Dense, Gradient, Rows
from keras_sparse_opt.core.shards import is_local
from keras_sparse_opt.core.tensors import Tensor, Variable, is_large
from keras_sparse_opt.runtime.engine import forced_path
from keras_sparse_opt.runtime.interface import Capture, Findings
from keras_sparse_opt_torch import bags, replicas, shards
from keras_sparse_opt_torch.capture import hooks, look_up, pooled_gradient, redirect
from keras_sparse_opt_torch.capture.redirect import Lookup, RowRedirect
from keras_sparse_opt_torch.storage import other_device, read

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
COPIED = Cause(
    "it isn't on Keras's device, so the forward pass copies all of it there",
    "Call `kso.attach(model)` after `compile`, or use `kso.layers.EmbeddingBag`. They look its "
    "rows up where it is",
    "large",
)
NO_SPARSE_TENSORS = Cause(
    "torch has no sparse tensors on its device, and those carry the rows through autograd",
    'Build the layer under `keras.device("cpu")` and call `kso.attach(model)`',
    "large",
)

_engine: Any = getattr(torch.autograd.Variable, "_execution_engine", None)
_PACKAGE = __name__.partition(".")[0]
_MOSTLY_ZEROS = 0.01  # Keras gives torch a sparse input as a dense tensor


class TorchCapture(Capture):
    needs_watch = True

    def watch(
        self, loss: Tensor, variables: Sequence[Variable] | None, findings: Findings
    ) -> Tensor:
        findings.too_early = variables is None
        if not variables or getattr(loss, "grad_fn", None) is None:
            return loss
        parameters = [read(variable) for variable in variables]
        findings.causes.update(dict.fromkeys(map(id, parameters), replicas.NOT_SET_UP))
        capturable = parameters
        if shards.is_distributed():  # DDP takes no sparse gradient
            loss, pairs = shards.watched(loss, variables), zip(parameters, variables, strict=True)
            capturable = [each for each, v in pairs if replicas.expect(each) or is_local(v)]
        if forced_path() == "dense":  # this comes before the step, which reads it too
            findings.causes.update(dict.fromkeys(map(id, parameters), causes.TURNED_OFF))
            return loss
        return hooks.watch(loss, capturable, findings)

    def find(self, gradient: Any, variable: Variable, findings: Findings, is_on: bool) -> Gradient:
        if not isinstance(gradient, torch.Tensor):
            return Dense(gradient)
        unwatched = causes.NOT_BUILT if findings.too_early else causes.NO_SCALE_LOSS
        cause = findings.causes.pop(id(read(variable)), unwatched)
        if rows := pooled_gradient.rows_of(gradient, variable.shape):
            return rows
        if gradient.layout == torch.strided:
            return Dense(gradient, cause=cause)
        if gradient.is_sparse and gradient.sparse_dim() == 1 and gradient.shape == variable.shape:
            # `indices()` would insist on coalescing, which sorts and sums in the gradient's dtype.
            return Rows(gradient._indices()[0], gradient._values())
        return Dense(gradient.to_dense())

    def failure(self) -> Cause | None:
        return None if hooks.works() else causes.private_api_changed("torch", torch.__version__)


def watch(
    loss: torch.Tensor, parameters: Iterable[torch.Tensor], findings: Findings
) -> torch.Tensor:
    """Returns the loss to differentiate. `findings` gets why each parameter is dense."""
    by_id, found = {id(parameter): parameter for parameter in parameters}, findings.causes
    found.update(dict.fromkeys(by_id, causes.USED_WHOLE))
    tables = []
    readers_by_id, means = _readers(loss.grad_fn, by_id)
    for key, readers in readers_by_id.items():
        if _gives_rows(readers, by_id[key]):
            readers[0].gives_rows = functools.partial(_is_unhooked, by_id[key], found)
            found[key] = None
            continue
        lookups = [lookup for node in readers if (lookup := _as_lookup(node, means.get(node)))]
        if lookups and not pooled_gradient.has_sparse_tensors(by_id[key].device):
            found[key] = NO_SPARSE_TENSORS
        elif len(lookups) == len(readers) and redirect.pass_id and _engine:
            tables.append(_Table(by_id[key], lookups))
            found[key] = None
        elif any(node.name().startswith("CompiledFunction") for node in readers):
            found[key] = COMPILED
        elif all(node.name() == "ToCopyBackward0" for node in readers):
            found[key] = COPIED if other_device(by_id[key]) else causes.CAST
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


def _readers(
    root: Any, wanted: dict[int, torch.Tensor]
) -> tuple[dict[int, list[Any]], dict[Any, Any]]:
    """Finds the nodes that read each wanted parameter, and any mean of each node's result."""
    readers: dict[int, list[Any]] = {}
    means, seen, stack = {}, {root}, [root]
    while stack:
        node = stack.pop()
        if type(node).__name__ == "MeanBackward1":
            means[node.next_functions[0][0]] = node
        for child, _ in node.next_functions:
            if child is None:
                continue
            if type(child).__name__ == "AccumulateGrad":
                if (key := id(child.variable)) in wanted:
                    readers.setdefault(key, []).append(node)
            elif child not in seen:
                seen.add(child)
                stack.append(child)
    return readers, means


def _gives_rows(readers: list[Any], parameter: torch.Tensor) -> bool:
    """Whether our own node is the table's one reader, and has too few ids for pooling to pay."""
    node, *others = readers
    if others or node.name() != look_up.NAME:
        return False
    is_small = node.ids.numel() * node.shape[1] <= pooled.SMALL_BATCH
    return is_small and _Table(parameter, [Lookup(node)]).hindrance() is None


def _is_unhooked(parameter: torch.Tensor, found: dict[int, Cause | None]) -> bool:
    with torch._C.DisableTorchFunctionSubclass():  # a guard would run for each attribute
        cause = found[id(parameter)] = _Table(parameter, []).hindrance()
    return cause is None


def _as_lookup(node: Any, mean: Any) -> Lookup | None:
    if bags.is_pooling(node):
        return Lookup(node)
    try:
        name = node.name()
        if name == look_up.NAME:
            return Lookup(node, node.saved_tensors[0], None, mean)
        if name == "EmbeddingBackward0":
            if not (node._saved_scale_grad_by_freq or node._saved_sparse):
                padding = node._saved_padding_idx  # -1, for none, may come back unsigned
                padding = padding if 0 <= padding < 2**63 else None
                return Lookup(node, node._saved_indices, padding, mean)
        elif name == "EmbeddingBagBackward0" and (ids := bags.summed_ids(node)) is not None:
            return Lookup(node, ids, sums=True)
        elif name == "IndexSelectBackward0" and node._saved_dim == 0:
            if node._saved_self_sym_sizes:
                return Lookup(node, node._saved_index)
        elif name == "IndexBackward0":  # table[ids]
            ids, *others = node._saved_indices
            if not others and ids is not None and ids.dtype in (torch.int32, torch.int64):
                return Lookup(node, torch.where(ids < 0, ids + node._saved_self_sym_sizes[0], ids))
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


class _Table(NamedTuple):
    parameter: torch.Tensor
    lookups: list[Lookup]

    def hindrance(self) -> Cause | None:
        """Why its rows can't be redirected after all, now that the backward pass has begun."""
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
            empties.append(
                None if cause else RowRedirect(table.parameter, table.lookups, handles).no_rows
            )
        return gradient, None, None, *empties
