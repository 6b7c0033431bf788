"""`DynamicEmbedding` and eviction, against a Python dict with a stock `Embedding`."""

import collections
import importlib
import warnings

import keras
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from keras import layers, ops
from test_embedding_bag import as_kind, expected

import keras_sparse_opt as kso
from catalog import CLASSES, IN_KERAS, make, multi
from helpers import BACKEND, array, assert_close, assert_same_weights, compiled, densely, fit, lines
from keras_sparse_opt.layers import DynamicEmbedding
from twins import adamw, is_pending

pytestmark = [pytest.mark.shared_out, pytest.mark.filterwarnings("ignore:A key has found no room")]

START = keras.initializers.Constant(0.5)
IDS = np.random.default_rng(0).integers(-(2**63) + 1, 2**63, 64).tolist()
IDS[:4] = 0, 1, 2**32, 2**32 + 1  # they differ in one half alone
PATHS = ["fused", "native"]


def model_of(layer, optimizer, shape=(3, 2), **options):
    head = layers.Dense(1, kernel_initializer=keras.initializers.RandomUniform(-1, 1, 1))
    model = keras.Sequential([keras.Input(shape, dtype="int32"), layer, layers.Flatten(), head])
    model.compile(optimizer, "mse", **options)
    return model


def dynamic(optimizer, capacity=12, min_count=1, **options):
    layer = DynamicEmbedding(capacity, 2, min_count, embeddings_initializer=START)
    return model_of(layer, optimizer, **options)


class Oracle:
    """Each key that is admitted takes a row that was never used, so nothing is ever reset."""

    def __init__(self, optimizer, min_count=1):
        self.model = model_of(layers.Embedding(200, 2, START), densely(optimizer), (3,))
        self.model.run_eagerly = BACKEND == "tensorflow"
        self.min_count, self.counts, self.rows, self.used, self.steps = (
            min_count,
            collections.Counter(),
            {},
            {},
            0,
        )
        self.unused = iter(range(1, 200))

    def ids(self, batch):
        return np.array([[self.rows.get(each, 0) for each in own] for own in batch], "int32")

    def train(self, batch, y):
        flat, self.steps = [each for own in batch for each in own], self.steps + 1
        self.counts.update(flat)
        for each in flat:
            if each not in self.rows and self.counts[each] >= self.min_count:
                self.rows[each] = next(self.unused)
            self.used[each] = self.steps
        self.model.train_on_batch(self.ids(batch), y)

    def evict(self, idle_steps):
        idle = [each for each in self.rows if self.steps - self.used[each] >= idle_steps]
        for each in idle:
            del self.rows[each], self.counts[each]
        return len(idle)


EVERY, Y = np.reshape(IDS[:12], (4, 3)).tolist(), np.array([[1.0], [-2.0]], "float32")


def assert_alike(model, oracle):
    assert_close(
        *(
            model.predict_on_batch(kso.keys(EVERY)),
            oracle.model.predict_on_batch(oracle.ids(EVERY)),
        ),
        1e-4,
    )
    assert sorted(model.layers[0].items()[0].tolist()) == sorted(
        kso.keys(list(oracle.rows)).tolist()
    )


@pytest.mark.everywhere
@pytest.mark.parametrize("path", PATHS, indirect=True)
@settings(max_examples=4 if BACKEND == "torch" else 1, suppress_health_check=list(HealthCheck))
@given(seed=st.integers(0, 99))
def test_it_equals_a_dict_through_admissions_evictions_and_a_resume(path, seed, tmp_path):
    """Ten keys meet in one bucket of twelve rows, which are each used several times."""
    random, min_count = np.random.default_rng(seed), 1 + (seed + (path == "fused")) % 3
    model, oracle = (
        dynamic(kso.Adam(0.1), min_count=min_count),
        Oracle(keras.optimizers.Adam(0.1), min_count),
    )
    kso.attach(model)
    for step in range(16):
        batch = [[IDS[i] for i in own] for own in (random.zipf(1.5, (2, 3)) + step) % 10]
        model.train_on_batch(kso.keys(batch), Y), oracle.train(batch, Y)
        if step % 3 == 2:
            idle_steps = int(random.integers(4))
            assert kso.evict(model, idle_steps) == oracle.evict(idle_steps)
        if step == 9:
            model.save(tmp_path / "model.keras")
            model = keras.saving.load_model(tmp_path / "model.keras")
        assert_alike(model, oracle)


