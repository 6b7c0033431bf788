"""However a layer is called, it trains rightly or raises."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_sparse_opt as kso
from helpers import BACKEND, array, assert_close, assert_same_weights, fit, total
from keras_sparse_opt.layers import (
    DynamicEmbedding,
    EmbeddingBag,
    EmbeddingCollection,
    SampledSoftmax,
)

KEYS, Y = kso.keys(["a", "b", "c", "a"]), np.ones((4, 2), "float32")
HIDDEN, LABELS = np.eye(4, dtype="float32"), np.array([3, 1, 4, 1], "int32")


class Unaware(keras.Model):
    """Its `call` has no `training`."""

    def __init__(self, layer, **options):
        super().__init__()
        self.layer, self.options = layer, options

    def call(self, x):
        return self.layer(*keras.tree.flatten(x), **self.options)


class InTheLoss(keras.Model):
    def __init__(self, passes_training):
        super().__init__()
        self.layer, self.passes_training = DynamicEmbedding(4096, 2), passes_training
        self.layer.build()

    def call(self, x, training=None):
        return ops.cast(x, "float32")

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return ops.sum(self.layer(x, **({"training": training} if self.passes_training else {})))


@pytest.mark.parametrize(
    "make",
    [lambda: Unaware(DynamicEmbedding(4096, 2)), lambda: InTheLoss(False)],
    ids=["call", "loss"],
)
def test_keys_are_not_trained_without_training(make):
    (model := make()).compile(kso.SGD(), "mse")
    model(KEYS)
    before = model.get_weights()
    assert np.isfinite(model.test_on_batch(KEYS, Y))
    with pytest.raises(ValueError, match=r"admits keys only in training.*`training=None`"):
        model.train_on_batch(KEYS, Y)
    if BACKEND != "jax":  # whose trainer keeps the values after any error
        np.testing.assert_equal(model.get_weights(), before)


@pytest.mark.parametrize(
    ("make", "used"),
    [(lambda: Unaware(DynamicEmbedding(4096, 2), training=False), 0), (lambda: InTheLoss(True), 3)],
    ids=["false", "passed on"],
)
def test_a_given_training_decides(make, used):
    (model := make()).compile(kso.SGD(), "mse")
    model(KEYS)
    before = array(model.layer.embeddings)
    model.train_on_batch(KEYS, Y)
    assert model.layer.usage().used == used
    assert (array(model.layer.embeddings) != before).any(axis=1).sum() == max(used, 1)


def test_a_softmax_without_training_says_that_it_trains_on_the_exact_loss():
    (model := Unaware(head := SampledSoftmax(5, 2))).compile("sgd", head.loss)
    exact = model.test_on_batch((HIDDEN, LABELS), LABELS)
    with pytest.warns(UserWarning, match=r"exact loss.*`training=None`"):
        assert_close(float(model.train_on_batch((HIDDEN, LABELS), LABELS)), float(exact))


def moved_rows(layer, before):
    return np.flatnonzero((array(layer.embeddings) != before).any(axis=1)).tolist()


def test_ids_that_are_floats_reach_their_own_rows_under_a_mixed_policy(policy):
    policy("mixed_bfloat16")
    ids, hidden = keras.Input(()), keras.Input((4,))
    bag, features = EmbeddingBag(5000, 4), EmbeddingCollection([5000], 4)
    head = SampledSoftmax(5000, 1, seed=1)
    outputs = [bag(ids[:, None]), features([ids]), head(hidden, ids)]
    model = keras.Model([ids, hidden], sum(ops.cast(ops.sum(each), "float32") for each in outputs))
    model.compile(kso.SGD(1.0), total)
    tables = bag, features, head.table
    before = [array(each.embeddings) for each in tables]
    model.train_on_batch([np.array([301, 4099, np.nan], "float32"), HIDDEN[:3]], np.ones(3))
    moved = list(map(moved_rows, tables, before))
    assert moved[:2] == [[301, 4099]] * 2 and len(moved[2]) == 3 and {301, 4099} < {*moved[2]}


@pytest.mark.parametrize(
    ("dtype", "size"), [("bfloat16", 257), ("float16", 2049), ("float32", 2**24 + 1)]
)
def test_floats_that_may_have_been_rounded_are_refused(dtype, size):
    ids = ops.ones((4, 1), dtype)
    calls = [lambda: EmbeddingBag(size, 1)(ids), lambda: SampledSoftmax(size, 1)(HIDDEN, ids)]
    calls.append(lambda: EmbeddingCollection({"a": 2, "b": size}, 1)({"a": ids, "b": ids}))
    for call in calls:
        with pytest.raises(ValueError, match=f"too coarse.*{dtype}.*int32"):
            call()
    assert EmbeddingCollection([200, 200], 1)([ids, ids]).shape == (4, 2, 1)


def test_so_are_those_that_a_model_casts(policy):
    policy("mixed_bfloat16")
    with pytest.raises(ValueError, match=r"too coarse.*bfloat16"):
        Unaware(EmbeddingBag(5000, 2))(np.array([[301.0]], "float32"))


def keys_and_softmax(mode=None):
    keras.utils.set_random_seed(0)
    keys, labels = keras.Input((2,), dtype="int32"), keras.Input((), dtype="int32")
    with keras.RematScope(mode):
        table, head = DynamicEmbedding(4096, 4, min_count=2), SampledSoftmax(5, 3, seed=1)
    model = keras.Model([keys, labels], head(table(keys), labels))
    model.compile(kso.SGD(1.0), head.loss)
    return model


def test_a_layer_that_is_made_in_a_remat_scope_trains_as_without_it():
    pair = keys_and_softmax("full"), keys_and_softmax()
    for model in pair:
        model.train_on_batch([KEYS, LABELS], LABELS)
    assert_same_weights(*pair)
    assert pair[0].layers[1].usage()[::3] == (1, 1)


@pytest.mark.parametrize("name", ["DynamicEmbedding", "SampledSoftmax"])
@pytest.mark.parametrize("transform", ["remat", "vectorized_map"])
def test_a_call_that_would_be_run_again_or_mapped_is_refused(transform, name):
    class Again(keras.Model):
        def call(self, x, training=None):
            def function(given):
                return self.layer(*given, training=training)

            if transform == "remat":
                return keras.remat(lambda *given: function(given))(*x)
            return ops.vectorized_map(function, [each[None] for each in x])[0]

    has_keys, model = name == "DynamicEmbedding", Again()
    model.layer = DynamicEmbedding(4096, 2) if has_keys else SampledSoftmax(5, 2)
    x = (KEYS,) if has_keys else (HIDDEN, LABELS)
    model.layer(*x)
    model.compile(kso.SGD(), total)
    with pytest.raises(ValueError, match=f"{name}.*inside `remat`"):
        model.train_on_batch(x, LABELS)


def test_plain_ids_in_place_of_keys_bring_a_warning_inside_fit(recwarn):
    model = keras.Sequential([keras.Input((2,), dtype="int32"), DynamicEmbedding(4096, 1)])
    model.compile(kso.SGD(), "mse")
    numbers = np.arange(8, dtype="uint64")
    for ids in (numbers, numbers + 2**63, ["a", "b"] * 4, numbers.astype(str) + "x", [None] * 8):
        fit(model, kso.keys(ids), np.ones(8), 8)
    assert not [each for each in recwarn if "plain ids" in str(each.message)]
    pairs = np.stack([numbers * 1000, numbers % 2 + 1], axis=1).astype("int32")
    with pytest.warns(UserWarning, match="pairs of plain ids.*kso.keys"):
        fit(model, pairs, np.ones(8), 8)


def test_a_key_has_its_row_from_the_call_that_makes_its_count():
    layer, keys = DynamicEmbedding(4096, 2, min_count=2), keras.Input((2, 2), dtype="int32")
    model = keras.Model(keys, ops.stack([layer(keys[:, 0]), layer(keys[:, 1])], axis=1))
    first, second = array(model(kso.keys([["a", "a"]]), training=True))[0]
    assert_close(first, layer.embeddings.numpy()[-1], 0), assert_close(second, layer.items()[1], 0)
    both = DynamicEmbedding(4096, 2, min_count=2)
    assert_close(both(kso.keys([["a", "a"]]), training=True), [both.items()[1]] * 2, 0)


@pytest.mark.parametrize("path", ["native", "fused"], indirect=True)
def test_an_empty_batch_gives_an_empty_result(path):
    keys, ids = keras.Input((3, 2), dtype="int32"), keras.Input((3,), dtype="int32")
    hidden = DynamicEmbedding(4095, 4, combiner="mean")(keys) + EmbeddingBag(9, 4)(ids)
    head = SampledSoftmax(9, 2, sampler="in_batch")
    outputs = [DynamicEmbedding(4095, 4)(keys), EmbeddingCollection([9] * 3, 4)(ids)]
    outputs += [head(hidden, ids[:, 0]), head.logits(hidden), head.top_k(hidden, 2)[1]]
    model, x = (
        keras.Model([keys, ids], outputs),
        [np.zeros(s, "int32") for s in [(0, 3, 2), (0, 3)]],
    )
    for results in (model.predict_on_batch(x), model(x, training=True)):
        assert [tuple(each.shape) for each in results] == [
            (0, 3, 4),
            (0, 3, 4),
            (0,),
            (0, 9),
            (0, 2),
        ]


# Weights that are set from outside


@pytest.fixture
def adagrad_model(force):
    force("fused")
    return one_row


def one_row(optimizer, min_count=1):
    layer = DynamicEmbedding(1, 1, min_count, embeddings_initializer="zeros")
    model = keras.Sequential([keras.Input((2,), dtype="int32"), layer])
    model.compile(optimizer, lambda y, vectors: ops.sum(y * vectors))
    return model


def step(model, key, gradient):
    """Returns how far the table's one row moves."""
    before = array(model.weights[0])[0, 0]
    model.train_on_batch(kso.keys([key]), np.array([[gradient]], "float32"))
    return before - array(model.weights[0])[0, 0]


