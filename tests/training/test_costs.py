"""For each row of docs/costs.md, the page, `summary()` and the measured allocations agree."""

import importlib

import keras
import numpy as np
import pytest
from keras import constraints, layers, ops

import keras_sparse_opt as kso
from catalog import multi
from helpers import (
    BACKEND,
    DEVICE,
    ROOT,
    assert_same_weights,
    bag_data,
    bag_model,
    densely,
    fit,
    lines,
    quick_compiler,
)
from keras_sparse_opt.training.accumulation import Accumulator

pytestmark = pytest.mark.filterwarnings("ignore::keras_sparse_opt.DenseGradientWarning")

SIZE, WIDTH = 100_006, 8
X, Y = bag_data(4, SIZE)

makes_a_table = importlib.import_module(f"on_{BACKEND}.allocations").makes_a_table


@pytest.fixture(autouse=True)
def small_history(monkeypatch):
    """The real one has about as many bytes as these tables have rows."""
    monkeypatch.setattr("keras_sparse_opt.deferred.history.LENGTH", 512)


@pytest.fixture(autouse=True)
def no_lost_log(monkeypatch):
    """XLA's program would show the pass for one. test_accumulation.py shows when that runs."""
    ways = Accumulator.ways_to_update
    monkeypatch.setattr(Accumulator, "ways_to_update", lambda *arguments: ways(*arguments)[:1])


def documented():
    """The page's cell for this backend, by case."""
    text = (ROOT / "docs" / "costs.md").read_text()
    header, _, *body = [
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in text.splitlines()
        if line.startswith("|")
    ]
    column = [name.lower() for name in header].index(BACKEND)
    return {row[0]: row[column] for row in body}


def compiled(model, optimizer=None, loss="mse", **options):
    model.compile(optimizer or kso.Adagrad(), loss, **options)
    return model


def bags(optimizer=None, **layer):
    return compiled(bag_model(SIZE, WIDTH, **layer), optimizer)


def on_ids(function, optimizer=None, layer=layers.Embedding, **options):
    ids = keras.Input((3,), dtype="int32")
    table = layer(SIZE, WIDTH, keras.initializers.RandomUniform(seed=1))
    return compiled(keras.Model(ids, function(table, ids)), optimizer, **options)


def attached(model):
    kso.attach(model)
    return model


def read_twice(read):
    class Twice(keras.Layer):
        def __init__(self, *arguments):
            super().__init__()
            self.table = layers.Embedding(*arguments)

        def call(self, ids):
            return self.table(ids) + read(self.table.embeddings, ids + 1)

    return on_ids(lambda twice, ids: pooled(twice(ids)), kso.Adam(lazy=False), Twice)


def pooled(rows):
    return ops.sum(rows, axis=(1, 2))[:, None]


def linear_loss(optimizer=None, **options):
    return on_ids(
        lambda t, ids: pooled(t(ids)), optimizer, loss=lambda y, p: ops.mean(p), **options
    )


def a_head_for_a_metric(optimizer=None, **options):
    def heads(table, ids):
        return pooled(table(ids)), table(ids + 1)

    def loss(y, heads):
        return ops.mean(ops.subtract(heads[0], y) ** 2)

    class Heads(keras.Model):
        def compute_loss(self, x, y, y_pred, *args, **kwargs):
            return loss(y, y_pred)

        def compute_metrics(self, x, y, y_pred, *args, **kwargs):
            return {"extra": ops.stop_gradient(ops.sum(y_pred[1]))}

    ids = keras.Input((3,), dtype="int32")
    table = layers.Embedding(SIZE, WIDTH, keras.initializers.RandomUniform(seed=1))
    return compiled(Heads(ids, heads(table, ids)), optimizer, None, **options)


def mixed():
    keras.config.set_dtype_policy("mixed_bfloat16")
    return bags(dtype="float32")


class Halved(constraints.Constraint):
    row_wise = True

    def __call__(self, rows):
        return rows / 2


def hooked():
    model = bags()
    model.weights[0].value.register_hook(lambda gradient: gradient)
    return model


def tied():
    def logits(table, ids):
        return ops.sum(table(ops.sum(table(ids), axis=1), reverse=True), axis=1, keepdims=True)

    def layer(size, width, initializer):
        return layers.ReversibleEmbedding(size, width, embeddings_initializer=initializer)

    return on_ids(logits, layer=layer)


