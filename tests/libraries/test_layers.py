"""`attach` on models that are made of keras-rs's and keras-hub's layers."""

import keras
import keras_hub
import keras_rs
import numpy as np
import pytest
from keras import layers, ops

import keras_sparse_opt as kso
from helpers import assert_same_weights, densely, fit, lines

RANDOM = np.random.default_rng(0)
USERS, ITEMS = (RANDOM.integers(size, size=48).astype("int32") for size in (30, 50))
HISTORIES = RANDOM.integers(50, size=(48, 4)).astype("int32")
X, Y = [USERS, ITEMS, HISTORIES], RANDOM.random((48, 1), "float32")


def inputs():
    return [keras.Input(shape, 8, dtype="int32") for shape in ((), (), (4,))]


class TwoTower(keras.Model):
    """It scores each user against the batch's items, and retrieves from the whole table."""

    def __init__(self):
        super().__init__()
        self.users, self.items = layers.Embedding(30, 8), keras_rs.layers.EmbedReduce(50, 8)
        self.retrieval = keras_rs.layers.BruteForceRetrieval(k=5, return_scores=False)
        self.remove_hits = keras_rs.layers.RemoveAccidentalHits()
        self(X)

    def call(self, ids):
        return self.users(ids[0]) + self.items(ids[2])

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        labels = ops.eye(ops.shape(y_pred)[0])
        logits = self.remove_hits(y_pred @ ops.transpose(self.items(x[1])), labels, x[1])
        return ops.mean(keras.losses.categorical_crossentropy(labels, logits, from_logits=True))


def dcn():
    users, items = (
        keras_rs.layers.TableConfig(name, size, 8, placement="default_device")
        for name, size in (("users", 30), ("items", 50))
    )
    features = {
        name: keras_rs.layers.FeatureConfig(name, table, shape, (8, 8))
        for name, table, shape in (("a", users, (8,)), ("b", items, (8,)), ("c", items, (8, 4)))
    }
    ids = inputs()
    found = keras_rs.layers.DistributedEmbedding(features)(dict(zip("abc", ids, strict=True)))
    first = layers.concatenate(list(found.values()))
    crossed = keras_rs.layers.FeatureCross()(first, keras_rs.layers.FeatureCross()(first))
    return keras.Model(ids, layers.Dense(1)(layers.Dense(8, "tanh")(crossed)))


def text():
    ids = inputs()
    tokens = keras_hub.layers.TokenAndPositionEmbedding(50, 4, 8)(ids[2])
    return keras.Model(ids, layers.Dense(1)(layers.Flatten()(tokens)))


def trained(make, is_attached):
    keras.utils.set_random_seed(0)
    model, optimizer = make(), keras.optimizers.Adam(0.01)
    model.compile(optimizer if is_attached else densely(optimizer), "mse")
    if is_attached:
        kso.attach(model)
    return fit(model, X, Y, 8, epochs=3)


@pytest.mark.filterwarnings("ignore:.*unbuilt state")
@pytest.mark.parametrize(
    ("make", "idle_rows"),
    # keras-hub takes a slice of its table of positions, which is as short as a sequence.
    [(TwoTower, ["deferred"] * 2), (dcn, ["deferred"] * 2), (text, ["deferred", "stepped"])],
)
def test_it_equals_stock_adam_on_rows(make, idle_rows):
    ours, theirs = trained(make, True), trained(make, False)
    tables = [line for line in lines(ours.optimizer) if line.name.endswith("embeddings")]
    assert [line.idle_rows for line in tables] == idle_rows and tables[0].update == "rows"
    assert_same_weights(ours, theirs, 1e-4)


def test_retrieval_reads_the_rows_of_the_dense_rule():
    def retrieved(model):
        model.train_on_batch([each[:8] for each in X], Y[:8])
        model.retrieval.update_candidates(model.items.embeddings)
        return ops.convert_to_numpy(model.retrieval(model(X)))

    np.testing.assert_array_equal(*(retrieved(trained(TwoTower, own)) for own in (True, False)))