@pytest.mark.parametrize("library", [kso, keras.optimizers], ids=["ours", "stock"])
def test_a_row_that_set_weights_frees_is_fresh_for_its_next_key(library, adagrad_model):
    model = adagrad_model(library.Adagrad(0.1, 0.0))
    start = model.get_weights()
    step(model, "old", 100.0), model.set_weights(start)
    assert_close(step(model, "new", 1.0), 0.1, 1e-4)
    model.set_weights(model.get_weights())  # the row keeps its key, and so its state
    assert_close(step(model, "new", 1.0), 0.1 / 2**0.5, 1e-4)


def test_so_is_one_that_early_stopping_frees(adagrad_model):
    # The key is admitted in the second epoch, which is no better.
    model = adagrad_model(kso.Adagrad(0.1, 0.0), min_count=2)
    stop = keras.callbacks.EarlyStopping("loss", min_delta=1e9, restore_best_weights=True)
    fit(model, kso.keys(["old"]), np.array([[100.0]], "float32"), 1, epochs=2, callbacks=[stop])
    assert model.layers[0].usage().used == 0 == step(model, "new", 1.0)
    assert_close(step(model, "new", 1.0), 0.1, 1e-4)


def test_a_row_that_passes_to_another_key_is_reset_unless_its_state_came_with_it(adagrad_model):
    model = adagrad_model(kso.Adagrad(0.1, 0.0))
    step(model, "first", 3.0)
    weights, state = model.get_weights(), [v.numpy().copy() for v in model.optimizer.variables]
    for has_state, expected in ((False, 0.1), (True, 0.1 * 4 / 5)):
        kso.evict(model, 0), step(model, "second", 100.0)
        if has_state:
            model.optimizer.set_weights(state)
        model.layers[0].set_weights(weights)
        assert_close(step(model, "first", 4.0), expected, 1e-4)


