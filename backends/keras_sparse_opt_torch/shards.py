"""Tables whose rows are dealt out to the ranks. Each has an ordinary variable of its own rows.

A look-up begins with a header whose size all ranks know, by which they see that all are doing the
same. Private API: DDP's list of parameters to ignore.
"""

import functools
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
import torch.distributed as dist
from keras import ops
from torch.nn.parallel import DistributedDataParallel

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.shards import Shard, is_local, number_of, shard_of, whole_shape
from keras_sparse_opt.core.tensors import Tensor, Variable, compute_dtype
from keras_sparse_opt.runtime.patches import Patches, wrap_class
from keras_sparse_opt.runtime.row_access import RowAccess, is_inside
from keras_sparse_opt.runtime.shards import Placement, Shards, stock_error
from keras_sparse_opt_torch import bags
from keras_sparse_opt_torch.storage import read

IGNORED = "_ddp_params_and_buffers_to_ignore"
_SPARE = "_keras_sparse_opt_spare"
_MOST_EXPANDED = 2**22  # numbers, for a row of each id
_MOST_ROOM = 2**15  # ids in all of a rank's headers


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


class TorchShards(Shards):
    def __init__(self, rows: RowAccess) -> None:
        self.rows = rows

    def placement(self, size: int, block: int) -> Placement | None:
        if not is_distributed() or (count := dist.get_world_size()) == 1:
            return None
        spread = keras.distribution.distribution()
        is_data_parallel = isinstance(spread, keras.distribution.DataParallel)
        if spread and not (is_data_parallel and spread.device_mesh.shape[0] == count):
            raise NotImplementedError(
                f"On torch, `sharded=True` expects `DataParallel` over all {count} ranks. "
                f"Received: {spread}. Use `keras.distribution.DataParallel()`."
            )
        wrap_class(DistributedDataParallel, "__init__", _without_shards)
        shard = Shard(size, block, dist.get_rank(), count)
        return Placement(shard, -(-size // (block * count)) * block)

    def held(self, variable: Variable) -> Shard | None:
        return shard_of(variable)

    def gathered(self, value: Any) -> tuple[list[Any], int]:
        values = [None] * len(_agreed("between steps"))
        dist.all_gather_object(values, value)
        return values, dist.get_rank()

    def check_optimizer(self, variable: Variable, is_ours: Callable[[], bool]) -> None:
        """The backward pass does, as it also sees a loop of the user's."""

    def at_owners(
        self, variable: Variable, rows: Tensor, function: Callable[..., Any], *given: Tensor
    ) -> Tensor:
        if not (shard := shard_of(variable)) or rows.is_meta:
            return function(rows, *given)
        columns = torch.broadcast_tensors(shard.places(rows), *given)
        owners = torch.where(rows < 0, shard.shards, shard.owners(rows)).reshape(-1)
        sent = torch.bincount(owners, minlength=shard.shards)[: shard.shards].tolist()
        order = owners.argsort(stable=True)[: sum(sent)]
        matrix = torch.stack(columns, -1).reshape(-1, len(columns))[order].int()
        received, arrived = _Header.sent((_name_of(variable), function.__name__), sent, matrix)
        turns = torch.arange(len(arrived), device=arrived.device)
        for column in arrived.T[1:]:
            turns = turns[column[turns].argsort(stable=True)]
        # With one more that is for no row, a rank that got none goes the way of the others.
        arrived = torch.nn.functional.pad(arrived[turns], (0, 0, 0, 1))
        arrived[-1, 0] = -1
        if (results := function(*arrived.T)) is None:
            return None
        results = _all_to_all(results[turns.argsort()], received, sent)
        answers = results.new_full((rows.numel(), *results.shape[1:]), -1)
        return answers.index_copy_(0, order, results).view(*rows.shape, *results.shape[1:])

    def fetched(self, variable: Variable, rows: Rows, gather: Callable[..., Tensor]) -> Tensor:
        ids, shard, length = rows.ids, shard_of(variable), variable.shape[0]
        dtype, pooling = compute_dtype(variable), rows.pooling
        assert shard
        if ids.is_meta:
            matrix, places = gather(ids.reshape(-1)).to(getattr(torch, dtype)), ids
        else:  # in this order the distinct ids come by their owners, and last any outside
            end = shard.shards * length
            ids = ids if end < 2**31 else ids.long()
            order = shard.owners(ids) * length + shard.places(ids)
            order = order if rows.inside else torch.where(is_inside(ids, shard.size), order, end)
            distinct, places = order.unique(return_inverse=True)
            starts = torch.arange(0, end + 1, length, device=ids.device)
            sent = torch.searchsorted(distinct, starts).diff().tolist()
            wanted = (distinct[: sum(sent)] % length).int()
            work = _name_of(variable), torch.is_grad_enabled()
            received, asked = _Header.sent(work, sent, wanted)
            found = gather(asked).to(getattr(torch, dtype))
            matrix = _Exchange.apply(found, received, sent, 1 / shard.shards, variable)
            if pooling and pooling.bags is None and 0 < len(distinct) == len(matrix):
                length = len(ids) // pooling.size
                if pooling.weights is not None or len(ids) * matrix.shape[1] > _MOST_EXPANDED:
                    return bags.in_equal_runs(matrix, places, length, pooling.weights)
                each = matrix.index_select(0, places)  # whose gradient needs no sort
                return each.unflatten(0, (-1, length)).sum(1) if length > 1 else each
        if not pooling:
            return torch.embedding(matrix, places)
        if not len(matrix):  # the backward pass must still come by
            matrix, places = torch.nn.functional.pad(matrix, (0, 0, 0, 1)), places + 1
        return self.rows.pool(matrix, places, pooling, dtype)

    def on_each(
        self, function: Callable[..., Any], variables: Sequence[Variable], *given: Tensor
    ) -> Sequence[Tensor]:
        table, arrays = variables[0], [ops.convert_to_tensor(each) for each in variables]
        shard, size = shard_of(table), len(given[0])
        assert shard
        count, name = shard.shards, (_name_of(table), function.__name__, torch.is_grad_enabled())
        if given[0].is_meta:
            return [torch.stack([each] * count) for each in function(shard, arrays, *given)]
        sent, joined = [size] * count, []
        received = _agreed(name, sent)
        for matrix in given:  # each rank pads its lists of ids to a length of its own
            lacking = max(_agreed(name, [matrix.shape[1]] * count)) - matrix.shape[1]
            copies = torch.nn.functional.pad(matrix, (0, lacking), value=-1).repeat(count, 1)
            joined.append(_Exchange.apply(copies, sent, received, count, None))
        results = function(shard, arrays, *joined)
        return [
            _Exchange.apply(each, received, sent, 1 / count, table).unflatten(0, (count, size))
            for each in results
        ]

    def stacked(self, vector: Tensor) -> tuple[Tensor, int]:
        if vector.is_meta:
            return vector, 0
        sent = [len(vector)] * dist.get_world_size()
        received = _agreed("stack", sent)
        joined = _all_to_all(vector.repeat(len(sent)), sent, received)
        return joined, sum(received[: dist.get_rank()])

    def summed(self, tensor: Tensor) -> Tensor:
        each = self.stacked(tensor.reshape(-1))[0].view(-1, *tensor.shape)
        return each.sum(0, dtype=tensor.dtype)


def watched(loss: torch.Tensor, variables: Sequence[Variable]) -> torch.Tensor:
    """Notes that one of our optimizers will step the shards among these variables.

    DDP averages the ranks' gradients. So where each loss is a mean over a batch, it is weighted by
    that batch's size, and the average is the global batch's gradient.
    """
    if not (local := set(map(id, filter(is_local, variables)))):
        return loss
    nodes, stack = set[Any](), [loss.grad_fn]
    while stack:
        nodes.add(node := stack.pop())
        stack += {child for child, _ in node.next_functions if child and child not in nodes}
    exchanges = [node for node in nodes if node.name() == "_ExchangeBackward"]
    numbers, terms, _Loss.terms = sorted(node.number for node in exchanges), _Loss.terms, None
    sizes, since, _Exchange.counted = _Header.batches, _Exchange.counted, _Exchange.count
    # Keras's own step needs no header if its loss has all of the look-ups, and no mask.
    if terms != -1 or numbers != list(range(since + 1, _Exchange.count + 1)) or not numbers:
        size = keras_internals.size_of_batch() if terms == -1 else terms or 0
        sizes = _agreed(("gradients", numbers, terms is None), [size] * dist.get_world_size())
    for node in exchanges:
        node.is_agreed = node.table is None or id(node.table) in local or not node.table.trainable
    return (
        loss * (sizes[dist.get_rank()] * len(sizes) / sum(sizes)) if len(set(sizes)) > 1 else loss
    )


def _name_of(variable: Variable) -> Any:
    return number_of(variable), whole_shape(variable)


class _Header:
    """Each rank's first message to each other: the work, a count, and the rows of ids if they fit.

    Attributes:
        room: The ids that it has room for. It grows alike on all ranks.
        batches: The size of each rank's batch in Keras's `train_step`, as of the latest.
    """

    room, batches = 0, list[int]()

    @classmethod
    def sent(cls, work: Any, counts: list[int], rows: Tensor | None) -> tuple[list[int], Tensor]:
        """Sends each rank that many of the int32 rows. It raises if one is at other work."""
        tag, ones = zlib.crc32(repr(work).encode()) >> 1, [1] * len(counts)
        width = 0 if rows is None else math.prod(rows.shape[1:])
        header = torch.zeros((len(counts), 4 + cls.room), dtype=torch.int32)
        batch, most = keras_internals.size_of_batch(), max(counts) * width
        header[:, :4] = torch.tensor([(tag, count, most, batch) for count in counts])
        if rows is not None and most <= cls.room:
            for message, part in zip(header, rows.cpu().split(counts), strict=True):
                message[4 : 4 + part.numel()] = part.reshape(-1)
        header = _all_to_all(header, ones, ones)
        tags, received, longest, cls.batches = header[:, :4].T.tolist()
        _check_same([each == tag for each in tags])
        if rows is None:
            return received, None
        if max(longest) > cls.room:
            cls.room = min(max(longest) * 9 // 8, _MOST_ROOM // len(counts))
            return received, _all_to_all(rows, counts, received)
        parts = [message[4 : 4 + n * width] for message, n in zip(header, received, strict=True)]
        return received, torch.cat(parts).view(sum(received), *rows.shape[1:]).to(rows.device)


def _check_same(are_same: list[bool]) -> None:
    if others := [rank for rank, is_same in enumerate(are_same) if not is_same]:
        raise RuntimeError(
            "Expected all ranks to make and use their sharded tables in the same order. Received: "
            f"ranks {others} at other work than rank {dist.get_rank()}. Make every call on every "
            "rank, with an empty batch if need be."
        )


def _agreed(work: Any, numbers: Sequence[int] = ()) -> list[int]:
    """Sends each rank its number, and returns theirs."""
    return _Header.sent(work, list(numbers) or [0] * dist.get_world_size(), None)[0]


def _all_to_all(tensor: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
    given = (tensor.cuda() if dist.get_backend() == "nccl" else tensor).contiguous()
    result = given.new_empty((sum(received), *tensor.shape[1:]))
    dist.all_to_all_single(result, given, received, sent)
    return result.to(tensor.device)


class _Exchange(torch.autograd.Function):
    """An all-to-all whose gradient goes back times `factor`. The rows may be a `table`'s."""

    count = counted = 0  # of those that may get a gradient: so far, and as of the latest loss

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sent: Any, received: Any, factor: Any, table: Any) -> Any:
        _Exchange.count += any(ctx.needs_input_grad)
        ctx.way, ctx.table, ctx.number = (sent, received, factor), table, _Exchange.count
        ctx.is_agreed = False
        return _all_to_all(tensor, sent, received)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if not ctx.is_agreed:
            if ctx.table is not None and ctx.table.trainable:
                raise stock_error(ctx.table)
            _agreed(("gradient", ctx.number))
        # A row before each rank's share shows whose gradient it is, where no header has.
        (sent, received, factor), tag = ctx.way, 1 + ctx.number % 255
        first = gradient.new_full((1, *gradient.shape[1:]), tag)
        rows = torch.cat([each for part in gradient.split(received) for each in (first, part)])
        counts = [[count + 1 for count in each] for each in (received, sent)]
        parts = _all_to_all(rows, *counts).split(counts[1])
        _check_same(torch.stack([(part[0] == tag).all() for part in parts]).tolist())
        return torch.cat([part[1:] for part in parts]).mul_(factor), None, None, None, None


def named_parameters(module: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """Returns them under all their names. A layer may register its own only once it is asked."""
    for each in list(module.modules()):
        each.named_parameters()
    return dict(module.named_parameters(remove_duplicate=False))


class _Loss:
    """Wraps a model's `compute_loss`. `terms` is `keras_internals.size_of_loss` of the latest."""

    terms: int | None = None

    @staticmethod
    @torch.compiler.disable
    def compute(model: keras.Model, method: Any, *args: Any, **kwargs: Any) -> Any:
        loss = method(*args, **kwargs)
        _Loss.terms = keras_internals.size_of_loss(
            model, args[2] if args[2:] else kwargs.get("y_pred")
        )
        # Keras leaves an empty batch's loss empty. It would log NaN, and take no gradient.
        return loss.sum() if getattr(loss, "shape", None) == (0,) else loss


def _without_shards(init: Any, ddp: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Keeps DDP from sending the first rank's shard to all, and from averaging the shards."""
    layers = [each for each in module.modules() if isinstance(each, keras.Layer)]
    local = {id(read(v)) for layer in layers for v in layer.weights if is_local(v)}
    if not local:
        return init(ddp, module, *args, **kwargs)
    for model in (each for each in layers if isinstance(each, keras.Model)):
        Patches().wrap(model, "compute_loss", functools.partial(_Loss.compute, model))
    named = named_parameters(module)
    before = getattr(module, IGNORED, [])
    ignored = vars(module)[IGNORED] = [*before, *(n for n, p in named.items() if id(p) in local)]
    if not any(p.requires_grad for name, p in named.items() if name not in ignored):
        # DDP refuses a model that leaves it nothing to do.
        device = keras_internals.torch_device()
        module._parameters[_SPARE] = torch.nn.Parameter(torch.zeros(1, device=device))
    try:
        return init(ddp, module, *args, **kwargs)
    finally:
        module._parameters.pop(_SPARE, None)
