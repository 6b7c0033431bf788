"""A long run grows no memory, a dropped model frees its tables, and a pass works in slices."""

import gc
import importlib
import weakref

import keras
import numpy as np
import psutil
import pytest

import keras_sparse_opt as kso
from helpers import BACKEND, assert_close, bag_data, bag_model, fit
from keras_sparse_opt.core.keras_internals import stored_value
from twins import X, Y, attached, compiled, is_pending, steps

peak_bytes = importlib.import_module(f"on_{BACKEND}.allocations").peak_bytes

pytestmark = pytest.mark.shared_out


@pytest.mark.parametrize(
    "leaks",
    [False, pytest.param(True, marks=pytest.mark.only("jax"))],
    ids=["as it is", "with a planted leak"],
)
def test_a_long_run_grows_no_memory(leaks):
    model = compiled(kso.AddSign, lambda: bag_model(100_003, 8))
    count, start, kept, readings = *((500, 100) if leaks else (1300, 200)), [], []
    x, y = bag_data(count * 32, 100_003)

    def read(batch, logs):
        if leaks:
            kept.extend([np.ones(8000)] for _ in range(3))
        if batch in (start, count - 1):
            gc.collect()
            readings.append([len(gc.get_objects()), psutil.Process().memory_info().rss])

    fit(model, x, y, 32, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=read)])
    objects, memory = np.diff(readings, axis=0)[0]
    # Keeping one object a step, or a step's 3 KB of rows, would pass these.
    assert (objects > 1000) == leaks
    assert leaks or memory < 4e6


@pytest.mark.parametrize(
    ("make", "pooled"), [(attached, False), (attached, True), (compiled, True)]
)
def test_a_dropped_model_frees_its_tables(make, pooled):
    model = make(kso.Adam, lambda: bag_model(pooled=pooled))
    fit(model, X[:8], Y[:8]).predict_on_batch(X[:4])
    model.train_on_batch(X[:4], Y[:4])
    variables = [model.weights[0], *model.optimizer.state_of(model.weights[0]).values()]
    references = [weakref.ref(each) for each in (*variables, *map(stored_value, variables))]
    del model, variables
    for _ in range(3):  # a framework may let go of an object's attributes a round late
        gc.collect()
    assert [reference() is None for reference in references] == [True] * 6


@pytest.mark.parametrize("path", ["fused", "native"], indirect=True)
def test_a_catch_up_takes_less_than_a_tenth_of_a_table(path):
    size, width = 100_000, 64
    model = attached(lambda: keras.optimizers.AdamW(0.1, 0.5), lambda: bag_model(size, width))
    last = model.get_weights()[0][-1]
    steps([model], 2)
    assert is_pending(model)
    assert peak_bytes(model.optimizer.catch_up) < 0.1 * size * width * 4
    assert not is_pending(model)
    assert_close(model.get_weights()[0][-1], last * 0.95**2)


def test_so_does_a_change_of_a_decay():
    variable = keras.Variable("ones", (100_000, 64), name="embeddings")
    optimizer = kso.RMSprop(rho=0.5, lazy=False)
    for row in (-1, 0):
        gradient = kso.RowGradient([row % 100_000], np.ones((1, 64), "float32"))
        optimizer.apply([gradient], [variable])
    if BACKEND != "jax":  # where the caller may hold the old array, so a new one is made
        assert peak_bytes(lambda: setattr(optimizer, "rho", 0.9)) < 0.1 * 100_000 * 64 * 4
    optimizer.rho = 0.9
    assert_close(optimizer.state_of(variable)["velocity"].numpy()[-1], 0.25)
