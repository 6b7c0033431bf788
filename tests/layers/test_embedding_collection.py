"""`EmbeddingCollection`, against float64 NumPy and one stock `Embedding` a table."""

import pickle

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops
from test_embedding_bag import KINDS, as_kind, expected

import keras_sparse_opt as kso
from catalog import CLASSES, make
from helpers import BACKEND, array, assert_close, densely, fit, line_of_table
from keras_sparse_opt.layers import EmbeddingCollection
from twins import adamw, is_pending

pytestmark = pytest.mark.shared_out

SIZES, SHARED = {"user": 5, "item": 7, "history": 7, "age": 2}, [["item", "history"]]
RANDOM = np.random.default_rng(0)
TABLES = {name: RANDOM.normal(size=(size, 3)).astype("float32") for name, size in SIZES.items()}
TABLES["history"] = TABLES["item"]


def collection(sizes=SIZES, **options):
    layer = EmbeddingCollection(sizes, 3, shared=SHARED, **options)
    for name, values in TABLES.items() if sizes is SIZES else ():
        layer.set_table(name, values)
    return layer


def wanted(ids, weights, combiner, mask_zero=False):
    parts = zip(TABLES.values(), ids, weights, strict=True)
    return np.stack([expected(*own, combiner or "sum", mask_zero) for own in parts], axis=1)


@settings(max_examples=12 if BACKEND == "jax" else 40)
@given(
    form=st.sampled_from(["tensor", "list", "dict"]),
    combiner=st.sampled_from([None, "sum", "mean", "sqrtn"]),
    lengths=st.sampled_from([(1, 1, 1, 1), (3, 3, 3, 3), (1, 1, 4, 2)]),
    dtype=st.sampled_from(["int32", "int64", "int8"]),
    ids_range=st.sampled_from([(0, 2), (-2, 9)]),
    flags=st.tuples(st.booleans(), st.booleans()),
)
def test_it_equals_numpy_and_no_id_reaches_a_neighbour(
    form, combiner, lengths, dtype, ids_range, flags
):
    random, (mask_zero, is_weighted) = np.random.default_rng(0), flags
    lengths = [1] * 4 if not combiner else [lengths[2]] * 4 if form == "tensor" else lengths
    ids = [random.integers(*ids_range, (6, length)).astype(dtype) for length in lengths]
    is_weighted = is_weighted and combiner
    weights = [random.uniform(0.5, 2, own.shape).astype("f") ** bool(is_weighted) for own in ids]

    def in_form(parts):
        parts = [own[:, 0] if own.shape[1] == 1 else own for own in parts]
        named = dict(sorted(zip(SIZES, parts, strict=True)))
        return np.stack(parts, 1) if form == "tensor" else parts if form == "list" else named

    layer = collection(combiner=combiner, mask_zero=mask_zero)
    result = layer(in_form(ids), in_form(weights) if is_weighted else None)
    assert result.shape == (6, 4, 3)
    assert_close(result, wanted(ids, weights, combiner, mask_zero))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.everywhere
def test_ragged_and_sparse_bags_beside_single_ids(kind):
    bags, single = [[1, 1, 6], [7], [3], [2, 0], [4]], np.array([0, 1, 4, 5, -1], "int32")
    ids = {**dict.fromkeys(SIZES, single), "history": as_kind(kind, bags, "int32")}
    padded = [single[:, None]] * 4
    padded[2] = np.array([[*bag, -1, -1][:3] for bag in bags])
    weights = [np.full(own.shape, 1.0 + (place == 0)) for place, own in enumerate(padded)]
    result = collection(combiner="sum")(ids, {"user": np.full(5, 2, "float32")})
    assert_close(result, wanted(padded, weights, "sum"))


@pytest.mark.only("tensorflow", "torch")
def test_a_wide_id_does_not_wrap_round():
    if BACKEND == "torch":
        from torch import tensor
    else:
        from tensorflow import constant as tensor
    ids = [tensor(np.array([2**32 + 1, 2**63 - 1])), *[tensor(np.array([1, 1], "int32"))] * 3]
    assert not array(collection()(ids))[:, 0].any()


