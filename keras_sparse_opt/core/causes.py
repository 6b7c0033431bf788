"""Why a step passes over a whole table, each with its way out."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Cause:
    """Something that makes a step slower than it could be.

    Attributes:
        message: Completes "because ...".
        way_out: What the user can do about it, if anything.
        warns: The tables that get a `DenseGradientWarning`. `summary()` tells of it either way.
    """

    message: str
    way_out: str = ""
    warns: Literal["none", "large", "all"] = "none"

    def __str__(self) -> str:
        return f"{self.message}. {self.way_out}" if self.way_out else self.message


USED_WHOLE = Cause(
    "its gradient doesn't come from look-ups alone. The usual causes are a tied output layer, "
    "LoRA, a look-up inside a compiled loop and a penalty on the whole table",
    "Read the table only through `Embedding` or `keras.ops.take(table, ids, axis=0)`. For an "
    "L2 penalty, give the optimizer `table_l2`. For an output layer, use "
    "`kso.layers.SampledSoftmax`",
    "large",
)
SPARSE_INPUT = Cause(
    "its product with a sparse input gives a dense gradient here",
    "Give the ids to a `kso.layers.EmbeddingBag`. On TensorFlow and JAX, a 2-D sparse input "
    "straight into `Dense` stays on rows too, on JAX if the step is compiled",
    "large",
)
CAST = Cause(
    "a mixed-precision policy casts all of it in the forward pass",
    'Call `kso.attach(model)`, or build the layer as `Embedding(..., dtype="float32")`',
    "large",
)
CONSTRAINT = Cause(
    "its constraint is not known to act on each row alone",
    "Use `NonNeg`, or `MaxNorm`, `MinMaxNorm` or `UnitNorm` with `axis=1`. If one of your own "
    "does act so, give it the attribute `row_wise = True`",
    "all",  # it also moves idle rows, which matters at any size
)
STOCK_LOSS_SCALE = Cause(
    "Keras's own `LossScaleOptimizer` wraps the optimizer, as `compile` arranges under "
    "mixed_float16",
    "Call `kso.attach(model)`, or wrap it in `kso.LossScaleOptimizer` and build the layer as "
    '`Embedding(..., dtype="float32")`',
    "large",
)
STOCK_MULTI = Cause(
    "Keras's own `MultiOptimizer` wraps the optimizer", "Use `kso.MultiOptimizer`", "large"
)
NO_SCALE_LOSS = Cause(
    "the backward pass didn't start from `scale_loss`",
    "Write `optimizer.scale_loss(loss).backward()`",
    "large",
)
VARYING_DECAY = Cause(
    "with `lazy=False` the state of its idle rows decays, and the decay may change at any step",
    "Give the decay as a plain number, which you may assign between steps, or use `lazy=True`",
    "large",
)

NOT_ATTACHED = Cause(
    "the rule moves its idle rows too",
    "For the same numbers at the cost of the batch, call `kso.attach(model)` after `compile`. For "
    "another algorithm, which leaves idle rows still, give the optimizer `lazy=True`",
    "large",
)
NO_TABLE = Cause(
    "the rule moves its idle rows too, and only a table's steps can be deferred",
    "Name it in `kso.attach(model, tables=[...])`, or use one of our optimizers with `lazy=True`, "
    "which leaves idle rows still",
    "large",
)
NOT_LOOKED_UP = Cause(
    "the rule moves its idle rows too, and it isn't among the weights of the model attached last",
    "Call `kso.attach` on the model that trains it",
    "large",
)
OUTSIDE_STEP = Cause(
    "idle steps can be deferred only in a step that the optimizer knows of from its start",
    "In a loop of your own, build the optimizer and wrap the step in `optimizer.training_step`",
    "large",
)
READ_IN_STEP = Cause(
    "the step uses it, or its state, other than by a look-up, so no step can be deferred",
    "Read it only through `Embedding`, or `keras.ops.take(table, ids, axis=0)` on the variable",
    "large",
)
WRONG_IDLE = Cause(
    "the rule's `idle` doesn't give what its `update` gives for zero gradients",
    "Mend it, or leave it out",
    "all",
)

# These need no warning: they were asked for, or they end by themselves.
AVERAGING = Cause(
    "`use_ema` averages every row at each step",
    "Call `kso.attach(model)` after `compile`, which defers that for a table with no constraint",
)
OVERWRITING = Cause("each step that `ema_overwrite_frequency` names writes every row")
ACCUMULATION = Cause(
    "each updating step of `gradient_accumulation_steps` passes over a variable that is no table",
    "Name it in `tables=[...]`",
)
SAT_OUT = Cause("it had no gradient, which moves the counter of each row on")
TURNED_OFF = Cause("KERAS_SPARSE_OPT_PATH=dense turns capture off")
SMALL = Cause("a pass over so small a table is quicker than deferring its steps")
FIRST_STEP = Cause("the optimizer wasn't built yet when the step began")
NOT_BUILT = Cause("the optimizer wasn't built yet when `scale_loss` ran")
PORTABLE = Cause("the portable path copies the table at each write")


def regularizer(replacement: str | None) -> Cause:
    """Returns the cause for a regularizer, with any arguments of ours that can replace it."""
    return Cause(
        "it has a regularizer, such as `embeddings_regularizer`, which reads every row",
        f"Remove it, and give the optimizer `{replacement}`"
        if replacement
        else "The optimizer's `table_l2` puts an L2 penalty on rows, and `kso.ProximalAdagrad` and "
        "`kso.Ftrl` have an L1 penalty of their own",
        "large",
    )


def not_deferrable(reason: str) -> Cause:
    return Cause(
        f"the rule moves its idle rows too, and that can't be deferred: {reason}",
        "`lazy=True` leaves them still",
        "large",
    )


def stock_inner(name: str) -> Cause:
    return Cause(
        f"Keras's `{name}` updates it, and `kso.attach` knows no equivalent of that",
        "Give the table one of our optimizers",
        "large",
    )


def from_error(message: str, error: Exception) -> Cause:
    first_line = str(error).strip().partition("\n")[0][:200]
    return Cause(f"{message} ({type(error).__name__}: {first_line})")


def private_api_changed(framework: str, version: str) -> Cause:
    return Cause(
        f"finding rows relies on a private API of {framework}, which has changed in "
        f"{framework} {version}",
        f"Upgrade keras_sparse_opt, or install an earlier {framework}",
        "large",
    )
