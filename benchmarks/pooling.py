"""Whole steps of pooled look-ups: our `fit`, beside plain torch loops in the same process."""

import gc
import statistics
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import keras
import torch

import keras_sparse_opt as kso
from benchmarks.floor import bare_pass, with_kernel_clock
from benchmarks.ids import SHAPES, Shape, draw_ids
from benchmarks.timing import Runner, race, repeating, serve
from benchmarks.workloads import Fit, bag_model, bags, collected, pooled
from keras_sparse_opt.cpu import pages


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
    runners = {
        "ours row-wise": pooled(kso.RowwiseAdagrad(), shape),
        "fbgemm row-wise": fbgemm("EXACT_ROWWISE_ADAGRAD", shape),
        "ours": pooled(kso.Adagrad(), shape),
        "fbgemm": fbgemm("EXACT_ADAGRAD", shape),
        "torch": _torch_optim(shape),
        "stock layers": pooled(kso.RowwiseAdagrad(), shape, "stock"),
        "empty": pooled(keras.optimizers.SGD(), shape, "none"),
    }
    if shape.tables > 1:
        runners["collection"] = collected(kso.RowwiseAdagrad(), shape)
    runners["frozen"] = collected(None, shape) if shape.tables > 1 else pooled(None, shape)
    if shape.bag == 1:
        runners["stock frozen"] = pooled(None, shape, "stock")
    runners["bare pass"], kernel = bare_pass(shape), list[float]()
    profiled = "collection" if shape.tables > 1 else "ours row-wise"
    runners[profiled] = with_kernel_clock(runners[profiled], kernel)
    results = race(runners, rounds=12, seconds=0.12)
    return {
        **results,
        "ours profiled": results[profiled],
        "kernel": 1e3 * statistics.median(kernel),
    }


def _on_the_first_million(rows: int) -> Runner:
    return Fit(bag_model(rows, 32), kso.Adagrad(), 1024, lambda n: draw_ids(10**6, (n, 8)))


def sizes() -> dict[str, float]:
    """Ten times the rows: of the first shape, and of the reference workload at width 32."""
    small_pages = mock.patch.object(pages, "enlarge", lambda arrays: None)
    makers: dict[str, Callable[[int], Runner]] = {
        "small pages": lambda rows: small_pages(bags(kso.Adagrad(), rows, 32).__call__),
        "narrow": lambda rows: bags(kso.Adagrad(), rows, 32),
        "same ids": _on_the_first_million,
        "bags": lambda rows: pooled(kso.RowwiseAdagrad(), SHAPES[0]._replace(rows=rows)),
        "bare pass": lambda rows: bare_pass(SHAPES[0]._replace(rows=rows)),
    }
    results = {}
    for name, make in makers.items():
        results.update(race({f"{name} {n}M": make(n * 10**6) for n in (1, 10)}, 8, 0.15))
        gc.collect()
    return results


if __name__ == "__main__":
    serve(globals())
