"""TensorBoard shows what `callbacks.Evict` adds to the logs."""

import keras
import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_sparse_opt as kso


def test_it_has_a_curve_for_each_figure_of_a_table(tmp_path):
    table = kso.layers.DynamicEmbedding(100, 1, name="items")
    model = keras.Sequential([keras.Input((2,), dtype="int32"), table])
    model.compile(kso.Adagrad(), "mse")
    callbacks = [keras.callbacks.TensorBoard(tmp_path), kso.callbacks.Evict(every=1, max_load=0.2)]
    model.fit(kso.keys(np.arange(40)), np.ones((40, 1)), callbacks=callbacks, verbose=0)
    tags = EventAccumulator(str(tmp_path / "train")).Reload().Tags()
    curves = {f"epoch_items/{name}" for name in ("load", "refusals", "evictions")}
    assert curves <= {*tags["tensors"], *tags["scalars"]}
