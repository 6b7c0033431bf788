"""`DynamicEmbedding` beside a plain table, and `kso.keys`."""

import gc
import math
import warnings

import keras
import numpy as np
from keras import layers

import keras_sparse_opt as kso
from benchmarks.ids import draw_ids
from benchmarks.timing import race, repeating, serve
from benchmarks.workloads import Fit, bags
from keras_sparse_opt.cpu.key_kernel import KeyCall

RANDOM = np.random.default_rng(0)


def _new_keys(count: int) -> np.ndarray:
    return kso.keys(RANDOM.integers(2**63, size=count))


def _on_keys(layer: layers.Layer, *others: layers.Layer) -> keras.Model:
    return keras.Sequential([keras.Input((8, 2), dtype="int32"), layer, *others, layers.Dense(1)])


def _dynamic(capacity: int, combiner: str | None = None) -> Fit:
    """The reference workload, on a table that is 80% full. One id in a hundred is new."""
    layer = kso.layers.DynamicEmbedding(capacity, 64, combiner=combiner)
    model = _on_keys(layer, *([] if combiner else [layers.GlobalAveragePooling1D()]))
    known = _new_keys(capacity * 4 // 5)
    arrays = [np.zeros(each.shape, "int32") for each in layer.non_trainable_weights]
    KeyCall(capacity, 1, True, print).on_arrays([*arrays, known, np.empty(len(known), "int32")])
    layer.non_trainable_weights[0].assign(arrays[0])

    def draw(count: int) -> np.ndarray:
        keys = known[draw_ids(len(known), count * 8)]
        keys[::100] = _new_keys(len(keys[::100]))
        return keys.reshape(count, 8, 2)

    return Fit(model, kso.Adagrad(), 1024, draw)


def steps() -> dict[str, float]:
    stack = [keras.Input((8,), dtype="int32"), kso.layers.EmbeddingBag(10**6, 64), layers.Dense(1)]
    runners = {
        "plain": bags(kso.Adagrad()),
        "keys": _dynamic(10**6),
        "plain bags": Fit(
            keras.Sequential(stack), kso.Adagrad(), 1024, lambda n: draw_ids(10**6, (n, 8))
        ),
        "bags of keys": _dynamic(10**6, "mean"),
        "10M": _dynamic(10**7),
    }
    return race(runners, rounds=8, steps=50)


def filling() -> dict[str, float]:
    """Shares of the keys, bytes a row, and millions of ids a second."""
    warnings.simplefilter("ignore")
    layer, results = kso.layers.DynamicEmbedding(10**6, 1, combiner="sum"), {}
    (model := _on_keys(layer)).compile(kso.Adagrad(), "mse")
    keys = _new_keys(900_000).reshape(-1, 8, 2)
    model.fit(keys, np.zeros(len(keys)), 1024, verbose=0)
    results["no room"] = layer.usage().no_room / 900_000
    for min_count in (1, 2):
        (layer := kso.layers.DynamicEmbedding(10**6, 1, min_count)).build()
        elements = sum(math.prod(each.shape) for each in layer.non_trainable_weights)
        results[f"bytes {min_count}"] = 4 * elements / 10**6
    gc.collect()
    integers = RANDOM.integers(2**63, size=10**6)
    columns = {"integers": integers, "strings": np.array([f"{n:x}" for n in integers], object)}
    times = race({n: repeating(kso.keys, lambda c=c: c) for n, c in columns.items()}, 3, steps=2)
    return results | {name: 1e3 / milliseconds for name, milliseconds in times.items()}


if __name__ == "__main__":
    serve(globals())