def run(model, oracle=None):
    """Six keys are evicted, and six others take their rows."""
    for first in (0, 0, 3, 6, 6, 0):
        batch = np.reshape(IDS[first : first + 6], (2, 3)).tolist()
        model.train_on_batch(kso.keys(batch), Y)
        freed = kso.evict(model, 1)
        if oracle:
            oracle.train(batch, Y)
            assert oracle.evict(1) == freed


# Dense Ftrl and weight decay move the rows that were never used.
STOCK = [name for name in IN_KERAS if name not in ("Ftrl", "AdamW")]


@pytest.mark.parametrize("variant", STOCK if BACKEND == "torch" else ["Adagrad", "Adam"])
def test_a_recycled_row_is_a_new_one_under_stock_rules(variant, force):
    force("fused")
    model = dynamic(densely(make(variant, keras.optimizers)))
    run(model, oracle := Oracle(make(variant, keras.optimizers)))
    assert_alike(model, oracle)


@pytest.mark.parametrize("variant", CLASSES if BACKEND == "torch" else ["RowwiseAdam", "Ftrl"])
def test_and_under_ours(variant, force):
    force("fused")
    model, oracle = dynamic(make(variant)), Oracle(keras.optimizers.SGD())
    oracle.model.compile(make(variant), "mse")
    run(model, oracle)
    assert_alike(model, oracle)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: adamw(use_ema=True),
        lambda: kso.LossScaleOptimizer(multi(kso.Adam(0.1, gradient_accumulation_steps=4))),
    ],
    ids=["averaged", "wrapped and accumulated"],
)
def test_nothing_of_the_former_owner_remains(optimizer, force):
    force("fused")
    kso.attach(model := dynamic(optimizer()))
    for first in (0, 0, 0, 0, 0, 6):
        model.train_on_batch(kso.keys(np.reshape(IDS[first : first + 6], (2, 3))), Y)
    layer = model.layers[0]
    rows = layer._id_map.idle_rows(1)
    assert kso.evict(model, 1) == 6 and is_pending(model)
    for variable in [*layer.weights[:3], *model.optimizer.variables]:
        if variable.shape[:1] in ((12,), (13,), (16,)):
            is_weight = variable.name.endswith(("embeddings", "average"))
            assert (array(variable)[rows] == 0.5 * is_weight).all(), variable.path


@pytest.mark.parametrize("initializer", ["uniform", "glorot_uniform"])
def test_freed_rows_get_new_draws_at_the_tables_scale(initializer, force):
    force("fused")
    model = model_of(DynamicEmbedding(3000, 2, embeddings_initializer=initializer), "sgd")
    layer, draws = model.layers[0], []
    bound = np.abs(array(layer.embeddings)).max()
    for _ in range(2):
        layer(kso.keys(IDS), training=True)
        rows = layer._id_map.idle_rows(0)
        kso.evict(model, 0)
        draws.append(array(layer.embeddings)[rows])
    assert 0.9 * bound < np.abs(draws).max() < 1.01 * bound and len(np.unique(draws)) > 250


@pytest.mark.everywhere
@pytest.mark.parametrize("path", PATHS, indirect=True)
def test_a_full_table(path):
    """Three buckets, the last with 8 rows, and 64 new keys that each come twice in one batch."""
    model = model_of(layer := DynamicEmbedding(40, 2), kso.SGD(), (2,))
    keys = kso.keys(IDS * 2)
    with pytest.warns(UserWarning, match="no room") as caught:
        for _ in range(2):
            model.train_on_batch(keys, np.ones((128, 1), "float32"))
    assert len([each for each in caught if "no room" in str(each.message)]) == 1
    assert layer.usage() == (40, 40, 24, 2)
    own = dict(zip(*(map(tuple, each) for each in layer.items()), strict=True))
    shared = tuple(layer.embeddings.numpy()[-1])
    assert len(own) == len(set(own.values())) == 40
    assert_close(layer(keys), [own.get(tuple(key), shared) for key in keys], 0)


@pytest.mark.only("torch")
@pytest.mark.parametrize("path", PATHS, indirect=True)
@pytest.mark.parametrize(
    "ids",
    [np.arange(18_000) << 20, np.random.default_rng(0).integers(2**62, size=18_000)],
    ids=["spaced", "random"],
)
def test_nearly_all_find_room_at_nine_tenths_and_each_path_finds_them(path, ids, force):
    layer = DynamicEmbedding(20_000, 1, 2)
    for batch in np.split(np.repeat(ids, 2), 60):
        layer(kso.keys(batch), training=True)
    used, _, no_room, _ = layer.usage()
    assert used + no_room == 18_000 and no_room < 18
    assert sum(np.prod(each.shape) * 4 for each in layer.non_trainable_weights) <= 24 * 20_000
    found = []
    for each in PATHS:
        force(each)
        found.append(array(layer(kso.keys(ids))))
    np.testing.assert_array_equal(*found)


