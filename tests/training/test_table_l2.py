"""`table_l2`: a row pays for the steps since it last did."""

import re

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_sparse_opt as kso
from catalog import VARIANTS, every_class, make
from helpers import (
    BACKEND,
    Probe,
    array,
    assert_close,
    assert_same_weights,
    bag_data,
    bag_model,
    densely,
    fit,
    lines,
    plans,
    rows,
    table,
)
from oracle import Oracle
from parity import SHAPES, check_against_oracle
from twins import is_pending

pytestmark = pytest.mark.shared_out

X, Y = bag_data()


def idle(optimizer, steps):
    """As if it had taken them. A plain `assign` would tell it that no row owes for them."""
    keras.Variable.assign(optimizer.iterations, int(optimizer.iterations.numpy()) + steps)


@pytest.mark.parametrize(
    ("index", "variant"), list(enumerate(list(VARIANTS)[:: 1 if BACKEND == "torch" else 5]))
)
def test_every_rule_equals_the_oracle_with_frozen_rows(index, variant, force):
    """The strength is one at which some elements would be flung and others not."""
    paths = ["fused", "native", "portable"]
    cases = [(path, lazy) for lazy in (True, False) for path in paths]
    for path, lazy in cases[index % 2 :: 2] if BACKEND == "torch" else [cases[index]]:
        force(path)
        optimizer = make(variant, lazy=lazy, table_l2=0.4, frozen_rows=[4])
        check_against_oracle(optimizer, path, SHAPES if BACKEND == "torch" else SHAPES[1:2])


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_other_dtypes(dtype, force, x64):
    force("fused")
    optimizer = make("Momentum", table_l2=0.4, frozen_rows=[4])
    check_against_oracle(optimizer, "fused", SHAPES[1:2], dtype, 1e-12 if "64" in dtype else 3e-5)


@pytest.mark.parametrize("variant", ["Adagrad", "AdamW"])
def test_rows_used_at_every_step_equal_keras_with_the_regularizer(variant):
    x = np.tile(np.arange(12, dtype="int32").reshape(4, 3), (6, 1))
    ours, stock = bag_model(12), bag_model(12, embeddings_regularizer=keras.regularizers.L2(0.3))
    ours.compile(make(variant, table_l2=0.3), "mse")
    stock.compile(densely(make(variant, keras.optimizers)), "mse")
    assert_same_weights(fit(ours, x, Y), fit(stock, x, Y))
    assert lines(ours.optimizer)[0].update == "rows"


@pytest.mark.parametrize("lazy", [True, False])
def test_by_hand(lazy):
    probe = Probe(kso.SGD(0.5, table_l2=0.01, lazy=lazy))
    assert_close(probe.step([1, 1], [0, 0]), [1, 0.99, 1, 1, 1])
    assert_close(probe.step([2, 2], [0, 1]), [1, 0.99, 0.48, 1, 1])
    assert_close(probe.step([1, 3], [0, 0]), [1, 0.99 * 0.98, 0.48, 0.97, 1])
    assert list(probe.state("last_charged")) == [0, 3, 2, 3, 0]


@pytest.mark.only("torch")
@every_class
def test_a_gap_of_a_million_steps_shrinks_a_row_and_stops_at_zero(variant):
    start = np.array([[1.0, -2.0, 0.01, -1e-4]])
    variable, optimizer = table(start), getattr(kso, variant)(0.1, lazy=True, table_l2=1e-4)
    optimizer.build([variable])
    idle(optimizer, 10**6)
    optimizer.apply([kso.RowGradient([0], np.zeros((1, 4), "float32"))])
    assert np.all((array(variable) / start >= 0) & (array(variable) / start < 1))


@pytest.mark.only("torch")
@pytest.mark.parametrize("variant", ["SGD", "KerasMomentum", "Momentum-nesterov"])
@given(gaps=st.lists(st.sampled_from([1, 10, 300, 3000, 10**4, 10**6]), min_size=1, max_size=6))
def test_no_run_of_gaps_carries_a_row_past_zero(variant, gaps):
    fast = {} if variant == "SGD" else {"momentum": 0.9}
    variable, optimizer = table([[1.0]]), make(variant, table_l2=1e-4, **fast)
    optimizer.build([variable])
    for gap in gaps:
        idle(optimizer, gap)
        optimizer.apply([rows([0], [0])])
    moving = array(optimizer.state_of(variable).get("momentum", 0.0))
    moving = moving - 0.125 * 0.9 * array(optimizer.state_of(variable).get("accumulator", 0.0))
    at_rest = array(variable) + moving * 0.9 / (1 - 0.9)
    assert -1e-6 <= at_rest.item() <= array(variable).item() < 1


