"""Tables of raw ids beside plain ones and TorchRec's, and `kso.keys`."""

import gc
import math
import warnings
from collections.abc import Callable

import keras
import numpy as np
from keras import layers

import keras_sparse_opt as kso
from benchmarks.ids import SHAPES, Shape, draw_ids
from benchmarks.timing import Runner, race, repeating, serve
from benchmarks.workloads import Fit, bags, collected, head
from keras_sparse_opt.cpu.key_kernel import KeyCall

RANDOM, HIDDEN = np.random.default_rng(0), (256, 64)


def _new_keys(count: int) -> np.ndarray:
    return kso.keys(RANDOM.integers(2**63, size=count))


def _on_keys(layer: layers.Layer, *others: layers.Layer) -> keras.Model:
    return keras.Sequential([keras.Input((8, 2), dtype="int32"), layer, *others, layers.Dense(1)])


def _fill(layer: layers.Layer, *inputs: np.ndarray) -> None:
    """Admits keys in one call of the kernel, where a step would also look their rows up."""
    arrays = [np.zeros(each.shape, "int32") for each in layer.non_trainable_weights]
    call = KeyCall(layer._id_map.table.parts, 1, True, print)
    call.on_arrays([*arrays, *inputs, np.empty(len(inputs[0]), "int32")])
    layer.non_trainable_weights[0].assign(arrays[0])


def _dynamic(capacity: int, combiner: str | None = None) -> Fit:
    """The reference workload, on a table that is 80% full. One id in a hundred is new."""
    layer = kso.layers.DynamicEmbedding(capacity, 64, combiner=combiner)
    model = _on_keys(layer, *([] if combiner else [layers.GlobalAveragePooling1D()]))
    known = _new_keys(capacity * 4 // 5)
    _fill(layer, known)

    def draw(count: int) -> np.ndarray:
        keys = known[draw_ids(len(known), count * 8)]
        keys[::100] = _new_keys(len(keys[::100]))
        return keys.reshape(count, 8, 2)

    return Fit(model, kso.Adagrad(), 1024, draw)


def _small(capacity: int) -> Fit:
    model = _on_keys(kso.layers.DynamicEmbedding(capacity, 16, combiner="sum"))
    return Fit(model, kso.Adagrad(), 1250, lambda count: kso.keys(draw_ids(3000, (count, 8))))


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
        **{str(capacity): _small(capacity) for capacity in (4095, 4096)},
    }
    return race(runners, rounds=8, steps=50)


def _click_log(shape: Shape) -> tuple[np.ndarray, Callable[[int], np.ndarray]]:
    """The ids that fill 80% of each table, and a source of Zipf ids of which 1% are new."""
    known = RANDOM.integers(2**62, size=(shape.rows * 4 // 5, shape.tables))

    def draw(count: int) -> np.ndarray:
        ranks = draw_ids(len(known), (count, shape.tables), zipf=True)
        ids = np.take_along_axis(known, ranks, 0)
        return np.where(
            RANDOM.random(ids.shape) < 0.01, RANDOM.integers(2**62, size=ids.shape), ids
        )

    return known, draw


def _collection(shape: Shape, min_count: int, hidden: tuple[int, ...] = ()) -> Fit:
    known, draw = _click_log(shape)
    options = {"raw_ids": True, "min_count": min_count}
    layer = kso.layers.EmbeddingCollection([shape.rows] * shape.tables, shape.width, **options)
    keys = keras.Input((shape.tables, 2), dtype="int32")
    model = keras.Model(keys, head(layer(keys), hidden))
    owners = np.arange(known.size, dtype="int32") % shape.tables
    _fill(layer, kso.keys(known.ravel()), owners)
    return Fit(model, kso.RowwiseAdagrad(), shape.batch, lambda count: kso.keys(draw(count)))


def _torchrec(shape: Shape) -> Runner:
    """Its managed collisions remap the ids, for FBGEMM's fused tables in a plain torch loop."""
    import torch
    import torchrec
    from torchrec.modules import mc_modules

    from benchmarks.pooling import fbgemm

    def module() -> torch.nn.Module:
        policy, device = mc_modules.LRU_EvictionPolicy(), torch.device("cpu")
        return mc_modules.MCHManagedCollisionModule(shape.rows, device, policy, 10)

    names, (known, draw) = [f"f{place}" for place in range(shape.tables)], _click_log(shape)
    configs = [
        torchrec.EmbeddingBagConfig(shape.rows, shape.width, n, feature_names=[n]) for n in names
    ]
    remap = mc_modules.ManagedCollisionCollection({name: module() for name in names}, configs)

    def jagged(ids: np.ndarray) -> torchrec.KeyedJaggedTensor:
        values, lengths = torch.from_numpy(ids.T.ravel()), torch.ones(ids.size, dtype=torch.int32)
        return torchrec.KeyedJaggedTensor(names, values, lengths=lengths)

    for ids in np.array_split(known, 40):
        remap(jagged(ids))
    rule, batch = "EXACT_ROWWISE_ADAGRAD", lambda _: jagged(draw(shape.batch))
    return fbgemm(rule, shape, batch, lambda ids: remap(ids).values())


def features() -> dict[str, float]:
    """A click model's 26 features."""
    shape = SHAPES[3]
    runners = {
        "plain": collected(kso.RowwiseAdagrad(), shape),
        "keys": _collection(shape, 1),
        "counted": _collection(shape, 2),
        "torchrec": _torchrec(shape),
        "deep plain": collected(kso.RowwiseAdagrad(), shape, HIDDEN),
        "deep keys": _collection(shape, 1, HIDDEN),
    }
    return race(runners, rounds=12, steps=30)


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
