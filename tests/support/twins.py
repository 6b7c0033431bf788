"""An attached model, and the same model under stock Keras on dense gradients."""

import keras

import keras_sparse_opt as kso
from helpers import bag_data, bag_model, densely
from keras_sparse_opt.core.keras_internals import stored_value

X, Y = bag_data()


def adamw(rate=0.1, **options):
    return keras.optimizers.AdamW(rate, weight_decay=0.2, epsilon=1e-3, **options)


def stock(optimizer=adamw, model=bag_model, **options):
    model = model()
    model.compile(densely(optimizer()), "mse", **options)
    return model


def attached(*args, **options):
    kso.attach(model := stock(*args, **options))
    return model


def twins(*args, **options):
    return attached(*args, **options), stock(*args, **options)


def is_lagging(model):
    """It looks without being seen, so that a test can tell that it had a stale row to find."""
    with model.optimizer._unguarded():
        return all(float(stored_value(lag.flag)) for lag in model.optimizer._lags() or [None])
