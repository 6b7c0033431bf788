"""A trained model leaves for serving whole. Each export runs in its real runtime."""

import itertools

import jax
import keras
import numpy as np
import pytest

import keras_sparse_opt as kso
from helpers import BACKEND, assert_close, densely, finish, start_python
from twins import X, Y, adamw, is_pending

# Where Keras can export the stock model.
FORMATS = {
    "tensorflow": ["tf_saved_model", "onnx", "litert"],
    "jax": ["tf_saved_model", "onnx"],
    "torch": ["onnx", "litert"],
}[BACKEND]
WEIGHTS = np.random.default_rng(0).uniform(0.5, 2, X.shape).astype("float32")
SERVED = [(np.arange(12).reshape(4, 3) * 5 % 19).astype("int32"), WEIGHTS[:4]]


def trained(kind, optimizer, is_attached=False):
    """A weighted mean in which id 0 is padding, from our layer or from the stock ones."""
    initial = keras.initializers.RandomUniform(-1, 1, 1)
    ids, weights = keras.Input((3,), dtype="int32", name="a"), keras.Input((3,), name="b")
    if kind == "EmbeddingBag":
        layer = kso.layers.EmbeddingBag(20, 4, mask_zero=True, embeddings_initializer=initial)
        means = layer(ids, weights) + layer(ids[:, 1:] + 1)
    elif kind == "EmbeddingCollection":
        options = {"shared": [(0, 1)], "embeddings_initializer": initial}
        layer = kso.layers.EmbeddingCollection([20, 20], 4, "mean", True, **options)
        means = keras.ops.sum(layer([ids, ids[:, 1:] + 1], [weights, None]), axis=1)
    else:
        layer = keras.layers.Embedding(20, 4, initial)
        kept = keras.ops.expand_dims(weights * keras.ops.cast(ids > 0, "float32"), -1)
        means = keras.ops.sum(layer(ids) * kept, 1) / keras.ops.sum(kept, 1)
        means += keras.ops.mean(layer(ids[:, 1:] + 1), 1)
    model = keras.Model([ids, weights], keras.layers.Dense(1, kernel_initializer=initial)(means))
    model.compile(optimizer, "mse")
    if is_attached:
        kso.attach(model)
    for start in range(0, 8, 2):
        model.train_on_batch([X[start : start + 2], WEIGHTS[start : start + 2]], Y[:2])
    return model


@pytest.fixture(scope="module")
def expected():
    return trained("Embedding", densely(adamw())).predict_on_batch(SERVED)


def run_onnx(path, served=SERVED):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    names = [each.name for each in session.get_inputs()]
    return session.run(None, dict(zip(names, served, strict=True)))[0]


