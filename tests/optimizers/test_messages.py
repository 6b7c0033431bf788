"""Errors, warnings and `summary()`."""

import warnings

import keras
import numpy as np
import pytest

import keras_sparse_opt as kso
from helpers import (
    BACKEND,
    array,
    assert_close,
    assert_same,
    bag_data,
    bag_model,
    fit,
    lines,
    rows,
    snapshot,
    table,
)


@pytest.mark.parametrize(
    ("cls", "arguments"),
    [
        (kso.Adagrad, {"learning_rate": [0.1, 0.2]}),
        (kso.Adagrad, {"learning_rate": -1.0}),
        (kso.Adagrad, {"initial_accumulator_value": -0.1}),
        (kso.Adagrad, {"epsilon": float("nan")}),
        (kso.Adagrad, {"lazy": "no"}),
        (kso.Adagrad, {"tables": "items"}),
        (kso.Adagrad, {"tables": ["("]}),
        (kso.Adagrad, {"clipnorm": -1.0}),
        (kso.Adagrad, {"seed": 0.5}),
        *[(kso.SGD, {"loss_scale_factor": value}) for value in (0, -1, float("inf"))],
        (kso.SGD, {"gradient_accumulation_steps": 2.5}),
        (kso.SGD, {"momentum": 0.5j}),
        (kso.SGD, {"momentum": np.array([0.5, 0.5])}),
        (kso.ProximalAdagrad, {"l1_regularization_strength": -0.1}),
        (kso.ProximalAdagrad, {"shrinkage": "both"}),
        (kso.KerasMomentum, {"momentum": 1.5}),
        (kso.Adadelta, {"rho": 2}),
        (kso.AddSign, {"sign_decay": "cosine"}),
        (kso.PowerSign, {"base": 0}),
        (kso.Adam, {"beta_1": 1.0}),
        (kso.AdamW, {"weight_decay": None}),
        (kso.Ftrl, {"learning_rate_power": 0.5}),
    ],
    ids=str,
)
def test_a_bad_argument(cls, arguments):
    (name,) = arguments
    with pytest.raises(ValueError, match=f"`{name}` must be.*Received: {name}="):
        cls(**arguments)


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        (kso.RowGradient([1.0], [[1.0]]), "int32 or int64"),
        (kso.RowGradient([True], [[1.0]]), "int32 or int64"),
        (kso.RowGradient([-1], [[1.0]]), "index -1"),
        (kso.RowGradient([1, 2], [[1.0]]), r"shape \(2, 1\). Received: shape \(1, 1\)"),
        (kso.RowGradient([1], [1.0]), r"shape \(1, 1\). Received: shape \(1,\)"),
        (kso.RowGradient([1], [[1j]]), "must be real"),
        (kso.RowGradient([1], np.ones((1, 1), "complex64")), "must be real"),
        (keras.ops.convert_to_tensor(np.ones((5, 1), "complex64")), "must be real"),
        (kso.RowGradient(np.array([5], ">i4"), [[1.0]]), "index 5"),
        (np.ones((1, 1), "float32"), r"shape \(5, 1\). Received: shape \(1, 1\)"),
    ],
)
def test_a_bad_gradient_writes_nothing(gradient, message):
    variables, optimizer = [table(), table()], kso.Adam()
    optimizer.build(variables)
    before = snapshot(*variables, *optimizer.variables)
    with pytest.raises(ValueError, match=message):
        optimizer.apply([rows([1], [1]), gradient])
    assert_same(before, [*variables, *optimizer.variables])


@pytest.mark.parametrize("kind", [">i4", ">i8"])
def test_big_endian_arrays(kind, path):
    variable = table()
    gradient = kso.RowGradient(np.array([1, 3], kind), np.array([[1], [2]], ">f4"))
    kso.SGD(0.5).apply([gradient], [variable])
    assert_close(variable, [1, 0.5, 1, 0, 1])


def test_bad_calls():
    variable, one = table(), rows([1], [1])
    with pytest.raises(ValueError, match="needs a built optimizer"):
        kso.SGD().apply([one])
    with pytest.raises(ValueError, match="needs a built optimizer"):
        kso.SGD().summary()
    with pytest.raises(ValueError, match="one gradient for each"):
        kso.SGD().apply([one, one], [variable])
    with pytest.raises(ValueError, match="each variable once"):
        kso.SGD().apply([one, one], [variable, variable])
    with pytest.raises(ValueError, match="No gradients"):
        kso.SGD().apply([None], [variable])
    with pytest.raises(ValueError, match="rank 1 or more"):
        kso.SGD().apply([one], [keras.Variable(1.0)])
    with pytest.raises(ValueError, match="of dtype int32"):
        kso.SGD().build([keras.Variable([1], dtype="int32", trainable=False)])
    with pytest.raises(ValueError, match="`learning_rate` must be a scalar"):
        kso.SGD(lambda: keras.ops.ones(2)).apply([one], [variable])
    with pytest.raises(ValueError, match="built model"):
        kso.exchange_rows(bag_model())
    assert_close(variable, 1.0, 0)


def test_an_unknown_path(force):
    force("fast")
    with pytest.raises(ValueError, match=r"KERAS_SPARSE_OPT_PATH.*'fast'"):
        kso.SGD().apply([rows([1], [1])], [table()])


@pytest.mark.parametrize(("size", "count"), [(50_000, 1), (1_000, 0)])
def test_a_large_table_warns_once(size, count):
    model = bag_model(size, embeddings_regularizer="l2")
    model.compile(kso.Adagrad(), "mse")
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit(model, *bag_data(), batch_size=5)  # the short last batch is traced anew
    messages = [str(w.message) for w in caught if w.category is kso.DenseGradientWarning]
    assert len(messages) == count
    for message in messages:
        for part in ("bags/items/embeddings", "embeddings_regularizer", "`table_l2=0.01`"):
            assert part in message


def test_a_warning_made_an_error_comes_before_any_write():
    variable = table(np.ones((50_000, 4)))
    with pytest.raises(kso.DenseGradientWarning):
        kso.SGD().apply([np.ones((50_000, 4), "float32")], [variable])
    assert (array(variable) == 1).all()


@pytest.mark.cpu
def test_summary(capsys):
    model = bag_model(50_000)
    model.compile(kso.RowwiseAdam(), "mse")
    model.optimizer.build(model.trainable_variables)
    assert lines(model.optimizer)[0].path is None
    summary = fit(model, *bag_data()).optimizer.summary()
    others = "fused" if BACKEND == "torch" else "native"
    assert [line[:4] for line in summary] == [
        ("bags/items/embeddings", "rows", "fused", 50_000 * (4 + 1) * 4),
        ("bags/head/kernel", "dense", others, 2 * 4 * 4),
        ("bags/head/bias", "dense", others, 2 * 4),
    ]
    words = [line.replace("│", "").split() for line in capsys.readouterr().out.splitlines()]
    assert ["bags/items/embeddings", "rows", "fused", "lazy", "1,000,000"] in words