CASES = {
    "`Embedding` or `keras.ops.take`, lazy": [bags],
    "[`EmbeddingBag`](bags.md) or [`EmbeddingCollection`](many-tables.md), lazy or attached": [
        lambda: attached(bags(kso.Adam(), pooled="stacked")),
        lambda: bags(pooled=True, dtype="mixed_bfloat16"),
        lambda: attached(bags(kso.Adam(lazy=False), pooled=True)),
    ],
    "`lazy=False`, [where idle weights stay still](semantics.md#idle-rows)": [
        lambda: bags(kso.RMSprop(lazy=False))
    ],
    "The same, with a decay that is a variable or a schedule": [
        lambda: bags(kso.RMSprop(rho=keras.Variable(0.9), lazy=False))
    ],
    "`lazy=False` otherwise, as `Adam` has by default": [lambda: bags(kso.Adam())],
    "`lazy=False` or `use_ema`, [attached](attach.md#what-can-be-deferred)": [
        lambda: attached(bags(kso.AdamW(lazy=False, use_ema=True, clipnorm=1.0), dtype="bfloat16")),
        lambda: attached(linear_loss(kso.LossScaleOptimizer(kso.Adam(lazy=False)))),
    ],
    "The same, in a subclass of `Embedding` or a layer of one's own": [
        lambda: attached(read_twice(lambda table, ids: ops.take(table, ids, axis=0)))
    ],
    "The same, with a constraint, or with both `use_ema` and accumulation": [
        lambda: attached(bags(kso.Adam(), embeddings_constraint=constraints.NonNeg())),
        lambda: attached(bags(kso.Adam(use_ema=True, gradient_accumulation_steps=2))),
    ],
    "The same, with another read of the table in the step": [
        lambda: attached(read_twice(lambda table, ids: ops.take(table.value, ids, axis=0)))
    ],
    "Clipping, `loss_scale_factor`, lazy weight decay": [
        lambda: bags(kso.Adagrad(global_clipnorm=1.0, loss_scale_factor=8.0, weight_decay=0.1))
    ],
    "[`table_l2` and `frozen_rows`](tables.md)": [
        lambda: bags(kso.Adagrad(table_l2=0.1, frozen_rows=[0, 5, SIZE - 1], clipnorm=1.0)),
        lambda: attached(bags(kso.AdamW(lazy=False, table_l2=0.1, frozen_rows=range(SIZE // 2)))),
    ],
    "A constraint on each row": [
        lambda: bags(embeddings_constraint=constraints.UnitNorm(axis=1)),
        lambda: bags(kso.Adagrad(frozen_rows=[0]), embeddings_constraint=Halved()),
    ],
    "Any other constraint": [lambda: bags(embeddings_constraint=constraints.UnitNorm(axis=0))],
    "[Accumulation](options.md#accumulation), lazy or attached": [
        lambda: bags(kso.Adagrad(gradient_accumulation_steps=2, clipnorm=1.0)),
        lambda: attached(bags(kso.Adam(gradient_accumulation_steps=2))),
    ],
    "`use_ema`": [lambda: bags(kso.Adagrad(use_ema=True))],
    "`kso.LossScaleOptimizer`, `kso.MultiOptimizer`": [
        lambda: bags(kso.LossScaleOptimizer(multi()))
    ],
    "Keras's `LossScaleOptimizer`": [
        lambda: bags(keras.optimizers.LossScaleOptimizer(kso.Adagrad()))
    ],
    "Keras's `MultiOptimizer`": [lambda: bags(multi(library=keras.optimizers))],
    "Mixed precision, float32 table": [mixed],
    "A table that its own mixed policy casts": [lambda: bags(dtype="mixed_bfloat16")],
    "A 16-bit table": [lambda: bags(dtype="bfloat16"), lambda: bags(dtype="float16")],
    "`embeddings_regularizer`": [lambda: bags(embeddings_regularizer="l2")],
    "A tied output layer": [tied],
    "A look-up that feeds only a metric or a linear loss": [
        linear_loss,
        a_head_for_a_metric,
        lambda: linear_loss(kso.LossScaleOptimizer(kso.LazyAdam())),
    ],
    "A hook on the table's gradient": [hooked],
    "`jit_compile=True` and a table that its policy casts, attached": [
        lambda: attached(
            compiled(bag_model(SIZE, WIDTH, dtype="mixed_bfloat16"), "adam", jit_compile=True)
        )
    ],
    "`run_eagerly=True`": [lambda: compiled(bag_model(SIZE, WIDTH), run_eagerly=True)],
    "`jit_compile=True`": [lambda: compiled(bag_model(SIZE, WIDTH), jit_compile=True)],
}


def first_line(optimizer):
    while not hasattr(optimizer, "summary"):  # one of Keras's wrappers
        optimizer = getattr(optimizer, "inner_optimizer", None) or optimizer.optimizers[0]
    return lines(optimizer)[0]


def assert_costs(model, expected):
    with quick_compiler(model.jit_compile):
        measured = "table" if makes_a_table(model, X, Y) else "rows"
    line = first_line(model.optimizer)
    assert measured == (expected or measured)
    assert line.update == {"table": "dense", "rows": "rows"}[measured]
    assert line.reason or measured == "rows"


def test_a_whole_pass_is_seen():
    assert makes_a_table(bags(keras.optimizers.Adagrad()), X, Y)


def test_every_row_has_a_case():
    assert list(documented()) == list(CASES)


def marked(case):
    is_heavy = BACKEND == "torch" and "jit_compile" in case
    return pytest.param(case, marks=[pytest.mark.heavy] * is_heavy)


@pytest.mark.parametrize("case", [marked(c) for c, cell in documented().items() if cell != "-"])
def test_a_row(case, policy):
    if (DEVICE, BACKEND) == ("gpu", "torch") and "another read" in case:
        pytest.skip("the GPU kernel's pass allocates nothing to measure")
    for make in CASES[case]:
        assert_costs(make(), documented()[case])


WITHOUT_THE_KERNEL = {
    "counters": lambda: bags(kso.AddSign(clipvalue=1.0, table_l2=0.1, frozen_rows=[1, 2, 5])),
    "options": lambda: bags(kso.LazyAdam(clipnorm=1.0, loss_scale_factor=8.0, weight_decay=0.1)),
    "wrappers": lambda: bags(kso.LossScaleOptimizer(multi(kso.Adagrad(global_clipnorm=1.0)))),
    "accumulation": lambda: bags(kso.Adagrad(gradient_accumulation_steps=2)),
    "row-wise, 16 bits, constrained": lambda: bags(
        kso.RowwiseAdagrad(), dtype="float16", embeddings_constraint=constraints.UnitNorm(axis=1)
    ),
}


@pytest.mark.shared_out
@pytest.mark.parametrize("xla", [False, True] if BACKEND == "tensorflow" else [None])
@pytest.mark.parametrize("case", WITHOUT_THE_KERNEL)
def test_rows_without_the_kernel(case, xla, force):
    force("native")
    model = WITHOUT_THE_KERNEL[case]()
    model.jit_compile = model.jit_compile if xla is None else xla
    assert_costs(model, "rows")
    assert first_line(model.optimizer).path == "native"


@pytest.mark.parametrize("make", [linear_loss, a_head_for_a_metric])
def test_a_lookup_that_no_gradient_needs_without_the_kernel(make, force):
    force("native")
    assert_costs(make(), "rows")
    if BACKEND == "tensorflow":
        assert_costs(make(jit_compile=True), "rows")
    stock = make(densely(keras.optimizers.Adagrad()))
    assert_same_weights(fit(make(), X, Y), fit(stock, X, Y))


@pytest.mark.parametrize("make", [linear_loss, a_head_for_a_metric])
def test_deferred_steps_without_the_kernel(make, force):
    force("native")
    model = make(kso.RowwiseAdam(lazy=False), jit_compile=BACKEND != "torch")
    assert_costs(attached(model), "rows")


@pytest.mark.only("jax")
def test_a_table_that_only_a_metric_uses():
    assert_costs(on_ids(lambda table, ids: ops.stop_gradient(pooled(table(ids)))), "rows")


@pytest.mark.cpu
def test_a_lookup_of_exactly_one_id():
    """Whether JAX copies the table depends on the version of XLA, so `summary()` says it may."""
    model = on_ids(lambda t, ids: ops.broadcast_to(layers.Dense(1)(t(ids[:1, 0])), (4, 1)))
    if BACKEND == "jax":
        assert "exactly one id" in lines(fit(model, X, Y).optimizer)[0].reason
        assert lines(model.optimizer)[0].update == "dense"
    else:
        assert_costs(model, "rows")


def test_a_bfloat16_table_with_a_constraint():
    """What it costs on JAX depends on the version of XLA."""
    model = bags(dtype="bfloat16", embeddings_constraint=constraints.NonNeg())
    assert_costs(model, None if BACKEND == "jax" else "rows")


@pytest.mark.only("tensorflow", "torch")
def test_the_portable_path(force):
    force("portable")
    assert_costs(bags(), "table")


@pytest.mark.only("jax", "torch")
def test_a_step_that_returns_a_new_table():
    variable, optimizer = keras.Variable("ones", (SIZE, WIDTH)), kso.SGD()
    optimizer.build([variable])
    gradient = kso.RowGradient([1], np.ones((1, WIDTH), "float32"))
    state = [each.value for each in optimizer.variables]
    (new,), _ = optimizer.stateless_apply(state, [gradient], [variable.value])
    assert float(new[1, 0].item()) < 1 == variable.numpy()[1, 0]
    assert lines(optimizer)[0].update == "dense"
    assert "cop" in lines(optimizer)[0].reason


def test_counters_that_sit_a_step_out():
    variables = [keras.Variable("ones", (5, 1), name="embeddings") for _ in range(2)]
    optimizer, gradient = kso.AddSign(), kso.RowGradient([1], [[1.0]])
    optimizer.apply([gradient, gradient], variables)
    optimizer.apply([gradient], variables[:1])
    assert [line.update for line in lines(optimizer)] == ["rows", "dense"]


def test_the_bytes_in_the_summary_are_those_that_are_held():
    model = bags(kso.AddSign(use_ema=True, gradient_accumulation_steps=2), dtype="float16")
    model.optimizer.build(model.trainable_variables)
    held = sum(v.numpy().nbytes for v in model.optimizer.variables if v.shape[:1] == (SIZE,))
    assert lines(model.optimizer)[0].state_bytes == held > 3 * 4 * SIZE * WIDTH