def run_litert(path, served=SERVED):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path))  # it has no Flex ops
    inputs = sorted(interpreter.get_input_details(), key=lambda each: each["dtype"] != np.int32)
    for each, value in zip(inputs, served, strict=True):
        interpreter.resize_tensor_input(each["index"], value.shape)
    interpreter.allocate_tensors()
    for each, value in zip(inputs, served, strict=True):
        interpreter.set_tensor(each["index"], value)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def run_saved_model(path, served=SERVED):
    import tensorflow as tf

    # A call into Python is the one thing that would run here and in no other process.
    assert b"PyFunc" not in (path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(path)
    assert len(loaded.variables) == 3 or served is not SERVED
    return loaded.serve(served)


RUNTIMES = {
    "tf_saved_model": (run_saved_model, "model"),
    "onnx": (run_onnx, "model.onnx"),
    "litert": (run_litert, "model.tflite"),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    ("kind", "is_attached"),
    [
        *itertools.product(["Embedding", "EmbeddingBag"], [False, True]),
        ("EmbeddingCollection", True),
    ],
)
def test_it_serves_what_stock_keras_would(kind, is_attached, form, expected, tmp_path, force):
    force("fused")
    model = trained(kind, kso.from_keras(adamw()), is_attached)
    assert is_pending(model) == is_attached
    assert_close(exported(model, form, SERVED, tmp_path), expected, 1e-4)


def exported(model, form, served, folder):
    run, name = RUNTIMES[form]
    # On torch an export has one size of batch.
    specs = [keras.InputSpec(dtype=str(each.dtype), shape=each.shape) for each in served]
    signature = {"input_signature": [specs]} if BACKEND == "torch" else {}
    # torch's LiteRT converter needs JAX's 64 bits, and Keras turns them off after one export.
    with jax.enable_x64((BACKEND, form) == ("torch", "litert")):
        model.export(str(folder / name), form, verbose=False, **signature)
    return np.asarray(run(folder / name, served), "float64")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("form", FORMATS)
def test_raw_ids_leave_with_their_keys(form, tmp_path, force):
    force("fused")
    keys, weights = keras.Input((3, 2), dtype="int32", name="a"), keras.Input((3,), name="b")
    layer = kso.layers.DynamicEmbedding(100, 2, combiner="sum")
    model = keras.Model([keys, weights], layer(keys, weights))
    model.compile(adamw(), "mse"), kso.attach(model)
    ids = [["hat", 2**63 + 5, -7], [3, None, "shoes"], ["hat", "new", 4], [2**40, 3, None]]
    for batch in (ids[:2], ids[1::2]):
        model.train_on_batch([kso.keys(batch), WEIGHTS[:2]], np.ones((2, 2), "float32"))
    actual = exported(model, form, [kso.keys(ids), WEIGHTS[:4]], tmp_path)
    known = {tuple(key): row for key, row in zip(*layer.items(), strict=True)} | {(0, 0): [0, 0]}
    rows = [[known.get(tuple(k), layer.embeddings.numpy()[-1]) for k in b] for b in kso.keys(ids)]
    assert_close(actual, np.einsum("bkd,bk->bd", np.array(rows), WEIGHTS[:4]), 1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("form", FORMATS)
def test_a_sampled_softmax_serves_its_best_classes_and_its_exact_loss(form, tmp_path, monkeypatch):
    """More classes than one slice has."""
    monkeypatch.setattr("keras_sparse_opt.layers.all_classes._SCORES", 100_000)
    labels, hidden = keras.Input((), dtype="int32", name="a"), keras.Input((3,), name="b")
    head, served = kso.layers.SampledSoftmax(70_000, 4), [SERVED[0][:, 0] * 3800, WEIGHTS[:4]]
    values, ids = head.top_k(hidden, 2)
    parts = [head(hidden, labels)[:, None], values, keras.ops.cast(ids, "float32")]
    model = keras.Model([labels, hidden], keras.ops.concatenate(parts, axis=1))
    scores = served[1].astype("float64") @ head.table.embeddings.numpy().T
    losses = np.log(np.exp(scores).sum(1)) - scores[np.arange(4), served[0]]
    expected = np.column_stack([losses, -np.sort(-scores)[:, :2], np.argsort(-scores)[:, :2]])
    model(served)
    assert_close(exported(model, form, served, tmp_path), expected, 1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("form", FORMATS)
def test_many_features_of_raw_ids_retrieve_keys_that_were_not_seen(form, tmp_path):
    keys, weights = keras.Input((3, 2), dtype="int32", name="a"), keras.Input((3,), name="b")
    features = kso.layers.EmbeddingCollection([9, 40, 17], 2, raw_ids=True)
    items = kso.layers.DynamicEmbedding(40, 2)
    head = kso.layers.SampledSoftmax(num_sampled=4, table=items)
    ids = kso.keys([["hat", 2**63 + 5, -7], [3, None, "hat"], ["hat", "new", 4], [2**40, 3, None]])
    features(ids[:3], training=True), items(ids[[0, 1, 3]], training=True)
    hidden = keras.ops.sum(features(keys) * weights[:, :, None], axis=1)
    scores, best = head.top_k(hidden, 2, exclude=keys)
    parts = [scores, keras.ops.cast(keras.ops.reshape(best, (-1, 4)), "float32")]
    model = keras.Model([keys, weights], keras.ops.concatenate(parts, axis=1))
    expected = keras.ops.convert_to_numpy(model(served := [ids, WEIGHTS[:4]]))
    assert len(np.unique(expected[:, 2:])) > 3
    np.testing.assert_allclose(exported(model, form, served, tmp_path), expected, 1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("form", FORMATS)
def test_int8_tables_leave_as_int8(form, tmp_path):
    keys, weights = keras.Input((3, 2), dtype="int32", name="a"), keras.Input((3,), name="b")
    bags = kso.layers.DynamicEmbedding(20_000, 32, combiner="mean")
    features = kso.layers.EmbeddingCollection([9, 40, 17], 32, raw_ids=True)
    model = keras.Model([keys, weights], bags(keys, weights)[:, None] + features(keys))
    ids = kso.keys([["hat", 2**63 + 5, -7], [3, None, "hat"], ["hat", "new", 4], [2**40, 3, None]])
    bags(ids[:3], training=True), features(ids[1:], training=True)
    model.quantize("int8")
    expected = keras.ops.convert_to_numpy(model(served := [ids, WEIGHTS[:4]]))
    assert_close(exported(model, form, served, tmp_path), expected, 1e-6)
    size = sum(each.stat().st_size for each in tmp_path.rglob("*") if each.is_file())
    assert size < 20_000 * 32 * 4


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_litert_from_a_concrete_function(kind, expected, tmp_path):
    import tensorflow as tf

    model = trained(kind, adamw(), is_attached=True)
    function = tf.function(lambda *inputs: model(list(inputs))).get_concrete_function(*SERVED)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    (path := tmp_path / "model.tflite").write_bytes(converter.convert())
    assert_close(run_litert(path), expected, 1e-4)


@pytest.mark.only("tensorflow", "jax")
def test_a_saved_model_runs_without_this_package(expected, tmp_path):
    trained("EmbeddingBag", adamw(), is_attached=True).export(tmp_path / "model", verbose=False)
    script = f"""if True:
        import sys, numpy as np, tensorflow as tf
        loaded = tf.saved_model.load(sys.argv[1] + "/model")
        given = [tf.constant({SERVED[0].tolist()}), tf.constant({SERVED[1].tolist()})]
        np.save(sys.argv[1] + "/served.npy", loaded.serve(given))
        assert "keras_sparse_opt" not in sys.modules
    """
    finish(start_python("-c", script, tmp_path))
    assert_close(np.load(tmp_path / "served.npy"), expected, 1e-4)
