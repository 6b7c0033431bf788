"""Whole steps of pooled look-ups: our `fit`, beside plain torch loops in the same process."""

import warnings
from collections.abc import Callable
from typing import Any

import keras
import torch

import keras_sparse_opt as kso
from benchmarks.ids import SHAPES, Shape
from benchmarks.timing import Runner, race, repeating, serve
from benchmarks.workloads import pooled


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


def _fbgemm(rule: str, shape: Shape) -> Runner:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    table = (shape.rows, shape.width, training.EmbeddingLocation.HOST, training.ComputeDevice.CPU)
    bags = training.SplitTableBatchedEmbeddingBagsCodegen(
        [table] * shape.tables, optimizer=EmbOptimType[rule], learning_rate=0.001
    )
    offsets = torch.arange(shape.tables * shape.batch + 1) * shape.bag
    return _loop(shape, lambda ids: bags(ids, offsets), [], torch.flatten)


def _torch_optim(shape: Shape) -> Runner:
    sizes = shape.rows, shape.width
    bags = [torch.nn.EmbeddingBag(*sizes, mode="sum", sparse=True) for _ in range(shape.tables)]

    def look_up(ids: Any) -> torch.Tensor:
        return torch.cat([bag(own) for bag, own in zip(bags, ids, strict=True)], dim=1)

    return _loop(shape, look_up, [bag.weight for bag in bags], torch.unbind)


def whole_steps(index: int) -> dict[str, float]:
    warnings.filterwarnings("ignore", "Sparse invariant")
    shape = SHAPES[index]
    runners = {
        "ours row-wise": pooled(kso.RowwiseAdagrad(), shape),
        "fbgemm row-wise": _fbgemm("EXACT_ROWWISE_ADAGRAD", shape),
        "ours": pooled(kso.Adagrad(), shape),
        "fbgemm": _fbgemm("EXACT_ADAGRAD", shape),
        "torch": _torch_optim(shape),
        "stock layers": pooled(kso.RowwiseAdagrad(), shape, "stock"),
        "empty": pooled(keras.optimizers.SGD(), shape, "none"),
    }
    return race(runners, rounds=6, seconds=0.25)


def sizes() -> dict[str, float]:
    """The first shape, at two widths and with ten times the rows."""
    results = {}
    for width in (32, 64):
        shapes = {rows: SHAPES[0]._replace(rows=rows, width=width) for rows in (10**6, 10**7)}
        runners = {f"{rows} {width}": pooled(kso.RowwiseAdagrad(), s) for rows, s in shapes.items()}
        results.update(race(runners, rounds=6, seconds=0.25))
    return results


if __name__ == "__main__":
    serve(globals())
