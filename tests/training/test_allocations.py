"""A step allocates nothing table-sized, for each option that the docs say stays O(batch)."""

import gc
import importlib

import keras
import numpy as np
import psutil
import pytest

import keras_sparse_opt as kso
from catalog import CLASSES, make, multi
from helpers import BACKEND, bag_data, bag_model, fit, lines

SIZE, WIDTH = 100_003, 8
X, Y = bag_data(4, SIZE)

# Each backend shows its allocations in its own way.
makes_a_table = importlib.import_module(f"on_{BACKEND}.allocations").makes_a_table


OPTIONS = {
    "Adagrad": kso.Adagrad,
    "Adam": kso.Adam,
    "AddSign": kso.AddSign,
    "clipvalue": lambda: kso.Adagrad(clipvalue=1.0),
    "clipnorm": lambda: kso.Adagrad(clipnorm=1.0),
    "global_clipnorm": lambda: kso.Adagrad(global_clipnorm=1.0),
    "weight_decay": lambda: kso.Adagrad(weight_decay=0.1),
    "loss_scale_factor": lambda: kso.Adagrad(loss_scale_factor=8.0),
    "LossScaleOptimizer": lambda: kso.LossScaleOptimizer(multi()),
    "MultiOptimizer": multi,
    "micro-step": lambda: kso.Adagrad(gradient_accumulation_steps=1000),
    "constraint": kso.Adagrad,
    "bfloat16": kso.RowwiseAdagrad,
    "mixed_bfloat16": kso.Adagrad,
}
LAYERS = {
    "constraint": {"embeddings_constraint": keras.constraints.UnitNorm(axis=1)},
    "bfloat16": {"dtype": "bfloat16"},
    "mixed_bfloat16": {"dtype": "float32"},
}


def model_with(optimizer, compile_options=(), **layer):
    model = bag_model(SIZE, WIDTH, **layer)
    model.compile(optimizer, "mse", **dict(compile_options))
    return model


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("path", ["native", "fused"], indirect=True)
def test_no_table_is_allocated(option, path, policy):
    if option == "mixed_bfloat16":
        policy(option)
    model = model_with(OPTIONS[option](), **LAYERS.get(option, {}))
    allocates = makes_a_table(model, X, Y)
    # An older XLA converts a whole bfloat16 table to scatter into it. The kernel is the default.
    assert not allocates or (BACKEND, option, path) == ("jax", "bfloat16", "native")
    assert lines(model.optimizer)[0][1:3] == ("dense" if allocates else "rows", path)


def test_a_whole_pass_is_seen():
    """The control. `test_costs.py` has each of our own cases that passes over the table."""
    assert makes_a_table(model_with(keras.optimizers.Adagrad()), X, Y)


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("name", dict.fromkeys([*CLASSES, *OPTIONS]))
def test_no_table_is_allocated_under_tensorflows_xla(name, policy):
    if name == "mixed_bfloat16":
        policy(name)
    optimizer = OPTIONS[name]() if name in OPTIONS else make(name)
    model = model_with(optimizer, {"jit_compile": True}, **LAYERS.get(name, {}))
    assert not makes_a_table(model, X, Y)
    assert lines(model.optimizer)[0][1:3] == ("rows", "native")


@pytest.mark.parametrize(
    "leaks",
    [False, pytest.param(True, marks=pytest.mark.only("jax"))],
    ids=["as it is", "with a planted leak"],
)
def test_a_long_run_grows_no_memory(leaks):
    model = model_with(kso.AddSign())
    steps, start, kept, readings = *((600, 100) if leaks else (2000, 300)), [], []
    x, y = bag_data(steps * 32, SIZE)
    fit(model, x[: 200 * 32], y[: 200 * 32], 32)

    def read(batch, logs):
        if leaks:
            kept.extend([np.ones(8000)] for _ in range(3))
        if batch in (start, steps - 1):
            gc.collect()
            readings.append([len(gc.get_objects()), psutil.Process().memory_info().rss])

    fit(model, x, y, 32, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=read)])
    objects, memory = np.diff(readings, axis=0)[0]
    # Keeping one object a step, or a step's 3 KB of rows, would pass these.
    assert (objects > 1000) == leaks
    assert leaks or memory < 4e6


def test_the_bytes_in_the_summary_are_those_that_are_held():
    model = model_with(kso.AddSign(use_ema=True, gradient_accumulation_steps=2), dtype="float16")
    optimizer = fit(model, X, Y).optimizer
    held = sum(v.numpy().nbytes for v in optimizer.variables if v.shape[:1] == (SIZE,))
    assert lines(optimizer)[0].state_bytes == held > 3 * 4 * SIZE * WIDTH