def test_nothing_changes_outside_training_or_in_a_frozen_layer():
    model = dynamic(kso.SGD())
    before, keys = model.get_weights(), kso.keys(EVERY)
    model.predict_on_batch(keys), model.test_on_batch(keys, np.ones((4, 1)))
    model.layers[0].trainable = False
    model.layers[0](keys, training=True)
    np.testing.assert_equal(model.get_weights(), before)


@pytest.mark.parametrize("combiner", ["sum", "sqrtn"])
def test_it_pools_as_a_bag_does(combiner, force):
    force("fused")
    layer, bags = DynamicEmbedding(16, 3, combiner=combiner), [[5, 5, 6], [7], [9], [8, 5], [6]]
    layer(kso.keys([[5, 6, 7, 8]]), training=True)
    keys, table = layer.items()
    rows = {int(key[0]): place for place, key in enumerate(keys)}
    table = np.vstack([table, layer.embeddings.numpy()[-1]])
    ids = np.array([[*(rows.get(each, 4) for each in bag), -1, -1][:3] for bag in bags])
    weights = np.random.default_rng(0).uniform(0.5, 2, (5, 3)).astype("float32")
    assert_close(layer(kso.keys(bags), weights), expected(table, ids, weights, combiner))
    if BACKEND != "jax":
        ragged = kso.keys(as_kind("ragged", bags, "int64"))
        assert_close(layer(ragged), expected(table, ids, weights**0, combiner))


def test_padding_gives_zeros_and_a_mask(force):
    force("fused")
    layer, keys = (
        DynamicEmbedding(4, 2, embeddings_initializer="ones", mask_zero=True),
        kso.keys([[0, None]]),
    )
    assert_close(layer(keys, training=True), [1, 1, 0, 0])
    assert array(layer.compute_mask(keys)).tolist() == [[1, 0]] and layer.usage().used == 1


@pytest.mark.everywhere
@pytest.mark.parametrize("xla", [False, True] if BACKEND == "tensorflow" else [False])
def test_the_callback_evicts_in_a_compiled_fit_with_no_new_trace(xla, force):
    """The layer is used twice in a step, which counts as one."""

    def make_model():
        layer, keys = (
            DynamicEmbedding(16, 2, embeddings_initializer=START),
            keras.Input((2, 2), dtype="int32"),
        )
        model = keras.Model(keys, ops.sum(layer(keys[:, 0]) * layer(keys[:, 1]), 1, keepdims=True))
        model.compile(adamw(), "mse", **({"jit_compile": True} if xla else {}))
        step = model.train_step
        model.train_step = lambda *arguments: traces.append(model) or step(*arguments)
        kso.attach(model)
        return model, layer

    force("fused")
    traces, x, y = [], kso.keys(np.reshape(IDS[:48], (24, 2))), np.ones((24, 1), "float32")
    (ours, layer), callback = make_model(), kso.callbacks.Evict(2, every=2)
    fit(ours, x, y, 2, callbacks=[callback])
    assert layer.usage() == (8, 16, 0, 12) and callback.freed == 40
    assert BACKEND == "torch" or len(traces) == 1
    assert lines(ours.optimizer)[0].idle_rows == "deferred"


@pytest.mark.only("torch")
def test_the_callback_equals_evict_between_steps():
    x, y = kso.keys(np.reshape(IDS[:60], (20, 3))), np.ones((20, 1), "float32")
    ours, theirs = (dynamic(kso.Adagrad(0.1), 32) for _ in range(2))
    for half in (slice(0, 6), slice(6, None)):
        fit(ours, x[half], y[half], 2, callbacks=[kso.callbacks.Evict(1, every=2)])
    for step in range(10):
        theirs.train_on_batch(x[2 * step :][:2], y[:2])
        step % 2 and kso.evict(theirs, 1)
    assert_same_weights(ours, theirs, 0)