@keras.saving.register_keras_serializable("tests")
class Features(keras.Model):
    names = ("user", "item")

    def __init__(self, **options):
        super().__init__(**options)
        self.tables = EmbeddingCollection(dict.fromkeys(self.names, 9), 2)
        self.tables.build()
        self.built = True


def test_features_in_another_order_are_refused(tmp_path, monkeypatch):
    (model := Features()).save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    assert_same_weights(keras.saving.load_model(tmp_path / "model.keras"), model, 0)
    monkeypatch.setattr(Features, "names", ("item", "user"))
    message = r"\['item', 'user'\], in that order. Received: \['user', 'item'\]"
    with pytest.raises(ValueError, match=message):
        Features().load_weights(tmp_path / "model.weights.h5")
    with pytest.raises(ValueError, match=message):
        keras.saving.load_model(tmp_path / "model.keras")


@pytest.mark.parametrize(
    ("make", "changes"),
    [
        (lambda: EmbeddingBag(9, 2), {"combiner": "sqrtn", "mask_zero": True}),
        (lambda: DynamicEmbedding(64, 2), {"capacity": 128, "min_count": 2}),
        (lambda: EmbeddingCollection([64], 2, raw_ids=True), {"min_count": 2}),
        (lambda: SampledSoftmax(9, 3), {"num_sampled": 4}),
    ],
)
def test_an_argument_that_would_change_only_the_config_is_fixed(make, changes):
    config = (layer := make()).get_config()
    for name, value in changes.items():
        setattr(layer, name, config[name])  # as a subclass may
        with pytest.raises(ValueError, match=f"Received: {name}={value!r}"):
            setattr(layer, name, value)
    assert layer.get_config() == config