class Separate(keras.Layer):
    def __init__(self):
        super().__init__()
        own = {name: values for name, values in TABLES.items() if name != "history"}
        self.tables = {n: layers.Embedding(len(t), 3, weights=t) for n, t in own.items()}

    def call(self, ids):
        found = [self.tables.get(name, self.tables["item"])(ids[name]) for name in SIZES]
        return ops.stack([ops.mean(rows, axis=1) for rows in found], axis=1)


LENGTHS = {"user": 1, "item": 1, "history": 3, "age": 1}
X = {n: RANDOM.integers(SIZES[n] - 1, size=(12, k)).astype("int32") for n, k in LENGTHS.items()}
Y = RANDOM.normal(size=(12, 1)).astype("float32")


def model_of(layer, optimizer, **options):
    ids = {name: keras.Input((k,), dtype="int32", name=name) for name, k in LENGTHS.items()}
    head = layers.Dense(1, kernel_initializer=keras.initializers.RandomUniform(-1, 1, 1))
    (model := keras.Model(ids, head(layers.Flatten()(layer(ids))))).compile(
        optimizer, "mse", **options
    )
    return model


def assert_same_tables(layer, separate):
    for name, own in separate.tables.items():
        assert_close(layer.get_table(name), array(own.embeddings))


@pytest.mark.parametrize("how", ["stock", "attached", "attached, compiled"])
@pytest.mark.telling
def test_it_trains_as_stock_tables_do(how, force):
    force("fused")
    layer, separate = collection(combiner="mean"), Separate()
    is_xla = how.endswith("compiled") and BACKEND == "tensorflow"
    ours = model_of(layer, adamw(global_clipnorm=0.5), jit_compile=is_xla or "auto")
    if how != "stock":
        kso.attach(ours)
    fit(ours, X, Y), fit(model_of(separate, densely(adamw(global_clipnorm=0.5))), X, Y)
    assert_same_tables(layer, separate)
    assert how == "stock" or line_of_table(ours)[1::4] == ("rows", "deferred")


@pytest.mark.parametrize("variant", CLASSES if BACKEND == "torch" else ["RowwiseAdagrad"])
@pytest.mark.everywhere
def test_every_rule_trains_it_as_it_does_separate_tables(variant):
    pair = collection(combiner="mean"), Separate()
    for layer in pair:
        fit(model_of(layer, make(variant, table_l2=0.1)), X, Y)
    assert_same_tables(*pair)


@pytest.mark.parametrize("shape", [(4096, 4), (512, 4, 8)])
@pytest.mark.everywhere
def test_one_look_up_and_one_update_in_the_kernel(shape):
    layer = EmbeddingCollection([3000, 10, 3000, 500], 64, "sum" if shape[2:] else None)
    model = keras.Sequential([keras.Input(shape[1:], dtype="int32"), layer])
    model.compile(kso.SGD(1.0), lambda y, rows: ops.sum(rows))
    ids, before = np.random.default_rng(0).integers(-1, 600, shape), array(layer.embeddings)
    rows = np.moveaxis(np.moveaxis(ids, 1, -1) + np.array([0, 3000, 3010, 6010]), -1, 1)
    is_real = (ids >= 0) & np.moveaxis(np.moveaxis(ids, 1, -1) < [3000, 10, 3000, 500], -1, 1)
    found = (before[rows % 6510] * is_real[..., None]).reshape(*shape[:2], -1, 64).sum(axis=2)
    assert_close(model.predict_on_batch(ids.astype("int32")), found)
    fit(model, ids.astype("int32"), np.zeros(len(ids), "float32"), len(ids))
    assert_close(
        layer.embeddings, before - np.bincount(rows[is_real], minlength=6510)[:, None], 1e-4
    )
    assert line_of_table(model)[1:3] == ("rows", "fused")


