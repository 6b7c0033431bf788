"""Tables whose rows are dealt out to the ranks. Each has an ordinary variable of its own rows.

Every exchange begins with a header of a fixed size, by which the ranks see that all are doing the
same. Private API: DDP's list of parameters to ignore.
"""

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
from keras_sparse_opt.runtime.row_access import RowAccess
from keras_sparse_opt.runtime.shards import Placement, Shards, stock_error
from keras_sparse_opt_torch import bags
from keras_sparse_opt_torch.storage import read

IGNORED = "_ddp_params_and_buffers_to_ignore"
_SPARE, _WATCHED = "_keras_sparse_opt_spare", "_keras_sparse_opt_watched"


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
        received = _agreed((_name_of(variable), function.__name__), sent)
        matrix = torch.stack(columns, -1).reshape(-1, len(columns))[order].int()
        arrived = _all_to_all(matrix, sent, received)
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
        ids, shard, length = rows.ids.long(), shard_of(variable), variable.shape[0]
        dtype, pooling = compute_dtype(variable), rows.pooling
        assert shard
        if ids.is_meta:
            matrix, places = gather(ids.reshape(-1)).to(getattr(torch, dtype)), ids
        else:  # in this order the distinct ids come by their owners, and last any outside
            starts = torch.arange(0, (shard.shards + 1) * length, length, device=ids.device)
            order = shard.owners(ids) * length + shard.places(ids)
            order = torch.where((ids >= 0) & (ids < shard.size), order, shard.shards * length)
            distinct, places = order.unique(return_inverse=True)
            sent = torch.searchsorted(distinct, starts).diff().tolist()
            received = _agreed((_name_of(variable), torch.is_grad_enabled()), sent)
            asked = _all_to_all((distinct[: sum(sent)] % length).int(), sent, received)
            found = gather(asked).to(getattr(torch, dtype))
            matrix = _Exchange.apply(found, received, sent, 1 / shard.shards, variable)
            if pooling and pooling.bags is None and 0 < len(distinct) == len(matrix):
                return bags.in_equal_runs(matrix, places, len(ids) // pooling.size, pooling.weights)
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
        return (
            self.stacked(tensor.reshape(-1))[0].view(-1, *tensor.shape).sum(0, dtype=tensor.dtype)
        )


def watched(loss: torch.Tensor, variables: Sequence[Variable]) -> torch.Tensor:
    """Notes that one of our optimizers will step the shards among these variables.

    DDP averages the ranks' gradients. So where each loss is a mean over a batch, it is weighted by
    that batch's size, and the average is the global batch's gradient.
    """
    for variable in (local := list(filter(is_local, variables))):
        vars(variable)[_WATCHED] = _Exchange.count
    if not local or (size := keras_internals.size_of_averaged_batch()) is None:
        return loss
    sizes = _agreed("batch", [size] * dist.get_world_size())
    return loss if len(set(sizes)) == 1 else loss * (size * len(sizes) / sum(sizes))


def _name_of(variable: Variable) -> Any:
    return number_of(variable), whole_shape(variable)


def _agreed(work: Any, numbers: Sequence[int] = ()) -> list[int]:
    """Sends each rank its number, and returns theirs. It raises if one is at other work."""
    tag, count = zlib.crc32(repr(work).encode()), dist.get_world_size()
    header = torch.tensor([(tag, number) for number in numbers or [0] * count])
    tags, received = _all_to_all(header, [1] * count, [1] * count).T.tolist()
    if others := [rank for rank, each in enumerate(tags) if each != tag]:
        raise RuntimeError(
            "Expected all ranks to make and use their sharded tables in the same order. Received: "
            f"ranks {others} at other work than rank {dist.get_rank()}. Make every call on every "
            "rank, with an empty batch if need be."
        )
    return received


def _all_to_all(tensor: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
    given = (tensor.cuda() if dist.get_backend() == "nccl" else tensor).contiguous()
    result = given.new_empty((sum(received), *tensor.shape[1:]))
    dist.all_to_all_single(result, given, received, sent)
    return result.to(tensor.device)


class _Exchange(torch.autograd.Function):
    """An all-to-all whose gradient goes back times `factor`. The rows may be a `table`'s."""

    count = 0  # of those so far that may get a gradient

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sent: Any, received: Any, factor: Any, table: Any) -> Any:
        _Exchange.count += any(ctx.needs_input_grad)
        ctx.facts = sent, received, factor, table, _Exchange.count
        return _all_to_all(tensor, sent, received)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        sent, received, factor, table, number = ctx.facts
        if table is not None and table.trainable and vars(table).get(_WATCHED, -1) < number:
            raise stock_error(table)
        _agreed(("gradient", number))
        return _all_to_all(gradient, received, sent).mul_(factor), None, None, None, None


def named_parameters(module: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """Returns them under all their names. A layer may register its own only once it is asked."""
    for each in list(module.modules()):
        each.named_parameters()
    return dict(module.named_parameters(remove_duplicate=False))


def _zero_if_empty(compute_loss: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras leaves an empty batch's loss empty. It would log NaN, and take no gradient."""
    loss = compute_loss(*args, **kwargs)
    return loss.sum() if getattr(loss, "shape", None) == (0,) else loss


def _without_shards(init: Any, ddp: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Keeps DDP from sending the first rank's shard to all, and from averaging the shards."""
    layers = [each for each in module.modules() if isinstance(each, keras.Layer)]
    local = {id(read(v)) for layer in layers for v in layer.weights if is_local(v)}
    if not local:
        return init(ddp, module, *args, **kwargs)
    for model in (each for each in layers if isinstance(each, keras.Model)):
        Patches().wrap(model, "compute_loss", _zero_if_empty)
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
