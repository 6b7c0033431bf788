"""The one line that makes torch's data-parallel training exchange rows."""

import keras

from keras_sparse_opt.parts.interface import RowOptimizer, parts_of
from keras_sparse_opt.runtime import backend


def exchange_rows(model: keras.Model) -> None:
    """Makes torch's replicas exchange the rows that they looked up, and not whole tables.

    Call it on every rank, after `compile` and before the first `fit`, `evaluate` or `predict`. It
    takes the model's tables out of `DistributedDataParallel`'s hands, and gives all ranks the
    first rank's values. In a single process it does nothing, nor on TensorFlow and JAX, which
    exchange rows by themselves.

    Args:
        model: A built model, compiled with one of our optimizers.
    """
    optimizer = getattr(model, "optimizer", None)
    if not isinstance(optimizer, RowOptimizer) or not model.built:
        raise ValueError(
            "Expected a built model that is compiled with an optimizer from keras_sparse_opt. "
            f"Received: built={model.built}, optimizer={optimizer!r}. Call `model.build` and "
            "`model.compile` first."
        )
    optimizer.build(model.trainable_variables)
    states = [s for each in parts_of(optimizer).stepper.updaters() for s in each.states.values()]
    backend.current().replicas.exchange_rows(model, [s.variable for s in states if s.plan.is_table])
