"""int8 tables, against the same model with the dequantized table and against Keras's own codes."""

import gc
import importlib
import pickle
import weakref

import keras
import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from keras import layers, ops

import keras_sparse_opt as kso
from helpers import (
    BACKEND,
    array,
    assert_close,
    assert_same,
    assert_same_weights,
    finish,
    snapshot,
    start_python,
)
from keras_sparse_opt.layers import DynamicEmbedding, EmbeddingBag, EmbeddingCollection
from keras_sparse_opt.tables.table import Table
from twins import adamw, is_pending

pytestmark = [pytest.mark.shared_out, pytest.mark.filterwarnings("ignore:.*were skipped")]

RANDOM = np.random.default_rng(0)
IDS = RANDOM.integers(-1, 22, (8, 3)).astype("int32")
KEYS, WEIGHTS = kso.keys(IDS, padding=-1), RANDOM.uniform(0.5, 2, IDS.shape).astype("float32")
START = {"embeddings_initializer": keras.initializers.RandomNormal(0, 1, 1), "name": "table"}
LAYERS = {
    "bag": (lambda **k: EmbeddingBag(20, 5, "sqrtn", True, **START, **k), [IDS, WEIGHTS]),
    "stacked": (lambda **k: EmbeddingCollection([20, 9, 30], 5, **START, **k), [IDS]),
    "dynamic": (lambda **k: DynamicEmbedding(64, 5, 1, "mean", **START, **k), [KEYS]),
    "raw": (lambda **k: EmbeddingCollection([64] * 3, 5, raw_ids=True, **START, **k), [KEYS]),
}
each_layer = pytest.mark.parametrize("kind", LAYERS)


def model_of(kind, **options):
    make, data = LAYERS[kind]
    inputs = [keras.Input(each.shape[1:], dtype=each.dtype.name) for each in data]
    model = keras.Model(inputs, layers.Flatten()((layer := make(**options))(*inputs)))
    return model, layer, data


def trained(kind):
    model, layer, data = model_of(kind)
    model.compile(adamw(), "mse")
    kso.attach(model)
    for part in (slice(0, 4), slice(2, 6)):
        model.train_on_batch([each[part] for each in data], np.ones((4, *model.output_shape[1:])))
    return model, layer, data


def by_keras(table):
    stock = layers.Embedding(*table.shape, weights=table.astype("float32"))
    stock.quantize("int8")
    return snapshot(*stock.weights)


@each_layer
@pytest.mark.parametrize("path", ["fused", "native"], indirect=True)
def test_it_has_keras_codes_and_gives_what_they_stand_for(kind, path, tmp_path):
    (model, layer, data), (twin, floats, _) = trained(kind), trained(kind)
    assert is_pending(model)
    model.quantize("int8")
    codes, scales = by_keras(array(floats.embeddings))
    assert_same([codes, scales], [Table(layer).variable, layer.embeddings_scale])
    floats.embeddings.assign((codes / scales[:, None]).astype("float32"))
    expected = twin.predict_on_batch(data)
    assert_close(model.predict_on_batch(data), expected, 1e-6)
    assert_close(model(data, training=True), expected, 1e-6)  # it admits no key
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert_same_weights(loaded, model, 0)
    assert_close(loaded.predict_on_batch(data), expected, 1e-6)


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_kernel_sums_codes_of_any_width(dtype, force):
    force("fused")

    @settings(max_examples=6, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from([1, 5, 16, 55]), st.integers(1, 4), st.booleans(), st.booleans())
    @example(55, 1, True, False)  # single ids have a loop of their own
    def check(width, length, is_full, is_weighted):
        ids = np.random.default_rng(width).integers(0 if is_full else -3, 20, (9, length), "int32")
        data = [ids, (ids % 3 + 1).astype("float32")][: 1 + is_weighted]
        inputs = [keras.Input(each.shape[1:], dtype=each.dtype.name) for each in data]
        layer = EmbeddingBag(20, width, "sum", dtype=dtype, **START)
        (model := keras.Model(inputs, layer(*inputs))).quantize("int8")
        codes, scales = snapshot(*layer.weights)
        weights = (ids >= 0) * (data[-1] if is_weighted else 1)
        expected = np.einsum("bk,bkd->bd", weights, (codes / scales[:, None])[ids])
        actual = model.predict_on_batch(data).astype("float64")
        assert_close(actual, expected, 1e-5 if dtype == "float32" else 2**-7)

    check()


def test_rows_are_read_and_written_as_vectors():
    stacked, dynamic = (model_of(kind)[1] for kind in ("stacked", "dynamic"))
    vectors = RANDOM.normal(size=(9, 5)).astype("float32")
    for layer in (stacked, dynamic):
        layer.quantize("int8")
    stacked.set_table(1, vectors)
    dynamic.set_items(keys := kso.keys(np.arange(9)), vectors)
    codes, scales = by_keras(vectors)
    assert_close(stacked.get_table(1), codes / scales[:, None], 1e-6)
    assert_close(dynamic(keys[:, None]), codes / scales[:, None], 1e-6)
    assert_close(np.sort(dynamic.items()[1], 0), np.sort(codes / scales[:, None], 0), 1e-6)


def test_a_softmax_over_quantized_keys():
    items = DynamicEmbedding(64, 5, **START)
    head, keys = kso.layers.SampledSoftmax(num_sampled=4, table=items), kso.keys(np.arange(9))
    items.set_items(keys, np.eye(9, 5) + RANDOM.normal(0, 0.05, (9, 5)))
    hidden = keras.Input((5,))
    model = keras.Model(hidden, head.top_k(hidden, 1))
    before = model.predict_on_batch(np.eye(5, dtype="float32"))
    model.quantize("int8")
    scores, found = model.predict_on_batch(np.eye(5, dtype="float32"))
    assert items.quantization_mode == "int8"
    assert_close(found[:, 0], keys[:5], 0)
    assert_close(scores, before[0], 0.01)


