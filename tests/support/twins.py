"""An attached model, and the same model under stock Keras on dense gradients."""

import keras
import numpy as np

import keras_sparse_opt as kso
from helpers import BACKEND, bag_data, bag_model, densely
from keras_sparse_opt.core.keras_internals import stored_value
from keras_sparse_opt.optimizers.interface import deferred_tables_in

X, Y = bag_data()


def adamw(rate=0.1, **options):
    return keras.optimizers.AdamW(rate, weight_decay=0.2, epsilon=1e-3, **options)


def compiled(optimizer=adamw, model=bag_model, **options):
    model = model()
    model.compile(optimizer(), "mse", **options)
    return model


def stock(*args, **options):
    densely((model := compiled(*args, **options)).optimizer)
    model.run_eagerly |= BACKEND == "tensorflow"
    return model


def attached(*args, **options):
    kso.attach(model := compiled(*args, **options))
    return model


def twins(*args, **options):
    return attached(*args, **options), stock(*args, **options)


def is_pending(model):
    """It looks without being seen, so that a test can tell that it had a stale row to find."""
    tables = deferred_tables_in(model.optimizer)
    return bool(tables) and all(float(stored_value(table.flag) + 0) for table in tables)


def steps(models, count=3, first=0):
    """Each model takes the same small batches, outside `fit`, so that steps stay pending."""
    for model in models:
        for start in 2 * np.arange(first, first + count) % len(X):
            model.train_on_batch(X[start : start + 2], Y[start : start + 2])