def test_without_its_inertia_a_rule_is_flung():
    """The control for the test above."""

    class Undeclared(kso.KerasMomentum):
        def rule(self):
            return kso.Rule(super().rule().update, [kso.State("momentum")])

    variable, optimizer = table([[1.0]]), Undeclared(0.125, table_l2=1e-4)
    optimizer.build([variable])
    idle(optimizer, 10**4)
    for _ in range(10):
        optimizer.apply([rows([0], [0])])
    assert array(variable).item() < -0.5


@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize("form", ["rows", "dense", "rows, accumulated", "dense, accumulated"])
def test_only_the_rows_in_use_are_charged(form, lazy):
    random, steps = np.random.default_rng(0), 2 if "accumulated" in form else None
    arguments = {"learning_rate": 0.125, "momentum": 0.5, "table_l2": 0.1, "lazy": lazy}
    arguments["frozen_rows"] = [0]
    variable = table(random.normal(size=(6, 2)))
    optimizer = kso.SGD(**arguments, gradient_accumulation_steps=steps)
    oracle = Oracle("SGD", arguments, array(variable))
    for ids in np.array([[0, 1], [2, 3], [1, 4]]):
        values = random.normal(size=(2, 2)).astype("float32")
        for own in ([0], [1]) if steps else ([0, 1],):
            dense = np.zeros((6, 2), "float32")
            dense[ids[own]] = values[own]
            gradient = dense if "dense" in form else kso.RowGradient(ids[own], values[own])
            optimizer.apply([gradient], [variable])
        oracle.step(ids, values / (steps or 1))
    assert_close(variable, oracle.w)


@pytest.mark.parametrize("forced", ["fused", *["native"] * (BACKEND == "torch")])
def test_attaching_changes_nothing(forced, force, short_history):
    force(forced)
    options = {"lazy": False, "table_l2": 0.05, "frozen_rows": [0, 3, 18], "use_ema": True}
    models = bag_model(), bag_model()
    for model in models:
        model.compile(make("AdamW", beta_2=0.999, **options), "mse")
    kso.attach(models[0])
    for start in range(0, 24, 2):
        losses = [m.train_on_batch(X[start : start + 2], Y[start : start + 2]) for m in models]
        assert_close(*map(float, losses))
    assert is_pending(models[0])
    assert lines(models[0].optimizer)[0][1:3] == ("rows", forced)
    assert_same_weights(*(fit(model, X[:2], Y[:2], 2) for model in models))


def two_tables(**options):
    size = options.pop("size", 6)
    layers = [
        keras.layers.Embedding(size, 2, "ones", name=name, embeddings_regularizer=options.get(name))
        for name in ("users", "items")
    ]
    ids = keras.Input((), dtype="int32")
    rows = layers[0](ids) + layers[1](ids)
    return keras.Model(
        ids, keras.layers.Dense(1, kernel_initializer="zeros", name="users_head")(rows)
    )


def test_a_strength_for_each_table_and_a_later_change():
    model = two_tables()
    model.compile(kso.SGD(0.5, table_l2={"users": 0.1, "items": 0}), "mse")
    model.train_on_batch(np.array([1, 1]), np.zeros(2))
    assert [round(float(weights[1, 0]), 4) for weights in model.get_weights()[:2]] == [0.9, 1]
    with pytest.raises(TypeError):
        model.optimizer.table_l2["items"] = 0.2
    model.optimizer.table_l2 = 0.2
    model.train_on_batch(np.array([1, 1]), np.zeros(2))
    assert [round(float(weights[1, 0]), 4) for weights in model.get_weights()[:2]] == [0.72, 0.8]
    with pytest.raises(ValueError, match=r"before `build`.*strength of 0"):
        model.optimizer.table_l2 = {"users": 0.2}
    assert model.optimizer.table_l2 == 0.2


