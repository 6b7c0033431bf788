"""Look-ups inside Keras's function transforms, which trace them again or copy their ops."""

import functools

import keras
import pytest
from keras import layers, ops

import keras_sparse_opt as kso
from helpers import array, assert_close, bag_data, densely, fit
from twins import adamw

X, Y = bag_data()

pytestmark = pytest.mark.shared_out


def _plainly(table, ids):
    return table(ids)


TRANSFORMS = {
    "RematScope": _plainly,
    "remat": lambda table, ids: keras.remat(lambda ids: table(ids))(ids),
    "vectorized_map": lambda table, ids: ops.vectorized_map(lambda one: table(one[None])[0], ids),
}


class Model(keras.Model):
    def __init__(self, kind, transform, mask_zero):
        super().__init__()
        initial = keras.initializers.RandomUniform(-1, 1, 1)
        with keras.RematScope("full" if transform == "RematScope" else None):
            self.table = kind(20, 4, embeddings_initializer=initial, mask_zero=mask_zero)
        self.table.build()
        self.transform, self.head = transform, layers.Dense(1, kernel_initializer=initial)
        self(X)

    def call(self, ids):
        return self.head(TRANSFORMS.get(self.transform, _plainly)(self.table, ids))


class Mean(layers.Layer):
    """The stock layer, and the mean of the rows that aren't masked."""

    def __init__(self, *args, mask_zero, **kwargs):
        super().__init__()
        self.rows, self.lowest = layers.Embedding(*args, **kwargs), int(mask_zero)

    def build(self, _=None):
        self.rows.build()

    def call(self, ids):
        counts = ops.cast(ids >= self.lowest, "float32")[..., None]
        return ops.sum(self.rows(ids) * counts, axis=1) / ops.sum(counts, axis=1)


def results_of(model):
    fit(model, X, Y)
    return [model.predict(X, verbose=0), *map(array, model.weights)]


@functools.cache
def stock_results(mask_zero):
    model = Model(Mean, None, mask_zero)
    model.compile(densely(adamw()), "mse")
    return results_of(model)


@pytest.mark.filterwarnings("ignore::keras_sparse_opt.DenseGradientWarning")
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    ("kind", "attached", "mask_zero"),
    [
        (Mean, True, False),
        (kso.layers.EmbeddingBag, True, True),
        (kso.layers.EmbeddingBag, False, False),
    ],
    ids=["Embedding, attached", "masked bag, attached", "bag"],
)
def test_it_equals_keras_without_the_transform(transform, kind, attached, mask_zero):
    model = Model(kind, transform, mask_zero)
    model.compile(kso.from_keras(adamw(), lazy=False), "mse")
    if attached:
        kso.attach(model)
    for ours, theirs in zip(results_of(model), stock_results(mask_zero), strict=True):
        assert_close(ours, theirs, 1e-4)