def test_warm_start_moves_it_into_a_larger_table(force):
    force("fused")
    small, large = (dynamic(kso.LazyAdam(0.1), capacity, 2) for capacity in (12, 700))
    batches = [kso.keys(np.reshape(IDS[first : first + 6], (2, 3))) for first in (0, 3, 0, 6, 6)]
    for batch in batches[:3]:
        small.train_on_batch(batch, Y)
    kso.warm_start(large, small)
    for model in (small, large):
        model.train_on_batch(batches[3], Y)  # its first three keys have been seen once
        assert kso.evict(model, 2) == 0 and model.layers[0].usage().used == 9
        assert kso.evict(model, 1) == 6
    assert_close(*(model.predict_on_batch(kso.keys(EVERY)) for model in (small, large)))
    with pytest.raises(ValueError, match="leaves out 1"):
        kso.warm_start(dynamic(kso.LazyAdam(), 2), small)


@pytest.mark.only("tensorflow", "jax")
def test_a_step_allocates_no_table():
    allocations = importlib.import_module(f"on_{BACKEND}.allocations")
    for forced in PATHS:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KERAS_SPARSE_OPT_PATH", forced)
            model = dynamic(kso.Adagrad(), 1_000_000, 2)
            assert not allocations.makes_a_table(model, kso.keys(EVERY[:2]), Y, 1_000_000)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer: layer(np.array([[2**40, 7]])), "int64 of shape.*kso.keys"),
        (lambda layer: layer(np.array([1, 2, 3], "int32")), "kso.keys"),
        (lambda layer: layer(np.arange(16, dtype="int32").reshape(8, 2)), "plain ids.*kso.keys"),
        (lambda layer: layer(["shoes"]), "a list.*kso.keys"),
        (lambda layer: layer(np.array([["a", "b"]])), "kso.keys"),
        (lambda layer: layer(keras.Input((2,))), "float32.*kso.keys"),
        (lambda layer: layer(kso.keys([1]), np.ones(1)), "only with a `combiner`"),
        (lambda layer: DynamicEmbedding(2**29 + 1, 2), "capacity.*536870912"),
        (lambda layer: DynamicEmbedding(4, 2, 255), "min_count"),
        (lambda layer: DynamicEmbedding(4, 2, lora_rank=2), "lora_rank"),
        (lambda layer: kso.evict(keras.Sequential([layer]), 1), "pass `optimizer`"),
        (lambda layer: kso.evict(layers.Dense(1), 1), "has a `kso.layers.DynamicEmbedding`"),
        (lambda layer: kso.evict(layer, -1), "idle_steps"),
    ],
)
@pytest.mark.only("torch")
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(DynamicEmbedding(4, 2))


@pytest.mark.only("torch")
def test_an_optimizer_whose_state_has_no_rows_is_refused_with_nothing_written(tmp_path):
    model = dynamic(keras.optimizers.Adafactor())
    model.train_on_batch(kso.keys(EVERY[:2]), Y)
    with pytest.raises(ValueError, match="Nothing was written"):
        kso.evict(model, 0)
    assert model.layers[0].usage().used == 6
    model.save_weights(tmp_path / "model.weights.h5")
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="warm_start"):
        dynamic("sgd", 13).load_weights(tmp_path / "model.weights.h5")


@pytest.mark.parametrize(("capacity", "min_count"), [(100, 1), (1000, 2), (5000, 1)])
def test_the_kernel_gives_keys_the_rows_that_the_tensor_ops_do(capacity, min_count, force):
    random, tables = np.random.default_rng(capacity), []
    ids = random.integers(-(2**63) + 1, 2**63, capacity * 7 // 10)
    ids[::3] = random.integers(-(2**31), 2**32, len(ids[::3]))  # some differ in the low half alone
    batches = kso.keys(random.choice(ids, (3, capacity // 2)))
    for path in PATHS:
        force(path)
        (layer := DynamicEmbedding(capacity, 1, min_count)).build()
        table = layer._id_map.table
        step = compiled(lambda keys: table.rows_of(keys, None, True, True), table[:4])  # noqa: B023
        for keys in batches:
            step(ops.array(keys))
        tables.append([array(each) for each in (table.keys, table.last_used, table.totals)])
    assert tables[0][0].any(axis=1).mean() > 0.4
    for ours, theirs in zip(*tables, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_subclass_that_has_a_layer_of_its_own_is_saved(tmp_path):
    class Projected(DynamicEmbedding):
        def build(self, input_shape=None):
            self.dense = layers.Dense(2)
            self.dense.build((None, 2))
            super().build(input_shape)

    saved, loaded = (model_of(Projected(20, 2), "sgd") for _ in range(2))
    saved.save_weights(tmp_path / "model.weights.h5")
    loaded.load_weights(tmp_path / "model.weights.h5")
    assert_same_weights(saved, loaded)
