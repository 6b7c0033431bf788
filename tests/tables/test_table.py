"""Whatever reads or moves a layer's rows goes through its table, and so takes all their arrays."""

import ast
import tracemalloc

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_sparse_opt as kso
from helpers import KERAS_VERSION, ROOT, array, assert_close, assert_same, fit, snapshot
from keras_sparse_opt.layers import DynamicEmbedding, EmbeddingCollection, SampledSoftmax

pytestmark = pytest.mark.shared_out

# Each way to reach a table's weights or to write rows, and the only files above `state/` that may.
WAYS = {
    "embeddings": ["tables/table.py", "layers/base.py"],  # which keeps users from a shard
    "_embeddings": [],
    "table_of": ["tables/table.py"],
    "to_host": [],
    "assign": ["tables/key_table.py"],
    "assign_add": [],
    "scatter": ["tables/key_table.py", "layers/samplers.py"],  # their own counts, inside a step
    "get_weights": [],
}


def ways_round(source, name):
    used = {node.attr for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)}
    return [way for way in WAYS if way in used and name not in WAYS[way]]


@pytest.mark.only("torch")
def test_nothing_goes_round_the_table():
    package = ROOT / "keras_sparse_opt"
    for folder in ("layers", "tables", "models", "checkpoints", "callbacks", "saving"):
        files = list((package / folder).glob("*.py"))
        assert files
        for file in files:
            assert not ways_round(file.read_text(), file.relative_to(package).as_posix()), file
    assert ways_round("layer.embeddings.assign(0)", "models/new.py") == ["embeddings", "assign"]


def retrieval(size=12, sampler="uniform", is_tied=True, seed=0):
    keras.utils.set_random_seed(seed)
    table = layers.Embedding(size, 8, "normal", name="items")
    ids, labels = keras.Input((), dtype="int32"), keras.Input((), dtype="int32")
    head = SampledSoftmax(size, 4, table if is_tied else None, sampler, name="head")
    model = keras.Model([ids, labels], head(table(ids), labels))
    model.compile(kso.Adagrad(0.1), head.loss)
    return model, head


@pytest.mark.skipif(KERAS_VERSION < (3, 15), reason="this Keras can't save a quantized sublayer")
@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize(("mode", "tolerance"), [("int8", 0.01), ("int4", 0.15)])
def test_a_quantized_softmax_gives_the_scores(mode, tolerance, is_tied, tmp_path):
    model, head = retrieval(is_tied=is_tied)
    head.bias.embeddings.assign(np.linspace(-0.1, 0.1, 12)[:, None])
    hidden, ids = np.eye(8, dtype="float32"), np.arange(8, dtype="int32")
    scores, losses = array(head.logits(hidden)), model.predict_on_batch([ids, ids])
    model.quantize(mode)
    assert head.table.quantization_mode == mode
    model.save(tmp_path / "model.keras")
    for each in (model, keras.saving.load_model(tmp_path / "model.keras")):
        logits = array((head := each.get_layer("head")).logits(hidden))
        assert 0 < np.abs(logits - scores).max() < tolerance * np.abs(scores).max()
        assert_close(head.top_k(hidden, 2)[0], -np.sort(-logits)[:, :2])
        assert_close(each.predict_on_batch([ids, ids]), losses, tolerance / 10)


class Mine(EmbeddingCollection):
    pass


def alone(layer, *shape, optimizer=None):
    model = keras.Sequential([keras.Input(shape, dtype="int32"), layer])
    model.compile(optimizer or kso.SGD(), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def test_a_subclass_of_the_collection_grows_by_feature():
    old, new = EmbeddingCollection({"u": 2, "i": 2}, 1), Mine({"u": 3, "i": 2}, 1)
    old.set_table("u", [[1], [2]]), old.set_table("i", [[10], [20]])
    fresh = new.get_table("u")[2, 0]
    kso.warm_start(alone(new, 2), alone(old, 2))
    assert_close(new.embeddings, np.array([[1, 2, fresh, 10, 20]]).T)


def test_a_samplers_counts_and_the_bias_follow_their_classes():
    counts = np.array([1, 2, 4, 25])
    (old, head), (new, moved) = (retrieval(4, each) for each in (counts, np.ones(4)))
    head.bias.embeddings.assign(np.arange(4.0)[:, None])
    old.optimizer.build(old.trainable_variables)
    kso.warm_start(new, old, {"items": [3, 2, 1, 0]})
    assert_close(moved.bias.embeddings, np.arange(4.0)[::-1, None])
    kept, aliases, logs = map(array, moved.non_trainable_weights)
    chances = (kept + np.bincount(aliases.astype(int), 1 - kept, 4)) / 4
    assert_close(chances, counts[::-1] / 32), assert_close(np.exp(logs) / 4, counts[::-1] / 32)


def test_a_softmax_that_counts_its_labels_grows():
    (old, _), (new, head) = (retrieval(size, "in_batch") for size in (4, 6))
    labels = np.array([1, 1, 3, 0], "int32")
    kso.warm_start(new, fit(old, [labels, labels], labels))
    assert_close(head.non_trainable_weights[0], [1, 2, 0, 1, 0, 0])


def test_a_new_layer_starts_fresh_when_that_is_asked_for():
    def model(*names):
        ids = keras.Input((), dtype="int32")
        model = keras.Model(ids, sum(layers.Embedding(3, 2, name=name)(ids) for name in names))
        model.compile(kso.Adagrad(0.1, 0.5), "mse")
        return model

    old, new = model("user", "dropped"), model("added", "user")
    fit(old, np.arange(3, dtype="int32"), np.ones((3, 2), "float32"), 3)
    with pytest.raises(ValueError, match="allow_new=True"):
        kso.warm_start(model("user", "dropped", "added"), old)
    added, user = (new.get_layer(name).embeddings for name in ("added", "user"))
    before = snapshot(added)
    kso.warm_start(new, old, allow_new=True)
    assert_same(before, [added])
    assert_close(new.optimizer.state_of(added)["accumulator"], np.full((3, 2), 0.5))
    source = old.get_layer("user").embeddings
    state = [each.optimizer.state_of(v)["accumulator"] for each, v in ((old, source), (new, user))]
    assert_same(snapshot(source, state[0]), [user, state[1]])


def test_a_table_of_keys_grows_in_slices():
    old, new = (
        alone(DynamicEmbedding(capacity, 32), 2, optimizer=kso.Adagrad())
        for capacity in (500_000, 550_000)
    )
    keys = kso.keys(np.arange(0, 2**40, 2**24))
    vectors = array(old.layers[0](keys, training=True))
    kso.warm_start(new, old)  # whatever it compiles is no table's memory
    tracemalloc.start()
    kso.warm_start(new, old)
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < 0.25 * 550_000 * 32 * 4  # an eighth of the model with its state
    assert_close(ops.convert_to_numpy(new(keys)), vectors, 0)
