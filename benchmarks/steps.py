"""Whole `fit` steps on the current backend. Each section returns milliseconds, unless it says."""

import gc
import os
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import keras
import numpy as np
import psutil

import keras_sparse_opt as kso
from benchmarks.results import ATTACHED
from benchmarks.timing import Runner, race, repeating, serve
from benchmarks.workloads import Fit, attached, bags, dlrm, linear
from keras_sparse_opt.cpu import pages

Stock = keras.optimizers.Adagrad


def headline() -> dict[str, float]:
    native = mock.patch.dict(os.environ, KERAS_SPARSE_OPT_PATH="native")(
        bags(kso.Adagrad()).__call__
    )
    runners = {"stock": bags(Stock()), "ours": bags(kso.Adagrad()), "native": native}
    # JAX compiles by default. On the others it is a choice, which may suit the dense step.
    if keras.backend.backend() != "jax":
        runners["stock compiled"] = bags(Stock())
        runners["stock compiled"].model.jit_compile = True
    return race(runners)


def _with_stock(make: Callable[[], Any]) -> dict[str, Runner]:
    """Stock Keras as it comes and compiled, the same attached, and with the table frozen."""
    runners: dict[str, Any] = {"stock": bags(make()), "ours": attached(make())}
    runners["frozen"] = bags(make(), trainable=False)
    if keras.backend.backend() != "jax":
        runners["stock compiled"] = bags(make())
        runners["stock compiled"].model.jit_compile = True
    return runners


def dense_results(place: int) -> dict[str, float]:
    make = getattr(keras.optimizers, ATTACHED[place])
    return race(_with_stock(make), rounds=6)


def onednn() -> dict[str, float]:
    """Whether the framework's CPU ops use oneDNN. JAX has no switch for it."""
    if keras.backend.backend() == "torch":
        import torch

        return {"on": torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled}
    from tensorflow.python.util import _pywrap_util_port

    return {"on": _pywrap_util_port.IsMklEnabled()}


def sizes() -> dict[str, float]:
    """Also the megabytes by which the process grows over 1,000 steps at 10M rows."""
    ours = {f"ours {n}": bags(kso.Adagrad(), n) for n in (10**4, 10**5, 10**6, 10**7)}
    stock = {f"stock {n}": bags(Stock(), n) for n in (10**4, 10**5, 10**6)}
    results = race({**ours, **stock}, rounds=3)
    readings = []
    for _ in range(11):
        ours[f"ours {10**7}"](100)
        gc.collect()
        readings.append(psutil.Process().memory_info().rss / 1e6)
    return {**results, "growth": readings[-1] - readings[0]}


def _against_plain(makers: dict[str, Callable[[], Fit]], plain: Fit) -> dict[str, float]:
    """Ratios. A few at a time, to fit in memory."""
    names, ratios = list(makers), {}
    for start in range(0, len(names), 5):
        rivals = {name: makers[name]() for name in names[start : start + 5]}
        times = race({"plain": plain, **rivals}, rounds=10, seconds=0.1)
        ratios.update({name: times[name] / times["plain"] for name in rivals})
        del rivals
        gc.collect()
    return ratios


def options() -> dict[str, float]:
    def fit(optimizer: Any, policy: str = "float32", **layer: Any) -> Fit:
        keras.config.set_dtype_policy(policy)
        try:
            return bags(optimizer, 2_000_000, dtype="float32", **layer)
        finally:
            keras.config.set_dtype_policy("float32")

    def multi() -> kso.MultiOptimizer:
        routes = {".*embeddings": kso.Adagrad()}
        return kso.MultiOptimizer(keras.optimizers.OptimizerMap(keras.optimizers.Adam(), routes))

    by_row = keras.constraints.MaxNorm(axis=1)
    makers = {
        "`clipvalue`": lambda: fit(kso.Adagrad(clipvalue=1.0)),
        "`clipnorm`": lambda: fit(kso.Adagrad(clipnorm=1.0)),
        "`global_clipnorm`": lambda: fit(kso.Adagrad(global_clipnorm=1.0)),
        "`weight_decay`, lazy": lambda: fit(kso.Adagrad(weight_decay=0.01)),
        "`table_l2`": lambda: fit(kso.Adagrad(table_l2=1e-5)),
        "`frozen_rows`, a range": lambda: fit(kso.Adagrad(frozen_rows=range(1000))),
        "`frozen_rows`, scattered": lambda: fit(kso.Adagrad(frozen_rows=np.arange(1000) ** 2)),
        "`MaxNorm(axis=1)`": lambda: fit(kso.Adagrad(), embeddings_constraint=by_row),
        "`mixed_bfloat16`": lambda: fit(kso.Adagrad(), "mixed_bfloat16"),
        "`mixed_float16`": lambda: fit(kso.LossScaleOptimizer(kso.Adagrad()), "mixed_float16"),
        "`kso.LossScaleOptimizer`": lambda: fit(kso.LossScaleOptimizer(kso.Adagrad())),
        "`kso.MultiOptimizer`": lambda: fit(multi()),
        "A bfloat16 table": lambda: bags(kso.Adagrad(), 2_000_000, dtype="bfloat16"),
        "Accumulation's micro-step": lambda: fit(kso.Adagrad(gradient_accumulation_steps=10**6)),
    }
    frozen = {"`mixed_bfloat16`, both with the table frozen": lambda: fit(None, "mixed_bfloat16")}
    return _against_plain(makers, fit(kso.Adagrad())) | _against_plain(frozen, fit(None))


def first_step() -> dict[str, float]:
    """Seconds that the kernel adds to a first step. The caller gives numba an empty cache."""

    def seconds(path: str) -> float:
        fit = bags(kso.Adagrad())
        with mock.patch.dict(os.environ, KERAS_SPARSE_OPT_PATH=path):
            start = time.perf_counter()
            fit(1)
            return time.perf_counter() - start

    seconds("native")  # the framework's own start-up
    enlarge, moves = pages.enlarge, []

    def timed_enlarge(memory: Any) -> None:
        moves.extend(repeating(enlarge, lambda: memory)(1))

    with mock.patch.object(pages, "enlarge", timed_enlarge):
        added = seconds("auto") - seconds("native")
    return {"compiling": added - sum(moves), "pages": sum(moves)}


def frozen() -> dict[str, float]:
    results = {}
    for make in (bags, dlrm, linear):
        times = race({"ours": make(kso.Adagrad()), "frozen": make(None)}, rounds=6)
        results.update({f"{make.__name__} {name}": value for name, value in times.items()})
    probed = race({"ours": dlrm(kso.Adagrad()), "probed": dlrm(None, True)}, rounds=6)
    return results | {f"probe {name}": value for name, value in probed.items()}


if __name__ == "__main__":
    serve(globals())