@pytest.mark.parametrize(
    ("users", "items", "expected"),
    [
        ("l2", "l2", [0.01, 0.01]),
        (keras.regularizers.L2(3e-5), keras.regularizers.L1L2(l2=0.5), [3e-5, 0.5]),
        (keras.regularizers.L2(3e-5), None, [3e-5, None]),
    ],
)
def test_the_warning_quotes_a_line_that_works(users, items, expected):
    model, x, y = two_tables(size=50_000, users=users, items=items), np.arange(2), np.zeros(2)
    model.compile(kso.SGD(), "mse")
    with pytest.warns(kso.DenseGradientWarning) as caught:
        model.train_on_batch(x, y)
    line = re.search("`(table_l2=.*)`", str(caught.pop(kso.DenseGradientWarning).message))[1]
    optimizer = eval(f"kso.SGD({line})")
    optimizer.build(two_tables().trainable_variables)
    assert [plan.l2 for plan in plans(optimizer)[:2]] == expected


def test_another_regularizer_gets_no_line():
    model = bag_model(embeddings_regularizer="l1")
    model.compile(kso.SGD(), "mse")
    assert "table_l2=" not in lines(fit(model, X[:4], Y[:4]).optimizer)[0].reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"table_l2": -1e-4}, "`table_l2` must be a finite number >= 0"),
        ({"table_l2": {"users": -1}}, r"`table_l2\['users'\]` must be a finite number >= 0"),
        ({"table_l2": {"(": 1}}, "regular expressions"),
        ({"table_l2": {"user": 1, "films": 1}}, r"users/embeddings.*Received: \['films'\]"),
        ({"table_l2": {"users_head": 1}}, r"Received: \['users_head'\].*`tables="),
        ({"table_l2": {"users": 1, "embeddings": 2}}, "at most one pattern"),
        ({"frozen_rows": {"films": [0]}}, r"Received: \['films'\]"),
        ({"frozen_rows": range(7)}, r"in \[0, 6\) for 'users/embeddings'.*row 6"),
        ({"frozen_rows": {"items": [0, 6]}}, r"in \[0, 6\) for 'items/embeddings'"),
        *[
            ({"frozen_rows": rows}, "`frozen_rows` must be a list of integers from 0 up")
            for rows in ([-1], range(-1, 2), [0.5], [True, False], [[0, 1]], "users")
        ],
    ],
    ids=str,
)
def test_a_bad_argument_makes_no_state(options, message):
    optimizer = kso.Adagrad()
    with pytest.raises(ValueError, match=message):
        optimizer = kso.Adagrad(**options)
        optimizer.build(two_tables().trainable_variables)
    assert not optimizer.built and len(optimizer.variables) == 2


def test_what_would_be_ignored_is_not():
    with pytest.raises(ValueError, match="must be a number"):
        kso.SGD(table_l2=keras.Variable(0.1))
    with pytest.raises(ValueError, match="on an inner optimizer"):
        kso.LossScaleOptimizer(kso.SGD()).table_l2 = 0.1
    with pytest.warns(UserWarning, match="Expected a table for `table_l2`"):
        kso.SGD(table_l2=0.1).build([table(name="kernel")])
    with pytest.raises(ValueError, match='must be per="element"'):
        kso.State("mean", per="row", inertia=0.5)


def test_a_run_that_gains_it_owes_nothing_for_the_past(tmp_path):
    model = bag_model()
    model.compile(kso.Adagrad(0.1), "mse")
    fit(model, X, Y).save_weights(tmp_path / "run.weights.h5")
    model.compile(kso.Adagrad(0.1, table_l2=0.1), "mse")
    with pytest.warns(UserWarning, match="last_charged"):
        model.load_weights(tmp_path / "run.weights.h5")
    model.optimizer.build(model.trainable_variables)
    assert_close(model.optimizer.state_of(model.weights[0])["last_charged"], 6.0)

    stock, variable = keras.optimizers.SGD(0.5), table()
    for _ in range(3):
        stock.apply([keras.ops.zeros((5, 1))], [variable])
    kso.from_keras(stock, table_l2=0.1, frozen_rows=0).apply([rows([0, 1], [0, 0])])
    assert_close(variable, [1, 0.9, 1, 1, 1])
