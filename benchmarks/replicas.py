"""The reference step on two CPU devices, at two table sizes, and the bytes that they exchange."""

import contextlib
import functools
import math
import re
from typing import Any
from unittest import mock

import keras

import keras_sparse_opt as kso
from benchmarks.ids import SHAPES, draw_ids
from benchmarks.shards import ranks
from benchmarks.timing import race, serve
from benchmarks.workloads import Fit, attaching, bag_model, pooled
from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.tensors import ITEM_BYTES, dtype_of
from keras_sparse_opt.runtime.backend import current_backend

SIZES = (500_000, 5_000_000)
_COLLECTIVES = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"


def _measure(scope: Any = contextlib.nullcontext, batch: int = 1024, **eagerly: Any) -> dict:
    def fit(rows: int, **options: Any) -> Fit:
        with scope():
            runner = Fit(
                bag_model(rows), kso.Adagrad(), batch, lambda n: draw_ids(rows, (n, 8)), **options
            )
            kso.exchange_rows(runner.model)
        return runner

    times = race({str(rows): fit(rows) for rows in SIZES}, rounds=4, steps=30)
    own, received = current_backend().replicas, []

    def spy(*arguments: Any) -> Any:
        gradients = type(own).exchange(own, *arguments)
        tensors = [t for g in gradients if isinstance(g, Rows) for t in (g.ids, g.values)]
        received.append(sum(math.prod(t.shape) * ITEM_BYTES[dtype_of(t)] for t in tensors))
        return gradients

    with mock.patch.object(own, "exchange", spy):
        fit(SIZES[0], **eagerly)(1)
    return {**times, "bytes": received[-1]}


def jax_data() -> dict:
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    return _measure()


def _shard_rows(devices: int) -> None:
    import jax

    jax.config.update("jax_num_cpu_devices", devices)
    mesh = keras.distribution.DeviceMesh((1, devices), ["batch", "rows"])
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[".*embeddings"] = ("rows", None)
    keras.distribution.set_distribution(keras.distribution.ModelParallel(layout_map=layouts))


def jax_rows() -> dict:
    _shard_rows(2)
    return _measure()


def traffic(devices: int) -> dict[str, float]:
    """The bytes that the collectives of the compiled step give each device."""
    _shard_rows(devices)
    results = {}
    for layer in ("stock", "bag", "sharded"):
        if layer == "sharded":
            keras.distribution.set_distribution(keras.distribution.DataParallel())
        fit = attaching(pooled(keras.optimizers.AdamW(), SHAPES[2], layer))
        programs = _programs_of(functools.partial(fit, 1))
        shapes = re.findall(rf"= (\(.*?\)|\S+) (?:{_COLLECTIVES})\(", max(programs, key=len))
        arrays = re.findall(r"(\d+)\[([\d,]*)\]", " ".join(shapes))
        results[layer] = sum(
            int(bits) // 8 * math.prod(map(int, filter(None, sizes.split(","))))
            for bits, sizes in arrays
        )
    return results


def _programs_of(function: Any) -> list[str]:
    """The optimised programs that XLA compiles for a call."""
    from jax.extend.backend import get_backend

    before = get_backend().live_executables()
    function()
    new = [each for each in get_backend().live_executables() if each not in before]
    return [module.to_string() for each in new for module in each.hlo_modules()]


def mirrored() -> dict:
    import tensorflow as tf

    devices = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], devices)
    # The number of rows is known only when the step runs, so the count is taken eagerly.
    return _measure(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope, run_eagerly=True)


def ddp() -> dict:
    with ranks(2):
        return _measure(batch=512)


if __name__ == "__main__":
    serve(globals())
