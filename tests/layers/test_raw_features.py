"""A collection of raw ids, against one `DynamicEmbedding` for each feature's table."""

import importlib
import pickle

import keras
import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from keras import layers, ops

import keras_sparse_opt as kso
from helpers import BACKEND, array, assert_close, assert_same_weights, densely, fit, lines
from keras_sparse_opt.layers import DynamicEmbedding, EmbeddingCollection
from twins import adamw

pytestmark = [pytest.mark.shared_out, pytest.mark.filterwarnings("ignore:A key has found no room")]

START = {"embeddings_initializer": keras.initializers.Constant(0.5)}
SIZES = {"user": 32, "item": 21, "seen": 21}
SHARED = [["item", "seen"]]
RANDOM = np.random.default_rng(0)
# The columns have the same values, so a row that two features took for theirs would show.
VALUES = np.array([7, "hat", 2**63 + 5, None, -1, "shoes", 0, "7.0", 12, 13], object)
FRAME = pd.DataFrame({name: RANDOM.choice(VALUES, 24) for name in SIZES})
X, Y = kso.keys(FRAME), RANDOM.normal(size=(24, 1)).astype("float32")
PATHS = ["fused", "native"]


def collection(sizes=SIZES, shared=SHARED, **options):
    options = {"shared": shared, "raw_ids": True, "name": "ids", **START, **options}
    return EmbeddingCollection(sizes, 2, **options)


def model_of(look_up, optimizer, count=3, **options):
    keys = keras.Input((count, 2), dtype="int32")
    head = layers.Dense(1, kernel_initializer=keras.initializers.RandomUniform(-1, 1, 1))
    model = keras.Model(keys, head(ops.sum(ops.tanh(look_up(keys)), axis=1)))
    if optimizer:
        model.compile(optimizer, "mse", **options)
    return model


def as_dict(keys, vectors):
    return {tuple(key): vector.tolist() for key, vector in zip(keys, vectors, strict=True)}


def assert_same_items(ours, theirs, tolerance=1e-4):
    ours, theirs = as_dict(*ours), as_dict(*theirs)
    assert ours.keys() == theirs.keys() and ours
    assert_close(np.array([ours[key] for key in theirs]), list(theirs.values()), tolerance)


@pytest.mark.parametrize("path", PATHS, indirect=True)
@pytest.mark.telling
def test_it_trains_and_evicts_as_separate_layers_do(path):
    xla = (BACKEND, path) == ("tensorflow", "native")
    user, item = (DynamicEmbedding(SIZES[name], 2, 2, **START) for name in ("user", "item"))
    layer = collection(min_count=2)
    ours = model_of(layer, adamw(), jit_compile=xla or "auto")
    theirs = model_of(
        lambda x: ops.concatenate([user(x[:, :1]), item(x[:, 1:])], 1), densely(adamw())
    )
    kso.attach(ours)
    for part in (slice(0, 16), slice(16, 24)):
        freed = [kso.evict(fit(model, X[part], Y[part]), 2) for model in (ours, theirs)]
        assert freed[0] == freed[1] and (freed[0] or part.start)
        for name, table in zip(SIZES, (user, item, item), strict=True):
            assert layer.usage(name) == table.usage()
            assert_same_items(layer.items(name), table.items())
    assert_close(ours.predict_on_batch(X), theirs.predict_on_batch(X), 1e-4)
    assert lines(ours.optimizer)[0][1::4] == ("rows", "deferred")


