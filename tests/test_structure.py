"""A step allocates nothing table-sized, for each option that the docs say stays O(batch)."""

import gc
import importlib

import keras
import numpy as np
import psutil
import pytest

import keras_sparse_opt as kso
from catalog import CLASSES, make
from helpers import BACKEND, bag_data, bag_model, fit, lines

SIZE, WIDTH = 100_003, 8
X, Y = bag_data(4, SIZE)

# Each backend shows its allocations in its own way.
makes_a_table = importlib.import_module(f"on_{BACKEND}.allocations").makes_a_table


def multi(library=kso):
    rules = keras.optimizers.OptimizerMap(keras.optimizers.Adam())
    rules[".*embeddings"] = kso.Adagrad()
    return library.MultiOptimizer(rules)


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
    # On JAX's CPU backend a native bfloat16 scatter converts the table. The kernel is the default.
    is_exception = (BACKEND, option, path) == ("jax", "bfloat16", "native")
    assert makes_a_table(model, X, Y) == is_exception
    assert lines(model.optimizer)[0][1:3] == ("rows", path)


@pytest.mark.filterwarnings("ignore::keras_sparse_opt.DenseGradientWarning")
@pytest.mark.parametrize(
    ("optimizer", "layer"),
    [
        (keras.optimizers.Adagrad, {}),
        (lambda: kso.Adam(lazy=False), {}),
        (kso.Adagrad, {"embeddings_regularizer": "l2"}),
        (lambda: keras.optimizers.LossScaleOptimizer(kso.Adagrad()), {}),
        (kso.Adagrad, {"embeddings_constraint": keras.constraints.UnitNorm(axis=0)}),
    ],
    ids=["stock", "not lazy", "regularizer", "stock wrapper", "constraint"],
)
def test_a_whole_pass_is_seen(optimizer, layer):
    assert makes_a_table(model_with(optimizer(), **layer), X, Y)


@pytest.mark.filterwarnings("ignore::keras_sparse_opt.DenseGradientWarning")
def test_the_cases_that_depend_on_the_backend():
    assert makes_a_table(model_with(multi(keras.optimizers)), X, Y) == (BACKEND == "torch")
    model = model_with(kso.Adagrad(), dtype="mixed_bfloat16")
    assert makes_a_table(model, X, Y) == (BACKEND != "jax")


@pytest.mark.parametrize(
    "options", [{"use_ema": True}, {"gradient_accumulation_steps": 2}], ids=str
)
def test_averaging_and_the_updating_step_pass_over_the_table(options):
    assert makes_a_table(model_with(kso.Adagrad(**options)), X, Y)


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("name", dict.fromkeys([*CLASSES, *OPTIONS]))
def test_no_table_is_allocated_under_tensorflows_xla(name, policy):
    if name == "mixed_bfloat16":
        policy(name)
    optimizer = OPTIONS[name]() if name in OPTIONS else make(name)
    model = model_with(optimizer, {"jit_compile": True}, **LAYERS.get(name, {}))
    assert not makes_a_table(model, X, Y)
    assert lines(model.optimizer)[0][1:3] == ("rows", "native")


def test_a_long_run_grows_neither_state_nor_memory():
    model = model_with(kso.AddSign())
    x, y = bag_data(2000 * 32, SIZE)
    fit(model, x[: 200 * 32], y[: 200 * 32], 32)
    state, process, readings = (
        [line.state_bytes for line in lines(model.optimizer)],
        psutil.Process(),
        [],
    )

    def read(batch, logs):
        if batch in (300, 1999):
            gc.collect()
            readings.append([len(gc.get_objects()), process.memory_info().rss])

    fit(model, x, y, 32, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=read)])
    objects, memory = np.diff(readings, axis=0)[0]
    # Keeping one object a step, or a step's 3 KB of rows, would pass these.
    assert objects < 1000
    assert memory < 4e6
    assert [line.state_bytes for line in lines(model.optimizer)] == state
