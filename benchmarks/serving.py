"""Predictions from int8 tables, beside the same model's from float32 ones."""

import tempfile
import warnings
from pathlib import Path

import keras

import keras_sparse_opt as kso
from benchmarks.ids import SHAPES, Shape, draw_ids
from benchmarks.timing import race, repeating, serve
from benchmarks.workloads import Fit, collected, pooled


def _uniform(optimizer: None, rows: int) -> Fit:
    stack = [keras.Input((8,), dtype="int32"), kso.layers.EmbeddingBag(rows, 32)]
    return Fit(keras.Sequential(stack), optimizer, 1024, lambda n: draw_ids(rows, (n, 8)))


def predictions() -> dict[str, float]:
    """Milliseconds of `predict_on_batch`, and bytes. Only the tables are quantized."""
    warnings.simplefilter("ignore")
    makers = {
        "short": lambda: _uniform(None, 10**6),
        "long": lambda: pooled(None, Shape(1, 10**6, 32, 2048, 64)),
        "stacked": lambda: collected(None, SHAPES[3]),
    }
    results = {}
    for name, make in makers.items():
        fits = {f"{name} float": make(), f"{name} int8": make()}
        fits[f"{name} int8"].model.quantize("int8", filters="embedding")
        runners = {
            key: repeating(fit.model.predict_on_batch, lambda fit=fit: fit.draw(fit.batch))
            for key, fit in fits.items()
        }
        results |= race(runners, rounds=12, steps=30)
        for key, fit in fits.items():
            with tempfile.TemporaryDirectory() as folder:
                fit.model.save(path := Path(folder) / "model.keras")
                results[f"{key} file"] = path.stat().st_size
            results[f"{key} memory"] = sum(each.numpy().nbytes for each in fit.model.weights)
    return results


if __name__ == "__main__":
    serve(globals())
