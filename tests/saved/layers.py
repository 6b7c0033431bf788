"""Records a release's models with each of its layers: a file, weights, a pickle and a chain.

Run it with the released commit first on the path, once for each backend:

    export PYTHONPATH=RELEASE:RELEASE/backends:tests/support:tests
    KERAS_BACKEND=jax python -P tests/saved/layers.py COMMIT

Each backend writes a third of the models. A folder that exists is never written again.
"""

import pickle
import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops

import keras_sparse_opt as kso
from helpers import BACKEND, array, bag_data, fit
from saved.release import BACKENDS, FOLDER, save_examples

IDS, Y = bag_data(24, 20)
LABELS = IDS[:, 0]


def _regression(layer, shape, *more):
    inputs = keras.Input(shape, dtype="int32")
    return keras.Sequential([inputs, layer, layers.Flatten(), *more, layers.Dense(1)]), "mse"


def _softmax(sampler, is_tied):
    table, ids, labels = (
        layers.Embedding(20, 4),
        *(keras.Input(s, dtype="int32") for s in [(3,), ()]),
    )
    head = kso.layers.SampledSoftmax(20, 5, table if is_tied else None, sampler, seed=1)
    return keras.Model([ids, labels], head(ops.mean(table(ids), axis=1), labels)), head.loss


def _collection():
    sizes = {"user": 20, "item": 20, "history": 20}
    return _regression(kso.layers.EmbeddingCollection(sizes, 4, shared=[["item", "history"]]), (3,))


def _normalised():
    (scaling := layers.Normalization()).adapt(np.arange(16.0).reshape(4, 4) / 50)
    return _regression(kso.layers.EmbeddingBag(20, 4), (3,), scaling)


MODELS = {
    "bag": _normalised,
    "collection": _collection,
    "integer_keys": lambda: _regression(kso.layers.DynamicEmbedding(40, 4, 2), (3, 2)),
    "digit_keys": lambda: _regression(kso.layers.DynamicEmbedding(40, 4, 1, "mean"), (3, 2)),
    "tied_counts": lambda: _softmax(np.arange(20) % 7, True),
    "in_batch": lambda: _softmax("in_batch", False),
}


def new_model(name):
    model, loss = MODELS[name]()
    model.compile(keras.optimizers.AdamW(0.1) if name == "collection" else kso.Adagrad(0.1), loss)
    kso.attach(model)
    return model


def data_for(name, **options):
    """`options` are for `kso.keys`."""
    if name.endswith("keys"):
        return kso.keys(IDS.astype(str) if name == "digit_keys" else IDS, **options), Y
    return ([IDS, LABELS], LABELS) if name in ("tied_counts", "in_batch") else (IDS, Y)


def state_of(model):
    return [array(each) for each in (*model.weights, *model.optimizer.variables)]


def _interrupt(epoch, logs):
    raise KeyboardInterrupt


def record(name, folder):
    folder.mkdir(parents=True)
    model, (x, y) = new_model(name), data_for(name)
    saving = kso.callbacks.Checkpoint(folder / "chain", 3, keep=1)
    try:  # after the sixth batch, and so the second save, of the first epoch
        stop = keras.callbacks.LambdaCallback(on_epoch_end=_interrupt)
        fit(model, x, y, epochs=2, callbacks=[saving, stop])
    except KeyboardInterrupt:
        saving.checkpoints.close(), (folder / "chain" / "kso-lock").unlink(missing_ok=True)
    model.save(folder / "model.keras"), model.save_weights(folder / "model.weights.h5")
    (folder / "model.pickle").write_bytes(pickle.dumps(model))
    np.savez(folder / "state.npz", *state_of(model))
    outputs = [model.predict_on_batch(x), fit(model, x, y).predict_on_batch(x)]
    np.savez(folder / "outputs.npz", *outputs)


if __name__ == "__main__":
    assert Path(kso.__file__).parents[1] != FOLDER.parents[1], "put the release first on the path"
    for name in list(MODELS)[BACKENDS.index(BACKEND) :: 3]:
        record(name, FOLDER / sys.argv[1] / f"{name}.{BACKEND}")
    if BACKEND == "jax":
        save_examples(FOLDER / sys.argv[1])
