"""Whole steps of pooled look-ups: our `fit`, beside plain torch loops in the same process."""

import warnings
from collections.abc import Callable
from typing import Any

import keras
import torch

import keras_sparse_opt as kso
from benchmarks.floor import KernelClock, bare_update
from benchmarks.ids import SHAPES, Shape
from benchmarks.timing import Runner, race, repeating, serve
from benchmarks.workloads import collected, pooled, with_leaves


def _loop(shape: Shape, look_up: Callable[[Any], Any], tables: list[Any], arrange: Any) -> Runner:
    """`arrange` puts a batch's ids in the form that suits the look-up, outside the clock."""
    head = torch.nn.Linear(shape.tables * shape.width, 1)
    optimizer = torch.optim.Adagrad([*tables, *head.parameters()], 0.001)
    targets = torch.rand(shape.batch, 1)

    def step(ids: Any) -> None:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(head(look_up(ids)), targets).backward()
        optimizer.step()

    return repeating(step, lambda: arrange(torch.from_numpy(shape.draw(shape.batch)).long()))


def fbgemm(rule: str, shape: Shape, arrange: Any = torch.flatten, remap: Any = None) -> Runner:
    """`remap` turns what `arrange` gave into rows, inside the clock."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    table = (shape.rows, shape.width, training.EmbeddingLocation.HOST, training.ComputeDevice.CPU)
    tables = training.SplitTableBatchedEmbeddingBagsCodegen(
        [table] * shape.tables, optimizer=EmbOptimType[rule], learning_rate=0.001
    )
    offsets = torch.arange(shape.tables * shape.batch + 1) * shape.bag
    return _loop(shape, lambda ids: tables(remap(ids) if remap else ids, offsets), [], arrange)


def _torch_optim(shape: Shape) -> Runner:
    sizes = shape.rows, shape.width
    layers = [torch.nn.EmbeddingBag(*sizes, mode="sum", sparse=True) for _ in range(shape.tables)]

    def look_up(ids: Any) -> torch.Tensor:
        return torch.cat([bag(own) for bag, own in zip(layers, ids, strict=True)], dim=1)

    return _loop(shape, look_up, [bag.weight for bag in layers], torch.unbind)


def whole_steps(index: int) -> dict[str, float]:
    warnings.filterwarnings("ignore", "Sparse invariant")
    shape = SHAPES[index]
    ours = collected if shape.tables > 1 else pooled
    runners: dict[str, Runner] = {
        "ours row-wise": ours(kso.RowwiseAdagrad(), shape),
        "fbgemm row-wise": fbgemm("EXACT_ROWWISE_ADAGRAD", shape),
        "ours": ours(kso.Adagrad(), shape),
        "fbgemm": fbgemm("EXACT_ADAGRAD", shape),
        "torch": _torch_optim(shape),
        "stock layers": pooled(kso.RowwiseAdagrad(), shape, "stock"),
        "frozen": ours(None, shape),
    }
    if keras.backend.backend() == "torch":
        runners["frozen"] = with_leaves(runners["frozen"])
    bare = runners["bare step"] = KernelClock(runners["ours row-wise"], bare_update(shape))
    clock = runners["ours row-wise"] = KernelClock(runners["ours row-wise"])
    results = race(runners, rounds=12, seconds=0.12)
    return results | clock.times() | {"bare update": bare.times()["update"]}


if __name__ == "__main__":
    serve(globals())
