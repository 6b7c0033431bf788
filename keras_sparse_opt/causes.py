"""Why a step passes over a whole table, each with its way out."""

import inspect

import keras

REGULARIZER = (
    "it has a regularizer (`embeddings_regularizer`), which reads every row. Use "
    "`activity_regularizer` on the layer, or `weight_decay` on the optimizer, instead"
)
USED_WHOLE = (
    "its gradient doesn't come from look-ups alone. The usual causes are a tied output layer, "
    "LoRA, a look-up inside a compiled loop and a penalty on the whole table. Read the table only "
    "through `Embedding` or `keras.ops.take(table, ids, axis=0)`, and penalise with "
    "`activity_regularizer`"
)
CAST = (
    "a mixed-precision policy casts all of it in the forward pass. Build the layer as "
    '`Embedding(..., dtype="float32")`'
)
CONSTRAINT = (
    "its constraint is not known to act on each row alone. Use `NonNeg`, or `MaxNorm`, "
    "`MinMaxNorm` or `UnitNorm` with `axis=1`"
)
STOCK_LOSS_SCALE = (
    "Keras's own `LossScaleOptimizer` wraps the optimizer, as `compile` arranges under "
    "mixed_float16. Wrap it in `kso.LossScaleOptimizer` yourself, and build the layer as "
    '`Embedding(..., dtype="float32")`'
)
STOCK_MULTI = "Keras's own `MultiOptimizer` wraps the optimizer. Use `kso.MultiOptimizer`"
NO_SCALE_LOSS = (
    "the backward pass didn't start from `scale_loss`. Write "
    "`optimizer.scale_loss(loss).backward()`"
)
NOT_LAZY = "with `lazy=False`, its idle rows move too. `lazy=True` leaves them alone"

# These two need no warning: one was asked for, and the other ends by itself.
TURNED_OFF = "KERAS_SPARSE_OPT_PATH=dense turns capture off"
NOT_BUILT = "the optimizer wasn't built yet when `scale_loss` ran"


def stock_wrapper() -> str:
    """The cause for the stock wrapper that is calling the optimizer, if one is.

    An inner optimizer holds no reference to its wrapper, so only the call stack can tell.
    """
    found = ""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames[:1] else None
        if type(caller) is keras.optimizers.LossScaleOptimizer:
            return STOCK_LOSS_SCALE
        if type(caller) is keras.optimizers.MultiOptimizer:
            found = STOCK_MULTI
        frame = frame.f_back
    return found
