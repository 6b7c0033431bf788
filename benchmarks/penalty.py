"""Held-out error of a matrix factorisation, with each form of the L2 penalty."""

import warnings
from collections.abc import Callable
from typing import Any

import keras

import keras_sparse_opt as kso
from benchmarks.timing import serve
from tutorials import movielens

STRENGTH = 5e-5
# By the size of the batch: the epochs, and Adam's rate.
EPOCHS, ADAM = {128: 6, 4096: 20}, {128: 0.002, 4096: 0.005}

# Each takes the size of the batch, and the optimizer's options.
RULES: dict[str, Callable[..., keras.Optimizer]] = {
    "`Adagrad`": lambda batch, **options: kso.Adagrad(0.05, 1e-5, **options),
    "`SGD`": lambda batch, **options: kso.SGD(batch * 0.01, **options),
    "`Adam`": lambda batch, **options: kso.Adam(ADAM[batch], **options),
    "`LazyAdam`": lambda batch, **options: kso.LazyAdam(ADAM[batch], **options),
    "The same, at half the rate": lambda batch, **options: kso.LazyAdam(ADAM[batch] / 2, **options),
}


def errors(batch: int) -> dict[str, float]:
    warnings.simplefilter("ignore", kso.DenseGradientWarning)
    data = movielens.load_pairs()

    def rmse(optimizer: keras.Optimizer, **layer: Any) -> float:
        model = movielens.factorisation(*data.sizes, **layer)
        model.compile(optimizer, "mse", steps_per_execution=32)
        model.fit(data.x, data.y, batch, EPOCHS[batch], shuffle=False, verbose=0)
        return data.rmse(model)

    results, whole = {}, keras.regularizers.L2(STRENGTH)
    for name, make in RULES.items():
        results[f"{name}|none"] = rmse(make(batch))
        results[f"{name}|whole"] = rmse(make(batch), embeddings_regularizer=whole)
        results[f"{name}|rows"] = rmse(make(batch, table_l2=STRENGTH))
    return results


if __name__ == "__main__":
    serve(globals())