@pytest.mark.parametrize("path", PATHS, indirect=True)
def test_each_feature_has_its_own_keys_capacity_and_fallback_row(path):
    @given(st.lists(st.integers(1, 16), min_size=2, max_size=3), st.integers(1, 2), st.randoms())
    @settings(max_examples=10 if BACKEND == "torch" else 1, suppress_health_check=list(HealthCheck))
    def check(sizes, min_count, random):
        layer = collection(sizes, (), min_count=min_count)
        layer.build()
        layer.embeddings.assign(np.arange(layer.input_dim)[:, None] * np.ones(2))
        ids = np.array([[random.randrange(14) for _ in sizes] for _ in range(20)])
        rows = array(layer(kso.keys(ids), training=True))[..., 0]
        for place, size in enumerate(sizes):
            values, counts = np.unique(ids[:, place], return_counts=True)
            due, (*own, fallback) = values[counts >= min_count], layer.rows_of(place)
            assert layer.usage(place) == (min(len(due), size), size, max(len(due) - size, 0), 1)
            found = set(zip(ids[:, place], rows[:, place], strict=True))
            admitted = {each: row for each, row in found if row != fallback}
            assert len(found) == len(values) and len(admitted) == min(len(due), size)
            assert set(admitted) <= set(due) and len(set(admitted.values()) & set(own)) == len(
                admitted
            )

    check()


@pytest.mark.only("torch")
def test_threads_and_the_tensor_ops_find_the_rows_that_one_thread_gave(force):
    ids, vectors = RANDOM.integers(3000, size=(6000, 3)) * 2**33, []
    layer = collection([4000, 100, 3333], (), embeddings_initializer="uniform")
    for start in range(0, 6000, 1000):  # too few for a second thread
        layer(kso.keys(ids[start : start + 1000]), training=True)
    for path in PATHS:
        force(path), vectors.append(array(layer(kso.keys(ids), training=True)))
    for place in (0, 2):
        known = as_dict(*layer.items(place))
        fallback = array(layer.embeddings)[layer.rows_of(place)[-1]]
        expected = [known.get(tuple(key), fallback) for key in kso.keys(ids[:, place])]
        assert_close(vectors[0][:, place], expected, 0)
    assert_close(*vectors, 0)
    assert kso.evict(model_of(layer, "sgd"), 1) == 0


@pytest.mark.parametrize("kind", ["padded", "ragged", "stacked"])
def test_bags_lists_and_dicts_of_keys(kind, force):
    force("fused")
    layer = collection(combiner="sum", min_count=2, embeddings_initializer="uniform")
    bags = {"user": [["a"], ["a"]], "item": [["a"], [None]], "seen": [["a", "b"], ["c", None]]}
    keys = {name: kso.keys(each) for name, each in bags.items()}
    weights = np.array([[2, 3], [4, 5]], "float32")
    given = {**keys, "user": keys["user"][:, 0]}, {"seen": weights}
    if kind == "stacked":
        stacked = np.ones((2, 3, 2), "float32")
        stacked[:, 2] = weights
        given = kso.keys(bags), stacked
    if kind == "ragged":
        given = {**keys, "seen": ragged(keys["seen"], [2, 1])}, {"seen": ragged(weights, [2, 1])}
    vectors = array(layer(*given, training=True))
    # The item's two sights are in two features, which share their counts.
    assert [layer.usage(name).used for name in SIZES] == [1, 1, 1]
    (user,), (item,) = (layer.items(name)[1] for name in ("user", "item"))
    other = array(layer.embeddings)[layer.rows_of("item")[-1]]
    assert_close(vectors, [[user, item, 2 * item + 3 * other], [user, [0, 0], 4 * other]])


def ragged(padded, lengths):
    values = np.concatenate([row[:length] for row, length in zip(padded, lengths, strict=True)])
    if BACKEND == "tensorflow":
        return importlib.import_module("tensorflow").RaggedTensor.from_row_lengths(values, lengths)
    if BACKEND == "jax":
        pytest.skip("JAX has no ragged tensor")
    torch = importlib.import_module("torch")
    offsets = torch.tensor([0, *np.cumsum(lengths)])
    return torch.nested.nested_tensor_from_jagged(torch.from_numpy(values), offsets)


