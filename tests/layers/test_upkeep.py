"""A table of raw ids that looks after itself: eviction by load, its logs, and `set_items`."""

import keras
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import keras_sparse_opt as kso
from helpers import array, assert_close, assert_same, fit, snapshot
from keras_sparse_opt.layers import DynamicEmbedding, EmbeddingCollection
from twins import adamw, is_pending

pytestmark = [pytest.mark.shared_out, pytest.mark.filterwarnings("ignore:A key has found no room")]


def model_of(layer, optimizer, *shape):
    model = keras.Sequential([keras.Input((*shape, 2), dtype="int32"), layer])
    model.compile(optimizer, "mse")
    return model


def held(items):
    return set(map(tuple, items[0]))


def as_set(ids):
    return set(map(tuple, kso.keys(np.array(ids, "int64"))))


def test_the_longest_idle_go_first():
    layer = EmbeddingCollection({"a": 100, "b": 400}, 1, raw_ids=True)
    model, targets = model_of(layer, kso.Adagrad(), 2), np.ones((10, 2, 1))

    @settings(max_examples=8, suppress_health_check=list(HealthCheck))
    @given(st.permutations(range(6)), st.integers(0, 7), st.none() | st.integers(1, 6))
    def check(order, tenths, idle_steps):
        kso.evict(model, max_load=0)
        for group in order:
            ids = np.arange(10) + 10 * group
            model.train_on_batch(kso.keys(np.stack([ids, ids], 1)), targets)
        kept = {"a": min(tenths, idle_steps or 6, 6), "b": min(4 * tenths, idle_steps or 6, 6)}
        assert kso.evict(model, idle_steps, max_load=tenths / 10) == 120 - 10 * sum(kept.values())
        for name, count in kept.items():
            ids = [10 * group + i for group in order[6 - count :] for i in range(10)]
            assert held(layer.items(name)) == as_set(ids)

    check()


@pytest.mark.parametrize("limits", [{}, {"max_load": 1.5}, {"max_load": "80%"}], ids=str)
def test_bad_limits(limits):
    model = model_of(DynamicEmbedding(10, 1), kso.SGD())
    for function in (lambda: kso.evict(model, **limits), lambda: kso.callbacks.Evict(**limits)):
        with pytest.raises(ValueError, match="max_load"):
            function()


@pytest.mark.everywhere
def test_the_logs_show_each_feature_to_every_callback():
    layer = EmbeddingCollection({"a": 16, "b": 400}, 1, raw_ids=True, name="ids")
    model, seen = model_of(layer, adamw(), 2), []
    kso.attach(model)
    keys = kso.keys(np.stack([np.arange(48), np.arange(48) % 20], 1))
    earlier = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: seen.append({**logs}))
    evict = kso.callbacks.Evict(every=1, max_load=0.5)
    history = fit(
        model, keys, np.ones((48, 2, 1)), 24, epochs=2, callbacks=[earlier, evict]
    ).history
    logs = history.history
    assert seen == [{name: values[epoch] for name, values in logs.items()} for epoch in range(2)]
    assert (logs["ids/a/load"], logs["ids/b/load"]) == ([0.5] * 2, [0.05] * 2)
    assert (logs["ids/a/evictions"], logs["ids/b/evictions"]) == ([16] * 2, [0] * 2)
    assert sum(logs["ids/a/refusals"]) == layer.usage("a").no_room > 0
    assert (logs["ids/a/refusals"][0], logs["ids/b/refusals"], evict.freed) == (24, [0] * 2, 32)


@pytest.mark.parametrize("path", ["fused", "native"], indirect=True)
def test_set_items_admits_keys_with_fresh_state(path):
    layer = EmbeddingCollection({"a": 30, "b": 90}, 2, raw_ids=True, min_count=2)
    model = model_of(layer, adamw(use_ema=True), 2)
    kso.attach(model)
    for ids in ([[1, 1], [1, 1], [2, 2]], [[3, 3], [3, 3], [4, 4]]):
        model.train_on_batch(kso.keys(ids), np.ones((3, 2, 2)))
    assert is_pending(model)
    keys, vectors = kso.keys([1, 2, "new", 2**63]), np.arange(8.0).reshape(4, 2)
    layer.set_items("b", keys, vectors.tolist())
    assert held(layer.items("b")) == {*map(tuple, keys), *as_set([3])}
    assert held(layer.items("a")) == as_set([1, 3])
    assert_close(model.predict_on_batch(np.stack([keys, keys], 1))[:, 1], vectors, 0)
    state = model.optimizer.state_of(layer.embeddings)["momentum"]
    assert np.count_nonzero(array(state)[layer.rows_of("b")].any(1)) == 2  # 3, and the fallback row
    assert kso.evict(model, idle_steps=1) == 1  # they count as just used
    kso.evict(model, 0)
    model.train_on_batch(kso.keys([[2, 2]] + [[None, None]] * 2), np.ones((3, 2, 2)))
    assert (layer.usage("a").used, layer.usage("b").used) == (1, 0)  # its count has started again


def test_items_move_to_another_table():
    old, new = DynamicEmbedding(3000, 3), DynamicEmbedding(2600, 3, min_count=5)
    vectors = old(keys := kso.keys(np.arange(2000) * 7919), training=True)
    new.set_items(*old.items())
    new.set_items(keras.ops.array(keys[:0]), vectors[:0])
    assert_close(new(keys), array(vectors), 0)
    assert new.usage()[:3] == (2000, 2600, 0)


KEYS = kso.keys(np.arange(20))


@pytest.mark.parametrize(
    ("keys", "vectors", "message"),
    [
        (KEYS, np.ones((20, 2)), "in which 5 of them find none. Nothing was written"),
        (KEYS[[0, 1, 0]], np.ones((3, 2)), "a repeated key"),
        (kso.keys([1, None]), np.ones((2, 2)), "the padding key"),
        (KEYS[:2], np.ones((2, 3)), r"shape \(2, 3\)"),
        (KEYS[:1], [["a", "b"]], "<U1"),
        (KEYS[:1], [[1, np.nan]], "finite"),
        (["hat"], np.ones((1, 2)), "kso.keys"),
    ],
)
def test_what_set_items_refuses(keys, vectors, message):
    layer = DynamicEmbedding(16, 2)
    layer.set_items(kso.keys(["first"]), [[1, 2]])
    before = snapshot(*layer.weights)
    with pytest.raises(ValueError, match=message):
        layer.set_items(keys, vectors)
    assert_same(before, layer.weights)
