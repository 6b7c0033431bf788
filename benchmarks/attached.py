"""Attached models beyond the reference workload: small tables, prediction and accumulation."""

import gc
import time

import keras
import numpy as np

import keras_sparse_opt as kso
from benchmarks.ids import Shape
from benchmarks.timing import MemoryWatch, Runner, race, repeating, serve
from benchmarks.workloads import Fit, attached, attaching, bags, no_table, pooled

Adam = keras.optimizers.Adam


def sweep() -> dict[str, float]:
    """The attached step over stock Adam's, by "width rows"."""

    def ratio(ours: Fit, stock: Fit) -> float:
        times = race({"ours": ours, "stock": stock}, rounds=24, seconds=0.03)
        return times["ours"] / times["stock"]

    results = {"no table": ratio(attaching(no_table(Adam())), no_table(Adam()))}
    for width in (8, 64):
        for rows in (1000, 3000, 10_000, 30_000, 100_000, 300_000, 1_000_000):
            results[f"{width} {rows}"] = ratio(*(f(Adam(), rows, width) for f in (attached, bags)))
            gc.collect()
    return results


def _calls(fit: Fit, predicts: bool, trains: bool) -> Runner:
    targets = np.zeros((fit.batch, 1), "float32")

    def step(ids: np.ndarray) -> None:
        if predicts:
            fit.model.predict_on_batch(ids)
        if trains:
            fit.model.train_on_batch(ids, targets)

    return repeating(step, lambda: fit.draw(fit.batch))


def online() -> dict[str, float]:
    """A prediction before each step. Timed apart, the model that predicts has nothing pending."""
    large, small, idle = (attached(Adam(), rows) for rows in (2_000_000, 200_000, 2_000_000))
    runners = {
        "predict": _calls(idle, True, False),
        "train": _calls(large, False, True),
        "both": _calls(large, True, True),
        "both small": _calls(small, True, True),
    }
    return race(runners, seconds=0.15)


def _updating(fit: Fit) -> Runner:
    """Every fourth step."""
    micro = _calls(fit, False, True)

    def run(count: int) -> list[float]:
        return micro(4 * count)[3::4]

    return run


def accumulation() -> dict[str, float]:
    runners = {}
    for name, rows in (("large", 2_000_000), ("small", 200_000)):
        runners[f"lazy {name}"] = _updating(bags(kso.Adagrad(gradient_accumulation_steps=4), rows))
        runners[f"attached {name}"] = _updating(attached(Adam(gradient_accumulation_steps=4), rows))
    return race(runners, rounds=3, steps=6)


def start(count: int, is_attached: int) -> dict[str, float]:
    """The seconds and the bytes of the first step with many tables. Each needs a new process."""
    fit = pooled(Adam(), Shape(count, 35_000, 8, 256, 1), "stock")
    with MemoryWatch() as memory:
        begun = time.perf_counter()
        (attaching(fit) if is_attached else fit)(0)
    return {"seconds": time.perf_counter() - begun, "bytes": memory.peak}


if __name__ == "__main__":
    serve(globals())