def test_features_grow_come_and_go(force):
    force("fused")
    old = model_of(source := collection(min_count=2), kso.Adagrad(0.1))
    fit(old, X[:8], Y[:8])
    sizes = {"new": 5, "seen": 100, "user": 32, "item": 100}
    new = model_of(layer := collection(sizes, min_count=2), kso.Adagrad(0.1), 4)
    layer(kso.keys(np.ones((2, 4), int)), training=True)  # keys of its own, which must go
    kso.warm_start(new, old)
    assert layer.usage("new") == (0, 5, 0, 2)
    # Keys that had been seen once are admitted as they would have been.
    fit(old, X[8:], Y[8:])
    fit(new, kso.keys(FRAME.assign(new=None)[list(sizes)])[8:], Y[8:])
    for name in SIZES:
        assert_same_items(layer.items(name), source.items(name))
    kso.warm_start(model_of(last := collection({"seen": 16}, ()), kso.Adagrad(), 1), new)
    assert_same_items(last.items("seen"), layer.items("item"), 0)


def test_files_pickles_clones_and_checkpoints_keep_the_keys(tmp_path, force):
    force("fused")
    model, resumed = (model_of(collection(min_count=2), kso.Adagrad(0.1)) for _ in range(2))
    server = kso.Checkpoints(keras.models.clone_model(model), tmp_path / "run")
    writer = kso.Checkpoints(model, tmp_path / "run")
    for part in (slice(0, 4), slice(4, 8)):
        fit(model, X[part], Y[part]), writer.save(), server.restore()
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for copy in (server.model, loaded, pickle.loads(pickle.dumps(model))):
        assert_same_weights(copy, model, 0)
        assert copy.get_layer("ids").get_config() == model.get_layer("ids").get_config()
    kso.Checkpoints(resumed, tmp_path / "run").restore()
    assert_same_weights(*(fit(each, X[8:], Y[8:]) for each in (resumed, model)))
    swapped = model_of(
        collection({n: SIZES[n] for n in ("user", "seen", "item")}, min_count=2), None
    )
    with pytest.raises(ValueError, match="in that order"):
        swapped.load_weights(tmp_path / "model.keras")


@pytest.mark.everywhere
def test_a_step_allocates_no_table_even_under_a_mixed_policy(policy):
    policy("mixed_bfloat16")
    model = model_of(collection([200_003] * 3, ()), kso.Adagrad())
    allocations = importlib.import_module(f"on_{BACKEND}.allocations")
    assert not allocations.makes_a_table(model, X[:4], Y[:4], 200_003)
    assert lines(model.optimizer)[0][1:3] == ("rows", "fused")


def moved(new, old):
    models = []
    for layer in (new, old):
        ids = X if layer.raw_ids else np.ones((1, 3), "int32")
        models.append(model := keras.Sequential([keras.Input(ids.shape[1:], dtype="int32"), layer]))
        model(ids, training=True)
        model.compile(kso.SGD(), "mse"), model.optimizer.build(model.trainable_variables)
    kso.warm_start(*models, allow_new=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: collection(mask_zero=True), "padding=0"),
        (lambda: collection(raw_ids=False, min_count=2), "`min_count` only with `raw_ids`"),
        (lambda: collection(min_count=255), "`min_count` must be"),
        (lambda: collection([2**28] * 3, ()), r"at most 2\*\*29 in all"),
        (lambda: collection()(X[..., 0]), "Pass the ids through `kso.keys`"),
        (lambda: collection()(X[:, :2]), r"\(batch, 3, 2\).*Received: shape \(24, 2, 2\)"),
        (lambda: collection()([X, X[:, 0], X[:, 0]]), r"\(batch, bag, 2\) with a `combiner`"),
        (lambda: collection().usage("shop"), "Expected one of"),
        (lambda: collection().get_table("user"), "Use `items`"),
        (lambda: collection().set_table("user", np.ones((33, 2))), "raw_ids=False for `set_table`"),
        (lambda: collection(raw_ids=False).items("user"), "Use `get_table`"),
        (lambda: moved(collection(raw_ids=False), collection()), "raw ids in both or neither"),
        (lambda: moved(collection(dict.fromkeys(SIZES, 2)), collection()), "Expected room for"),
        (lambda: moved(collection(), collection(shared=())), "Expected one source"),
        (lambda: kso.layers.SampledSoftmax(None, 3, collection()), "`table` must be"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
