"""Attached models: beside lazy ones, with small tables, in prediction and under accumulation."""

import gc
import tempfile
import time

import keras
import numpy as np

import keras_sparse_opt as kso
from benchmarks.floor import KernelClock, after_a_bare_read
from benchmarks.ids import SHAPES, Shape
from benchmarks.timing import MemoryWatch, Runner, race, repeating, serve
from benchmarks.workloads import Fit, attached, attaching, bags, no_table, pooled, with_leaves
from keras_sparse_opt.runtime import dispatch
from keras_sparse_opt.runtime.backend import current_backend

Adam, AdamW = keras.optimizers.Adam, keras.optimizers.AdamW


def sweep() -> dict[str, float]:
    """The attached step over stock Adam's, by "width rows"."""

    def ratio(ours: Fit, stock: Fit) -> float:
        times = race({"ours": ours, "stock": stock}, rounds=10, seconds=0.05)
        return times["ours"] / times["stock"]

    results = {"no table": ratio(attaching(no_table(Adam())), no_table(Adam()))}
    for width in (8, 64):
        for rows in (1000, 10_000, 30_000, 100_000, 300_000, 1_000_000):
            results[f"{width} {rows}"] = ratio(*(f(Adam(), rows, width) for f in (attached, bags)))
            gc.collect()
    return results


def _clocked(fits: dict[str, Runner], rounds: int, steps: int) -> dict[str, float]:
    """A race that gives each rival's time in the kernel, and the least that catching up adds."""
    clocks = {name: KernelClock(fit) for name, fit in fits.items()}
    clocks["bare"] = KernelClock(fits["lazy"], after_a_bare_read)
    results = race(clocks, rounds, steps=steps)
    return results | {f"{n} {part}": t for n, c in clocks.items() for part, t in c.times().items()}


def over_lazy() -> dict[str, float]:
    """The reference workload."""
    fits = {"lazy": bags(kso.AdamW(lazy=True)), "attached": (ours := attached(AdamW()))}
    results = _clocked(fits, 48, 20)
    batch = ours.draw(1024), np.zeros((1024, 1), "float32")
    catch_up = repeating(
        lambda _: ours.model.optimizer.catch_up(), lambda: ours.model.train_on_batch(*batch)
    )
    sizes = race({"1M": ours, "10M": attached(AdamW(), 10**7)}, rounds=3, steps=200)
    return results | sizes | race({"pass": catch_up}, rounds=1, steps=5)


def many_layers() -> dict[str, float]:
    fits = {
        "frozen": pooled(None, SHAPES[3], "stock"),
        "lazy": pooled(kso.AdamW(lazy=True), SHAPES[3], "stock"),
        "attached": attaching(pooled(AdamW(), SHAPES[3], "stock")),
    }
    if keras.backend.backend() == "torch":
        fits["leaves"] = with_leaves(pooled(None, SHAPES[3], "stock"))
    return _clocked(fits, 48, 12)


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
    ours, idle = (attached(Adam(), 2_000_000) for _ in range(2))
    runners = {
        "predict": _calls(idle, True, False),
        "train": _calls(ours, False, True),
        "both": _calls(ours, True, True),
    }
    return race(runners, seconds=0.15)


def _updating(fit: Fit) -> Runner:
    """Every fourth step."""
    micro = _calls(fit, False, True)

    def run(count: int) -> list[float]:
        return micro(4 * count)[3::4]

    return run


def accumulation() -> dict[str, float]:
    """The updating step of four micro-batches, and a plain step on as many ids."""
    results = {}
    for name, make, rule in (("lazy", bags, kso.Adagrad), ("attached", attached, Adam)):
        plain, accumulating = make(rule()), make(rule(gradient_accumulation_steps=4))
        plain.batch *= 4
        runners = {name: _updating(accumulating), f"{name} plain": _calls(plain, False, True)}
        results |= race(runners, rounds=6, steps=6)
    return results


def start(count: int, is_attached: int) -> dict[str, float]:
    """The seconds and the bytes of the first step with many tables. Each needs a new process."""
    fit = pooled(Adam(), Shape(count, 35_000, 8, 256, 1), "stock")
    with MemoryWatch() as memory:
        begun = time.perf_counter()
        (attaching(fit) if is_attached else fit)(0)
    return {"seconds": time.perf_counter() - begun, "bytes": memory.peak}


def many_tables() -> dict[str, float]:
    """The seconds to catch up 100 tables for the first time, and to restore 30."""
    current_backend().steps.smallest_table = 0  # tables that are small enough to fit, and defer
    models, results = {}, {}
    for count in (100, 30):
        fit = attaching(pooled(Adam(), Shape(count, 35_000, 8, 256, 1), "stock"))
        fit.model.train_on_batch(fit.draw(256), np.zeros((256, 1), "float32"))
        models[count] = fit.model
    with tempfile.TemporaryDirectory() as folder:
        models[30].optimizer.catch_up(), kso.Checkpoints(models[30], folder).save()
        dispatch._replays.clear()  # so that each has to compile what it needs
        works = {
            "catch up": models[100].optimizer.catch_up,
            "restore": kso.Checkpoints(models[30], folder).restore,
        }
        for name, work in works.items():
            results[name] = repeating(lambda work: work(), lambda work=work: work)(1)[0]
    return results


if __name__ == "__main__":
    serve(globals())
