"""Training runs that each distributed set-up must reproduce.

A set-up's script trains each scenario under its engine, stops halfway to save, load and
warm-start, and stores the weights and state of each replica. The test compares them with one
device's.
"""

import contextlib
import pickle
import sys
import warnings
from pathlib import Path

import keras
import numpy as np

import keras_sparse_opt as kso
from catalog import multi
from helpers import array, assert_close, bag_data, bag_model, densely, fit
from keras_sparse_opt.core import pooled
from twins import is_pending

SIZE, BATCH, SMALL_BATCH = 20, 8, pooled.SMALL_BATCH
X, Y = bag_data(6 * BATCH, SIZE)
HALVES = (slice(0, 3 * BATCH), slice(3 * BATCH, None))

PER_TABLE = {"table_l2": 0.05, "frozen_rows": [0, 3, 17]}

# Each gives the optimizer and the table's arguments.
SCENARIOS = {
    "attached": lambda: (
        kso.LossScaleOptimizer(
            kso.AdamW(0.1, 0.2, epsilon=1e-3, lazy=False, clipnorm=0.1, **PER_TABLE), 8.0
        ),
        {},
    ),
    "bags": lambda: (kso.Adam(0.1, epsilon=1e-3, lazy=False, clipnorm=0.1), {"pooled": True}),
    "row-wise, clipped": lambda: (
        kso.RowwiseAdam(0.1, global_clipnorm=0.1, weight_decay=0.1, frozen_rows=range(2)),
        {"embeddings_constraint": keras.constraints.MaxNorm(1.0, axis=1)},
    ),
    "counters, accumulated": lambda: (
        kso.RMSprop(0.1, lazy=False, gradient_accumulation_steps=2, use_ema=True, **PER_TABLE),
        {},
    ),
    "wrapped": lambda: (
        kso.LossScaleOptimizer(multi(kso.Adagrad(0.1, clipvalue=0.05)), 8.0, 2),
        {"pooled": "stacked"},
    ),
    "hybrid": lambda: (keras.optimizers.Adafactor(0.1, weight_decay=0.1, clipnorm=0.1), {}),
    "dense gradient": lambda: (kso.KerasMomentum(0.1), {"embeddings_regularizer": "l2"}),
}
ATTACHED = ("attached", "bags", "hybrid")


def compiled_model(name, size=SIZE):
    optimizer, layer = SCENARIOS[name]()
    model = bag_model(size, **layer)
    model.compile(optimizer, "mse")
    return model


def resumed(name, path):
    """Loads the run, and carries it into a larger table and back."""
    if name == "hybrid":  # Adafactor's state can't be carried
        return keras.saving.load_model(path)
    saved, larger = keras.saving.load_model(path), compiled_model(name, SIZE + 4)
    kso.warm_start(larger, saved)
    model = compiled_model(name)
    at_halfway(model)
    kso.warm_start(model, larger)
    return model


def prepared(name, model):
    pooled.SMALL_BATCH = 0 if name == "bags" else SMALL_BATCH
    if name in ATTACHED:
        kso.attach(model)
    return model


def at_halfway(model):
    """A new decay makes each replica bring its rows up to date."""
    if hasattr(model.optimizer, "rho"):
        model.optimizer.rho = 0.5


def everything(model):
    return [*model.weights, *model.optimizer.variables]


def on_one_device(name):
    model = compiled_model(name)
    if name == "hybrid":
        densely(model.optimizer)
    for half in HALVES:
        at_halfway(fit(model, X[half], Y[half], BATCH))
    return [array(variable) for variable in everything(model)]


def assert_reproduced(expected, replicas):
    """`replicas` holds, for each replica, its arrays."""
    assert {len(replica) for replica in replicas} == {len(expected)}
    for index, values in enumerate(expected):
        assert_close(np.asarray(replicas[0][index], "float64"), values, 5e-5)
        for replica in replicas[1:]:
            np.testing.assert_array_equal(replica[index], replicas[0][index])


# Steps on a 5 x 1 table of ones. Each gives the optimizer and both replicas' (ids, gradients).
STEPS = {
    "two replicas": lambda: (kso.Adagrad(0.1, 0.0), [([1], [3]), ([1, 2], [4, 2])]),
    "clipped after the sum": lambda: (kso.SGD(1.0, clipvalue=1.0), [([1], [3]), ([1], [-2])]),
    "overflow on one": lambda: (kso.LossScaleOptimizer(kso.SGD()), [([1], [3]), ([2], [np.inf])]),
}
# The table, then the optimizer's variables, worked out by hand.
BY_HAND = {
    "two replicas": [[1, 0.9, 0.9, 1, 1], 1, 0.1, [0, 49, 4, 0, 0]],
    "clipped after the sum": [[1, 0, 1, 1, 1], 1, 1.0],
    "overflow on one": [[1, 1, 1, 1, 1], 1, 0.0, 0, 2.0**14, 0, 0.01],  # one skipped step
}


def expected_update(name):
    """What `summary()` says of the table. The scenario with counters also has `use_ema`."""
    return "rows" if name in (*ATTACHED, "row-wise, clipped", "wrapped") else "dense"


def check_checkpoints(folder, step, scope=contextlib.nullcontext):
    """`step(model, x, y)` takes this process's share of a step. It leaves steps pending."""
    with scope():
        run, resumed = (bag_model(20_000, seed=seed) for seed in (0, 5))
        for model in (run, resumed):
            model.compile(kso.AdamW(0.1, 0.2), "mse"), kso.attach(model)
    checkpoints = kso.Checkpoints(run, folder / "run")
    for start in (0, BATCH):
        step(run, X[start : start + BATCH], Y[start : start + BATCH]), checkpoints.save()
    assert [path.name[:22] for path in sorted(folder.glob("run/*.h5"))] == [
        "kso-00000001-step1-on0",
        "kso-00000002-step2-on1",
    ]
    assert is_pending(run) and kso.Checkpoints(resumed, folder / "run").restore() == 2
    step(run, X[:BATCH], Y[:BATCH]), step(resumed, X[:BATCH], Y[:BATCH])
    for ours, theirs in zip(everything(resumed), everything(run), strict=True):
        assert_close(ours, array(theirs))


def on_keys():
    """A model of raw ids, and a batch for it."""
    initial = keras.initializers.Constant(0.5)
    table = kso.layers.DynamicEmbedding(63, 2, 2, "mean", embeddings_initializer=initial)
    model = keras.Sequential([keras.Input((3, 2), dtype="int32"), table])
    model.compile(kso.Adagrad(0.5), "mse")
    return model, kso.keys(X[: 2 * BATCH]), np.tile(Y[: 2 * BATCH], 2)


def run_setup(train):
    """Runs `train(setup, rank, ports, folder)` on the script's arguments, and stores its result."""
    setup, rank, ports, folder = sys.argv[1:]
    warnings.simplefilter("error", kso.DenseGradientWarning)
    results = train(setup, int(rank), ports.split(","), Path(folder))
    (Path(folder) / f"{rank}.pickle").write_bytes(pickle.dumps(results))
