"""`kso.ops` against `tf.raw_ops`, on every backend."""

import importlib
import inspect
import threading

import keras
import numpy as np
import pytest

import keras_sparse_opt as kso
from helpers import BACKEND, DEVICE, array, assert_close, assert_same, compiled, snapshot, table

pytestmark = pytest.mark.shared_out

OPS = {
    name: "Resource" + name.title().replace("_", "").replace("Rms", "RMS").replace("Da", "DA")
    for name in kso.ops.__all__
}
FACTORS = {
    "lr": 0.3, "alpha": 0.7, "momentum": 0.6, "l1": 0.4, "l2": 0.2, "l2_shrinkage": 0.1,
    "lr_power": -0.5, "rho": 0.8, "epsilon": 0.05, "sign_decay": 0.7, "beta": 0.8, "logbase": 0.9,
    "beta1": 0.8, "beta2": 0.9, "beta1_power": 0.64, "beta2_power": 0.81, "global_step": 3,
}  # fmt: skip
POSITIVE = {"accum", "accum_update", "gradient_squared_accumulator", "ms", "v", "vhat"}


def parameters(name):
    return inspect.signature(getattr(kso.ops, name)).parameters


CALLS = [
    (name, {flag: not p.default} if flag != "use_locking" else {})
    for name in OPS
    for flag, p in parameters(name).items()
    if isinstance(p.default, bool)
] + [("sparse_apply_ftrl_v2", {"lr_power": -0.7})]


def tensorflow():
    """A machine with a GPU needn't have it, but CI must."""
    if DEVICE == "gpu":
        return pytest.importorskip("tensorflow")
    return importlib.import_module("tensorflow")


def check_against_tensorflow(name, options, dtype="float32", tolerance=2e-5, shape=(6, 3)):
    tf = tensorflow()

    random = np.random.default_rng(0)
    names = parameters(name)
    given = "delta" if "delta" in names else "grad"
    start = {
        key: random.uniform(*(1, 2) if key in POSITIVE else (-1, 1), shape).astype(dtype)
        for key, p in names.items()
        if key not in (*FACTORS, "grad", "delta", "indices") and p.default is p.empty
    }
    factors = {**{key: FACTORS[key] for key in names if key in FACTORS}, **options}
    ids = np.array([4, 0, 4, 2, 4]) if "indices" in names else np.arange(shape[0])
    grad = random.normal(size=(len(ids), *shape[1:])).astype(dtype)

    ours = {key: table(value, dtype, key) for key, value in start.items()}

    def apply(grad, ids):
        indices = {"indices": ids} if "indices" in names else {}
        assert getattr(kso.ops, name)(**ours, **factors, **indices, **{given: grad}) is ours["var"]

    compiled(apply, list(ours.values()))(grad, ids)

    summed, distinct = np.zeros(shape, dtype), np.unique(ids)
    np.add.at(summed, ids, grad)  # the raw ops would take a step for each repeat
    with tf.device("CPU"):
        theirs = {key: tf.Variable(value) for key, value in start.items()}
        arguments = {key: variable.handle for key, variable in theirs.items()}
        for key, value in factors.items():
            kind = "int64" if key == "global_step" else dtype
            arguments[key] = value if isinstance(value, bool) else tf.constant(value, kind)
        indices = {"indices": distinct} if "indices" in names else {}
        getattr(tf.raw_ops, OPS[name])(**arguments, **indices, **{given: summed[distinct]})
    for key in start:
        assert_close(ours[key], theirs[key].numpy(), tolerance)


@pytest.mark.parametrize(("name", "options"), CALLS, ids=str)
@pytest.mark.parametrize("path", ["native", "fused"], indirect=True)
def test_equals_the_raw_op(name, options, path):
    check_against_tensorflow(name, options)


@pytest.mark.parametrize("name", list(OPS)[:: 1 if BACKEND == "torch" else 3])
def test_equals_the_raw_op_in_float64(name, x64, force):
    force("portable")
    check_against_tensorflow(name, {}, "float64", 1e-12, (6, 2, 2))


def test_arguments_are_in_the_order_of_the_raw_ops():
    tf = tensorflow()

    every = [
        op for op in dir(tf.raw_ops) if op.startswith(("ResourceApply", "ResourceSparseApply"))
    ]
    assert sorted(OPS.values()) == every and len(every) == 30
    for name, op in OPS.items():
        theirs = list(inspect.signature(getattr(tf.raw_ops, op)).parameters.values())[:-1]
        ours = parameters(name).values()
        assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("state_is_wide", [False, True])
