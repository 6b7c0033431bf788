"""Models whose tables are large enough for a checkpoint to hold a few of their rows."""

import h5py
import numpy as np

import keras_sparse_opt as kso
from helpers import array, assert_close, bag_data, bag_model

SIZE, WIDTH = 6001, 8
X, Y = bag_data(96, SIZE)
X[::2, 0] = np.arange(48) % 5  # some rows come again


def model_of(optimizer=None, is_attached=False, size=SIZE, seed=0, **layer):
    model = bag_model(size, WIDTH, seed, **layer)
    if optimizer:
        model.compile(optimizer, "mse")
    if is_attached:
        kso.attach(model)
    return model


def train(model, first, count=1):
    for start in 4 * np.arange(first, first + count) % len(X):
        model.train_on_batch(X[start : start + 4], Y[start : start + 4])


def state_of(model):
    optimizer = getattr(model, "optimizer", None)
    own = optimizer.variables if optimizer else []
    own = [each for each in own if not each.name.endswith(("_ids", "_cursor"))]
    return [array(each) for each in (*model.weights, *own)]


def assert_state(model, expected, tolerance=0):
    actual = state_of(model)
    assert len(actual) == len(expected)
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, tolerance)


def files_in(directory):
    return sorted(directory.glob("kso-*.h5"))


def rows_in_latest(directory, name="weights/0"):
    with h5py.File(files_in(directory)[-1]) as file:
        return len(file[name])


def is_whole(path):
    return "-on0-" in path.name
