"""Checkpoints of a 10M x 32 table, beside `save_weights`, in the system's temporary folder."""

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


def saves(is_attached: int) -> dict[str, float]:
    """Seconds and bytes. The steps before each save look up 1% of the rows."""
    fit = attached(keras.optimizers.AdamW(), ROWS, WIDTH) if is_attached else None
    fit = fit or bags(kso.Adagrad(), ROWS, WIDTH)
    model, targets = fit.model, np.zeros((fit.batch, 1), "float32")

    def train() -> None:
        for _ in range(-(-ROWS // 100 // (8 * fit.batch))):
            model.train_on_batch(fit.draw(fit.batch), targets)

    with tempfile.TemporaryDirectory() as folder:
        run, keras_file = Path(folder) / "run", Path(folder) / "model.weights.h5"
        checkpoints, server = kso.Checkpoints(model, run, keep=1), bag_model(ROWS, WIDTH)
        follower, results = kso.Checkpoints(server, run), {}
        train(), _warm_up(Path(folder) / "small")
        with MemoryWatch() as memory:
            results["base"] = _seconds(checkpoints.save)
            times: dict[str, list[float]] = {"ours": [], "follow": [], "keras": []}
            train(), times["ours"].append(_seconds(checkpoints.save))
        results["saving memory"] = memory.peak / (4 * ROWS * WIDTH)
        results["bytes"] = max(run.glob("*.h5")).stat().st_size
        follower.restore()
        for _ in range(3):
            train(), times["ours"].append(_seconds(checkpoints.save))
            times["follow"].append(_seconds(follower.restore))
        del follower, server
        gc.collect()
        results["restore base"] = _restore(model, run, min(run.glob("*.h5")))
        checkpoints.restore(), train(), checkpoints.save()
        checkpoints.keep, first = 2, max(run.glob("*-on0-*"))
        while max(run.glob("*-on0-*")) == first:  # the last before a new base has the longest chain
            train(), train(), checkpoints.save()
        with MemoryWatch() as memory:
            results["restore chain"] = _restore(model, run, sorted(run.glob("*.h5"))[-2])
        results["restoring memory"] = memory.peak / (4 * ROWS * WIDTH)
        checkpoints.restore(), train(), checkpoints.save()
        for _ in range(2):
            train(), times["ours"].append(_seconds(checkpoints.save))
            times["keras"].append(_seconds(lambda: model.save_weights(keras_file)))
            results["flush"] = _seconds(os.sync)
            if is_attached:  # that has caught every row up
                break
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
