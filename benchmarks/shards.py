"""Sharded tables on torch's ranks: a step beside TorchRec's, its bytes, and a rank's memory."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import keras
import numpy as np

import keras_sparse_opt as kso
from benchmarks.ids import Shape, draw_ids
from benchmarks.timing import MemoryWatch, Runner, race, repeating, serve
from benchmarks.workloads import Fit, attaching, collected, pooled

SHAPES = Shape(1, 10**6, 64, 512, 8), Shape(26, 100_000, 16, 1024, 1)  # with a rank's batch


@contextlib.contextmanager
def ranks(count: int) -> Iterator[str]:
    """Runs this program as the first of that many ranks. Gives a folder that they share."""
    import torch
    import torch.distributed as dist

    with contextlib.ExitStack() as stack:
        if not (rank := int(os.environ.get("BENCHMARK_RANK", "0"))):
            os.environ["BENCHMARK_FOLDER"] = stack.enter_context(tempfile.TemporaryDirectory())
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            for other in range(1, count):
                options: Any = {"env": {**os.environ, "BENCHMARK_RANK": str(other)}}
                stack.enter_context(
                    subprocess.Popen(sys.orig_argv, stdout=subprocess.DEVNULL, **options)
                )
        threads, folder = max(1, torch.get_num_threads() // count), os.environ["BENCHMARK_FOLDER"]
        torch.set_num_threads(threads)
        for _ in range(rank):  # so that each rank has other ids
            draw_ids(2, 10**6)
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
        stack.callback(dist.destroy_process_group)
        yield folder


def _most(value: float) -> float:
    """Returns the highest of the ranks' values."""
    import torch.distributed as dist

    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return max(values)


def _torchrec(shape: Shape, plan: str) -> Runner:
    """Fused row-wise Adagrad in a plain torch loop, whose batches are made outside the clock."""
    import torch
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.types import ShardingPlan
    from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

    names, cpu = [f"f{place}" for place in range(shape.tables)], torch.device("cpu")

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            configs = [
                torchrec.EmbeddingBagConfig(*shape[1:3], n, feature_names=[n]) for n in names
            ]
            self.tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
            self.head = torch.nn.Linear(shape.tables * shape.width, 1)

        def forward(self, ids: Any) -> Any:
            return self.head(self.tables(ids).values())

    _apply_optimizer_in_backward(
        RowWiseAdagrad, (model := Model()).tables.parameters(), {"lr": 0.01}
    )
    ways = {
        "table-wise": lambda at: sharding_plan.table_wise(at % 2, compute_kernel="fused"),
        "row-wise": lambda at: sharding_plan.row_wise(compute_kernel="fused"),
        "column-wise": lambda at: sharding_plan.column_wise([0, 1], compute_kernel="fused"),
    }
    each = {name: ways[plan](at) for at, name in enumerate(names)}
    placed = sharding_plan.construct_module_sharding_plan(
        model.tables, each, local_size=2, world_size=2, device_type="cpu"
    )
    optimizer, targets = torch.optim.Adagrad(model.head.parameters()), torch.rand(shape.batch, 1)
    sharded = DistributedModelParallel(model, device=cpu, plan=ShardingPlan({"tables": placed}))
    lengths = torch.full((shape.tables * shape.batch,), shape.bag, dtype=torch.int32)

    def batch() -> Any:
        ids = torch.from_numpy(shape.draw(shape.batch).ravel())
        return torchrec.KeyedJaggedTensor(names, ids, lengths=lengths)

    def step(ids: Any) -> None:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(sharded(ids), targets).backward()
        optimizer.step()

    return repeating(step, batch)


def speed(count: int, place: int) -> dict[str, float]:
    shape = SHAPES[place]
    with ranks(count):
        runners: dict[str, Runner] = {
            "ours": collected(kso.RowwiseAdagrad(), shape, sharded=True),
            "empty": pooled(kso.RowwiseAdagrad(), shape._replace(tables=1), "none"),
        }
        runners |= {p: _torchrec(shape, p) for p in ("table-wise", "row-wise", "column-wise")}
        return race(runners, rounds=8, steps=30)


def _bags(rows: int, zipf: bool = False, are_keys: bool = False) -> Fit:
    kind = kso.layers.DynamicEmbedding if are_keys else kso.layers.EmbeddingBag
    ids = keras.Input((8, 2) if are_keys else (8,), dtype="int32")
    model = keras.Sequential(
        [ids, kind(rows, 64, combiner="sum", sharded=True), keras.layers.Dense(1)]
    )

    def draw(count: int) -> np.ndarray:
        drawn = draw_ids(rows, (count, 8), zipf)
        return kso.keys(drawn) if are_keys else drawn

    return Fit(model, kso.RowwiseAdagrad(), 512, draw)


def traffic(count: int) -> dict[str, float]:
    """The most bytes that a rank hands to the tables' collectives, its own share among them."""
    import torch.distributed as dist

    results = {}
    cases = {"bag": [10**6], "large": [10**7], "zipf": [10**6, True], "keys": [10**6, False, True]}
    with ranks(count):
        for name, arguments in cases.items():
            (fit := _bags(*arguments))(1)
            with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
                fit(9)
            results[name] = _most(sum(call.args[1].nbytes for call in spy.mock_calls) / 10)
    return results


def memory(count: int) -> dict[str, float]:
    """The most bytes that a process has gained, with a table of 4 GB that is sharded."""
    results = {}
    with ranks(count) as folder:
        _bags(10**5)(1)  # the imports and the compiling are no part of the table's cost
        with contextlib.ExitStack() as stack:
            watch = stack.enter_context(MemoryWatch())

            def note(stage: str) -> None:
                watch.__exit__()
                results[stage] = _most(watch.peak)
                watch.reset_peak()

            fit = attaching(_bags(15_625_000))
            note("building")
            fit(20)
            note("training")
            (checkpoints := kso.Checkpoints(fit.model, folder)).save()
            checkpoints.close()
            note("saving")
            kso.Checkpoints(fit.model, folder).restore()
            note("restoring")
    return results


if __name__ == "__main__":
    serve(globals())