@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_as_users_serve(dtype):
    """A subclass, bags of several lengths, the compiler, a clone and a pickle."""

    @keras.saving.register_keras_serializable(dtype)
    class Doubled(EmbeddingCollection):
        def call(self, ids, weights=None, training=None):
            return 2 * super().call(ids, weights, training)

    inputs, data = [keras.Input((n,), dtype="int32") for n in (3, 2)], [IDS, IDS[:, :2]]
    model = keras.Model(inputs, Doubled([20, 30], 5, "mean", dtype=dtype, **START)(inputs))
    before = model.predict_on_batch(data).astype("float64")
    model.quantize("int8")
    (clone := keras.models.clone_model(model)).set_weights(model.get_weights())
    clone.compile(jit_compile=BACKEND != "torch")
    for each in (model, clone, pickle.loads(pickle.dumps(model))):
        assert Table(each.get_layer("table")).variable.dtype == "int8"
        assert_close(each.predict_on_batch(data).astype("float64"), before, 0.04)


@pytest.mark.heavy
def test_it_loads_on_the_next_backend(tmp_path):
    model, _, data = trained("raw")
    model.quantize("int8")
    model.save(tmp_path / "model.keras"), np.save(tmp_path / "keys.npy", data[0])
    script = (
        "import os, keras, numpy as np, keras_sparse_opt; os.chdir(os.environ['FOLDER']); "
        "np.save('got', keras.models.load_model('model.keras').predict(np.load('keys.npy')))"
    )
    other = {"jax": "torch", "torch": "tensorflow", "tensorflow": "jax"}[BACKEND]
    finish(start_python("-c", script, KERAS_BACKEND=other, FOLDER=str(tmp_path)))
    assert_close(np.load(tmp_path / "got.npy"), model.predict_on_batch(data), 1e-6)


def test_the_weights_of_a_bag_still_train():
    def model(is_quantized):
        ids, bag = keras.Input((3,), dtype="int32"), EmbeddingBag(20, 5, "sum", **START)
        gate = layers.Embedding(22, 1, "ones", name="gate")
        model = keras.Model(ids, bag(ids, gate(ops.maximum(ids, 0))[..., 0]))
        codes, scales = by_keras(array(bag.embeddings))
        bag.set_weights([codes / scales[:, None]])
        bag.trainable = False
        if is_quantized:
            model.quantize("int8", filters="table")
        model.compile(kso.SGD(0.1), "mse")
        model.train_on_batch(IDS, np.ones((8, 5)))
        return array(gate.embeddings)

    assert_close(model(True), expected := model(False))
    assert (expected != 1).any()


def test_it_shrinks_in_memory_and_in_its_file(tmp_path):
    model = keras.Sequential([keras.Input((3,), dtype="int32"), EmbeddingBag(50_000, 32)])
    model.save(tmp_path / "float.keras")
    model.compile("adam", "mse")
    kso.attach(model)
    model.train_on_batch(IDS, np.ones((8, 32)))
    held = [weakref.ref(each) for each in (model.weights[0], *model.optimizer.variables[2:])]
    model.quantize("int8")
    gc.collect()
    assert [each() is None for each in held] == [True] * 3
    model.save(tmp_path / "int8.keras")
    sizes = [(tmp_path / f"{name}.keras").stat().st_size for name in ("float", "int8")]
    assert sizes[0] > 3.4 * sizes[1]
    assert 3.4 * sum(each.numpy().nbytes for each in model.weights) < 50_000 * 32 * 4
    assert np.isfinite(model.evaluate(IDS, np.ones((8, 32)), verbose=0))
    with pytest.raises(ValueError, match="call `compile` again"):
        model.fit(IDS, np.ones((8, 32)), verbose=0)


@pytest.mark.cpu
def test_a_look_up_makes_nothing_the_size_of_the_table():
    size, ids = 400_000, keras.Input((3,), dtype="int32")
    bag, bias = EmbeddingBag(size, 8), layers.Dense(1, name="head")
    model = keras.Model(ids, bias(bag(ids)))
    model.quantize("int8", filters="embedding_bag")
    model.compile(kso.SGD(), "mse")
    makes_a_table = importlib.import_module(f"on_{BACKEND}.allocations").makes_a_table
    assert not makes_a_table(model, IDS, np.ones((8, 1), "float32"), size)


@pytest.mark.parametrize(
    ("mode", "options", "received"),
    [
        ("int4", {}, "mode='int4'"),
        ("float8", {}, "mode='float8'"),
        ("int8", {"lora_rank": 2}, "LoRA"),
        ("int8", {"dtype": "mixed_float16"}, "float16"),
    ],
)
def test_what_it_refuses_leaves_the_model_untouched(mode, options, received):
    ids = keras.Input((3,), dtype="int32")
    before_it, after_it = layers.Dense(3, name="dense_a"), layers.Dense(4, name="dense_b")
    model = keras.Model(ids, after_it(EmbeddingBag(20, 4, **options)(ids, before_it(ids))))
    before = snapshot(*model.weights)
    with pytest.raises(ValueError, match=f"Received: .*{received}.*Nothing was changed"):
        model.quantize(mode)
    assert_same(before, model.weights)
    assert not any(layer.quantization_mode for layer in model.layers)
    model.quantize(mode, filters="dense")
    assert after_it.quantization_mode == mode
