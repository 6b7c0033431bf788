"""Checkpoints of a 10M x 32 table, beside `save_weights`, in the system's temporary folder."""

import collections
import gc
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np

import keras_sparse_opt as kso
from benchmarks.timing import MemoryWatch, serve
from benchmarks.workloads import attached, bag_model, bags

ROWS, WIDTH = 10**7, 32


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class _TimedLock:
    def __init__(self) -> None:
        self.holds: list[float] = []

    def __enter__(self) -> None:
        self._start = time.perf_counter()

    def __exit__(self, *error: object) -> None:
        self.holds.append(time.perf_counter() - self._start)


def saves(is_attached: int) -> dict[str, float]:
    """Seconds and bytes. The steps before each save look up 1% of the rows."""
    make, rule = (attached, keras.optimizers.AdamW) if is_attached else (bags, kso.Adagrad)
    fit = make(rule(), ROWS, WIDTH)
    model, targets = fit.model, np.zeros((fit.batch, 1), "float32")

    def train() -> None:
        for _ in range(-(-ROWS // 100 // (8 * fit.batch))):
            model.train_on_batch(fit.draw(fit.batch), targets)

    results: dict[str, float] = {}
    times: dict[str, list[float]] = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        run, keras_file = Path(folder) / "run", Path(folder) / "model.weights.h5"
        checkpoints = kso.Checkpoints(model, run, keep=2)
        train(), _warm_up(Path(folder) / "small")
        with MemoryWatch() as memory:
            results["base"] = _seconds(checkpoints.save)
        results["saving memory"] = memory.peak / (4 * ROWS * WIDTH)
        follower, (base,) = kso.Checkpoints(bag_model(ROWS, WIDTH), run), run.glob("*.h5")
        follower.restore()
        layer = kso.layers.EmbeddingBag(ROWS, WIDTH, dtype="int8_from_float32")
        stack = [keras.Input((8,), dtype="int32"), layer, keras.layers.Dense(1)]
        (quantized := kso.Checkpoints(keras.Sequential(stack), run)).restore()
        for turn in range(4 if is_attached else 6):
            train(), times["ours"].append(_seconds(checkpoints.save))
            if turn % 2 == 0:
                times["follow"].append(_seconds(follower.restore))
                quantized.restore()
                continue
            for name, each in (("held", follower), ("held int8", quantized)):
                each.restore(lock=(lock := _TimedLock()))
                times[name].append(max(lock.holds))
                times[f"all {name}"].append(sum(lock.holds))
        results["bytes"] = max(run.glob("*.h5")).stat().st_size
        del follower, quantized, layer, stack, each
        gc.collect()
        while max(run.glob("*-on0-*")) == base:  # the last before a new base has the longest chain
            train(), train(), checkpoints.save()
        results["restore base"] = _restore(model, run, base)
        with MemoryWatch() as memory:
            results["restore chain"] = _restore(model, run, sorted(run.glob("*.h5"))[-2])
        results["restoring memory"] = memory.peak / (4 * ROWS * WIDTH)
        for _ in range(2):  # these come last, as they catch every row up
            train(), times["keras"].append(_seconds(lambda: model.save_weights(keras_file)))
            os.sync()
        results["keras bytes"] = keras_file.stat().st_size
    return results | {name: statistics.median(each) for name, each in times.items()}


def _restore(model: keras.Model, run: Path, file: Path) -> float:
    step = int(file.name.split("-")[2].removeprefix("step"))
    model.optimizer.catch_up()
    return _seconds(lambda: kso.Checkpoints(model, run).restore(step))


def _warm_up(folder: Path) -> None:
    """So that no figure has the time or the memory of importing numba."""
    fit = attached(keras.optimizers.AdamW(), 100_000, WIDTH)
    fit.model.train_on_batch(fit.draw(fit.batch), np.zeros((fit.batch, 1), "float32"))
    checkpoints = kso.Checkpoints(fit.model, folder)
    checkpoints.save(), checkpoints.restore()


if __name__ == "__main__":
    serve(globals())
