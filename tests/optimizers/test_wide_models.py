"""A sparse multi-hot input into `Dense`."""

import importlib
import re
import warnings

import keras
import numpy as np
import pytest
import scipy.sparse
from keras import layers

import keras_sparse_opt as kso
from helpers import BACKEND, assert_same_weights, densely, fit, lines, plans

SIZE = 50_003
RANDOM = np.random.default_rng(0)
# Each example has three features, so that JAX compiles one step. The first feature is in all.
IDS = np.stack([np.full(8, 5), *RANDOM.integers([6, 10], [10, SIZE], (8, 2)).T], axis=1)
X = scipy.sparse.csr_matrix(
    (RANDOM.normal(size=24).astype("float32"), IDS.ravel(), np.arange(0, 25, 3)), (8, SIZE)
)
Y = RANDOM.normal(size=(8, 2)).astype("float32")


def dense(**options):
    initial = keras.initializers.RandomUniform(seed=1)
    return layers.Dense(2, kernel_initializer=initial, name="wide", **options)


def wide(optimizer, layer=(), **options):
    features = keras.Input((SIZE,), sparse=True)
    model = keras.Model(features, dense(**dict(layer))(features))
    model.compile(optimizer, "mse", **options)
    return model


class Subclassed(keras.Model):
    """Nothing but its gradient shows that its input is sparse."""

    def __init__(self, optimizer, **layer):
        super().__init__()
        self.wide = dense(**layer)
        self.wide.build((None, SIZE))
        self.built = True
        self.compile(optimizer, "mse")

    def call(self, features):
        return self.wide(features)


@pytest.mark.only("tensorflow", "jax")
def test_it_is_on_rows_and_equals_keras():
    model = fit(wide(kso.Adagrad(0.1, clipnorm=0.1)), X, Y)
    stock = wide(densely(keras.optimizers.Adagrad(0.1, clipnorm=0.1)))
    assert_same_weights(model, fit(stock, X, Y))
    assert lines(model.optimizer)[0].update == "rows"


@pytest.mark.only("jax")
def test_nothing_the_size_of_the_kernel_is_made():
    from jax.experimental.sparse import BCOO

    makes_a_table = importlib.import_module(f"on_{BACKEND}.allocations").makes_a_table
    batch = BCOO.from_scipy_sparse(X), Y
    assert not makes_a_table(wide(kso.Adagrad()), *batch)
    assert makes_a_table(wide(keras.optimizers.Adagrad()), *batch)


@pytest.mark.only("jax")
@pytest.mark.parametrize("layout", ["padded", "batched", "three axes", "negative", "transposed"])
def test_each_layout_of_a_sparse_product(layout):
    import jax
    from jax.experimental.sparse import BCOO

    from keras_sparse_opt_jax import capture

    values = np.array([[0, 2, 0, 3], [0, 0, 0, 0], [0, 5, 7, 0]], "float32")
    x = {
        "padded": BCOO((np.ones(3, "float32"), np.array([[0, 1], [3, 2], [1, 4]])), shape=(3, 4)),
        "negative": BCOO((np.ones(2, "float32"), np.array([[-1, 1], [0, -1]])), shape=(3, 4)),
        "batched": BCOO.fromdense(values, n_batch=1),
        "three axes": BCOO.fromdense(np.stack([values, values[::-1]]), n_batch=1),
        "transposed": BCOO.fromdense(values.T).T,
    }[layout]

    @jax.jit
    def both(kernel, x):
        gradient = jax.grad(lambda kernel: jax.numpy.sin(x @ kernel).sum())(kernel)
        (rows,) = capture.find_rows(gradient, "float32")
        return gradient, jax.ops.segment_sum(rows.values, rows.ids, 4, mode="drop")

    np.testing.assert_allclose(*both(RANDOM.normal(size=(4, 2)).astype("float32"), x), atol=1e-6)


def warning_of(model, x=X):
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit(model, x, Y)
    messages = [str(each.message) for each in caught if each.category is kso.DenseGradientWarning]
    assert len(messages) <= 1 and all("wide/kernel" in message for message in messages)
    return "".join(messages)


def test_a_regularizer_gets_the_line_that_replaces_it():
    message = warning_of(Subclassed(kso.Adagrad(), kernel_regularizer=keras.regularizers.L2(0.25)))
    model = Subclassed(eval(f"kso.Adagrad({re.search('`(tables=.*)`', message)[1]})"))
    model.optimizer.build(model.trainable_variables)
    assert [plan.l2 for plan in plans(model.optimizer)] == [0.25, None]


def test_any_other_dense_step_gets_a_way_out():
    assert "`lazy=True`" in warning_of(Subclassed(kso.Adam(lazy=False)))
    if BACKEND == "tensorflow":  # its eager steps are on rows
        model = wide(kso.Adagrad(), {"kernel_regularizer": "l1"}, run_eagerly=True)
        assert "L1 penalty" in warning_of(model)
    else:
        optimizer = kso.Adagrad()
        model = wide(optimizer, run_eagerly=True) if BACKEND == "jax" else Subclassed(optimizer)
        assert "Give the ids to a `kso.layers.EmbeddingBag`" in warning_of(model)
        assert "sparse input" in lines(optimizer)[0].reason


def test_a_dense_input_gets_no_warning():
    assert not warning_of(Subclassed(kso.Adagrad()), np.ones((8, SIZE), "float32"))
