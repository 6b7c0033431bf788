"""Records a tiny chain in format 1 on this backend. One that exists is never written again.

export PYTHONPATH=tests/support:tests
KERAS_BACKEND=jax python tests/saved/chains.py
"""

from pathlib import Path

import keras
import numpy as np

import keras_sparse_opt as kso
from helpers import BACKEND, array, bag_data
from keras_sparse_opt.checkpoints import writing
from keras_sparse_opt.deferred import history

FOLDER = Path(__file__).parent / "chains"
IDS, Y = bag_data(24, 40)


def new_model(is_compiled=True):
    """Its keys, a table whose steps are pending, counters and a wrapper."""
    table = kso.layers.DynamicEmbedding(1100, 4, combiner="mean", name="keys")
    model = keras.Sequential([keras.Input((3, 2), dtype="int32"), table, keras.layers.Dense(1)])
    if is_compiled:
        inner = kso.AdamW(0.1, 0.2, epsilon=1e-3, table_l2=0.01)
        model.compile(kso.LossScaleOptimizer(inner, 8.0, 2), "mse")
        kso.attach(model)
    return model


def train(model, first, last):
    for start in range(4 * first, 4 * last, 4):
        model.train_on_batch(kso.keys(IDS[start : start + 4]), Y[start : start + 4])


def results(model):
    return model.predict_on_batch(kso.keys(IDS)), array(model.layers[0].embeddings)[-50:]


if __name__ == "__main__":
    history.LENGTH, writing._MOST_BYTES = 256, 2  # or so small a chain would soon be folded
    (folder := FOLDER / BACKEND).mkdir(parents=True)
    checkpoints = kso.Checkpoints(run := new_model(), folder)
    for step in range(3):
        train(run, step, step + 1), checkpoints.save()
    saved = results(run)
    train(run, 3, 6)
    np.savez(folder / "expected.npz", *saved, *results(run))
    checkpoints.close(), (folder / "kso-lock").unlink(missing_ok=True)