def test_sixteen_bit_variables_are_computed_in_float32(dtype, state_is_wide, path):
    var = table([1.0, 1.0], dtype)
    accum = table([0.0, 0.0], "float32" if state_is_wide else dtype)
    # The square of the gradient is zero in float16.
    compiled(lambda: kso.ops.sparse_apply_adagrad(var, accum, 0.25, [1e-5], [1]), [var, accum])()
    assert_close(var, [1.0, 0.75], 0)


def test_factors_may_be_tensors_and_variables(path):
    var, accum, rate = table([1.0]), table([0.0]), keras.Variable(0.5)
    zero = keras.ops.zeros(())

    def call():
        kso.ops.sparse_apply_proximal_adagrad(var, accum, rate, zero, np.float32(0), [2.0], [0])

    compiled(call, [var, accum, rate])()
    assert_close(var, 0.5)


def test_a_zero_rate_or_accumulator_is_harmless(path):
    var, accum = table([1.0, 1.0]), table([0.0, 0.0])
    kso.ops.sparse_apply_adagrad(var, accum, 0.1, [0.0], [0])
    kso.ops.sparse_apply_proximal_adagrad(var, accum, 0.1, 0.1, 0.1, [0.0], [0])
    accum.assign([1.0, 1.0])
    kso.ops.sparse_apply_proximal_adagrad(var, accum, 0.0, 0.1, 0.1, [1.0], [1])
    assert_close(var, 1.0, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": [1, 5]}, r"\[0, 5\).*index 5"),
        ({"indices": [1, -1]}, "index -1"),
        ({"indices": np.array([1, 2**32 + 1])}, "index 4294967297"),
        ({"indices": [1.0, 2.0]}, "int32 or int64"),
        ({"indices": [[1, 2]]}, "vector"),
        ({"indices": None}, "vector"),
        ({"indices": [1]}, r"shape \(1, 1\).*\(2, 1\)"),
        ({"grad": [[1.0, 1.0], [1.0, 1.0]]}, r"shape \(2, 1\)"),
        ({"grad": None}, "None"),
        ({"lr": [0.1, 0.1]}, "`lr` must be a scalar"),
        ({"lr": float("nan")}, "`lr` must be a finite"),
        ({"l1": -0.1}, "`l1` must be a finite number >= 0"),
        ({"accum": np.ones((5, 1))}, "keras.Variable"),
        ({"accum": lambda var: table(np.ones((4, 1)))}, "shape of `var`"),
        ({"accum": lambda var: table(dtype="float16")}, "dtype float32"),
        ({"accum": lambda var: var}, "different variables"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_bad_arguments_write_nothing(change, message):
    var, accum = table(), table()
    arguments = {
        "accum": accum,
        "lr": 0.1,
        "l1": 0.0,
        "l2": 0.0,
        "grad": [[1.0], [1.0]],
        "indices": [1, 2],
    }
    arguments.update(
        {key: value(var) if callable(value) else value for key, value in change.items()}
    )
    before = snapshot(var, accum)
    with pytest.raises(ValueError, match=message):
        kso.ops.sparse_apply_proximal_adagrad(var, **arguments)
    assert_same(before, [var, accum])


@pytest.mark.parametrize("through", ["op", "optimizer"])
@pytest.mark.parametrize("mode", ["eager", "graph"] if BACKEND == "tensorflow" else ["eager"])
def test_locking_loses_no_update(through, mode, path):
    var, accum = table(np.zeros((64, 256))), table(np.zeros((64, 256)))
    ids, ones = np.arange(64, dtype="int32"), np.ones((64, 256), "float32")
    optimizer = kso.Adagrad(0.0, initial_accumulator_value=0.0, use_locking=True)
    optimizer.build([var])

    def add_one():
        if through == "op":
            kso.ops.sparse_apply_adagrad(var, accum, 0.0, ones, ids, use_locking=True)
        else:
            optimizer.apply([kso.RowGradient(ids, ones)])

    call = compiled(add_one, []) if mode == "graph" else add_one
    call()
    threads = [threading.Thread(target=lambda: [call() for _ in range(15)]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    counts = accum if through == "op" else optimizer.state_of(var)["accumulator"]
    assert set(array(counts).ravel()) == {61}
    assert array(optimizer.iterations) == (0 if through == "op" else 61)


def test_the_gradient_may_be_the_variable_itself(path):
    var, ids = table([1.0, 2.0, 4.0]), np.array([1, 2, 0])
    kso.ops.sparse_apply_proximal_gradient_descent(var, 1.0, 0.0, 0.0, var.value, ids)
    assert_close(var, [-3, 1, 2])