def test_a_table_is_read_and_set_while_steps_are_pending():
    layer, separate = collection(combiner="mean"), Separate()
    ours, theirs = model_of(layer, adamw()), model_of(separate, densely(adamw()), run_eagerly=True)
    kso.attach(ours)
    for _ in range(2):
        for start in (0, 4):
            for model in (ours, theirs):
                model.train_on_batch({n: v[start : start + 4] for n, v in X.items()}, Y[:4])
        assert is_pending(ours)
        layer.set_table("age", [[1, 2, 3]] * 2)
        separate.tables["age"].embeddings.assign([[1.0, 2, 3]] * 2)
    assert_same_tables(layer, separate)


def test_saving_keeps_the_order_of_the_features_and_refuses_other_sizes(tmp_path):
    model = fit(model_of(collection(combiner="mean"), kso.Adagrad(0.1)), X, Y)
    model.save(tmp_path / "model.keras")
    for copy in (
        keras.saving.load_model(tmp_path / "model.keras"),
        pickle.loads(pickle.dumps(model)),
    ):
        assert_close(copy.predict_on_batch(X), model.predict_on_batch(X))
    other = model_of(collection({**SIZES, "user": 4, "age": 3}, combiner="mean"), kso.Adagrad())
    with pytest.raises(ValueError, match=r"sizes \[4, 7, 7, 3\]"):
        other.load_weights(tmp_path / "model.keras")


def test_warm_start_lets_each_feature_grow():
    old, new = (
        collection(sizes, combiner="mean")
        for sizes in (SIZES, {"user": 9, "item": 8, "history": 8, "age": 2})
    )
    small, large = fit(model_of(old, kso.LazyAdam(0.1)), X, Y), model_of(new, kso.LazyAdam(0.1))
    fresh = new.get_table("user")[5:]
    kso.warm_start(large, small)
    fit(small, X, Y), fit(large, X, Y)
    for name, size in SIZES.items():
        assert_close(new.get_table(name)[:size], old.get_table(name))
    assert_close(new.get_table("user")[5:], fresh, 0)


def test_frozen_rows_take_a_features_rows():
    layer = collection(combiner="mean")
    fit(model_of(layer, kso.SGD(0.1, frozen_rows=layer.rows_of("item"))), X, Y)
    assert (layer.get_table("history") == TABLES["item"]).all()
    assert (layer.get_table("age") != TABLES["age"]).any()


ONE = np.zeros(2, "int32")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: EmbeddingCollection([], 3), "each feature's number of rows"),
        (lambda: EmbeddingCollection(7, 3), "each feature's number of rows"),
        (lambda: EmbeddingCollection([4, 0], 3), r"input_dims\[1\]"),
        (lambda: EmbeddingCollection([2**30] * 2, 3), r"fewer than 2\*\*31"),
        (lambda: EmbeddingCollection([4, 5], 3, shared=[(0, 1)]), "the same size"),
        (lambda: EmbeddingCollection([4, 4], 3, shared=[0, 1]), "list of groups"),
        (lambda: EmbeddingCollection([4], 3, "max"), "combiner"),
        (lambda: collection()(np.zeros((2, 3), "int32")), r"\(batch, 4\)"),
        (lambda: collection()(keras.Input((4, 2), dtype="int32")), "with a `combiner`"),
        (lambda: collection()({"user": ONE}), "features \\['user', 'item'"),
        (lambda: collection()([ONE] * 3), "3 tensors"),
        (lambda: collection()([ONE] * 3 + [ONE[:1]]), "one batch size"),
        (lambda: collection()([ONE] * 4, [ONE] * 4), "only with a `combiner`"),
        (lambda: collection().get_table("typo"), "one of"),
        (lambda: collection().set_table("age", np.zeros((3, 3))), r"shape \(2, 3\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_batch_with_no_id_in_range_warns():
    with pytest.warns(UserWarning, match="each feature's `input_dims`"):
        collection()(np.full((2, 4), 7, "int32"), training=True)
