"""Rules by paths, against float64 NumPy and stock Keras: weights and state."""

import keras
import numpy as np
import pytest

import keras_sparse_opt as kso
from catalog import (
    ASKED_FOR,
    CLASSES,
    CORE,
    DENSE_BY_DEFAULT,
    IN_KERAS,
    VARIANTS,
    every_class,
    make,
)
from helpers import (
    BACKEND,
    array,
    assert_close,
    assert_same_weights,
    bag_data,
    bag_model,
    densely,
    fit,
    lines,
    stepper,
    table,
)
from oracle import Oracle
from parity import IDS, SHAPES, check_against_oracle

pytestmark = pytest.mark.shared_out

# The kernel is the same code on every backend, and torch needs no compiler. So all rules run on
# each backend's own maths, and on torch in the kernel. A few stand for them elsewhere.
FEW = [*CORE, "RowwiseAdam"]
IN_FULL = list(VARIANTS) if BACKEND == "torch" else FEW
PATHS = ["fused", "native", "portable"]


def by_path(**variants):
    pairs = [(variant, path) for path, own in variants.items() for variant in own]
    return pytest.mark.parametrize(("variant", "path"), pairs, indirect=["path"])


def in_turn(variants):
    """Each on one path, where the rule and the path have no bearing on each other."""
    return by_path(**{path: variants[index::3] for index, path in enumerate(PATHS)})


@by_path(fused=IN_FULL, native=VARIANTS, portable=FEW[-2:])
@pytest.mark.everywhere
def test_lazy(variant, path):
    shapes = SHAPES if BACKEND == "torch" or variant in FEW[-2:] else SHAPES[1:2]
    check_against_oracle(make(variant, lazy=True), path, shapes)


@in_turn([*IN_FULL, "Adam"])
def test_not_lazy(variant, path):
    check_against_oracle(make(variant, lazy=False), path, SHAPES[1:2])


@by_path(fused=IN_FULL, native=FEW, portable=FEW[-1:])
def test_float64(variant, path, x64):
    check_against_oracle(make(variant), path, SHAPES[1:2], "float64", 1e-12)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@in_turn(["AddSign", "RowwiseAdam", "Adagrad", *CLASSES * (BACKEND == "torch")])
def test_sixteen_bit(variant, dtype, path):
    check_against_oracle(make(variant), path, SHAPES[1:] if variant in FEW else SHAPES[1:2], dtype)


@pytest.mark.only("tensorflow")
@every_class
def test_under_xla(variant, force):
    force("native")
    check_against_oracle(make(variant), "native", SHAPES[1:2], xla=True)


@pytest.mark.parametrize("variant", FEW if BACKEND == "torch" else FEW[-2:])
def test_with_clipping_and_decay(variant, force):
    force("fused")
    check_against_oracle(make(variant, clipnorm=2.0, weight_decay=0.25), "fused", SHAPES[1:2])


@pytest.mark.parametrize("variant", IN_FULL)
def test_other_variables_take_the_dense_rule(variant):
    random = np.random.default_rng(1)
    shapes = [(), (3,), (2, 3)]
    variables = [table(random.uniform(-1, 1, shape), name="kernel") for shape in shapes]
    optimizer = make(variant)
    step = stepper(optimizer, variables)
    oracles = [Oracle(*ASKED_FOR[optimizer], array(v), table=False) for v in variables]
    for scale in (1, 0, 1):  # a zero gradient is a step like any other
        gradients = [np.array(scale * random.normal(size=shape), "float32") for shape in shapes]
        step(gradients)
        for oracle, gradient in zip(oracles, gradients, strict=True):
            oracle.dense_step(gradient)
    for variable, oracle in zip(variables, oracles, strict=True):
        assert_close(variable, oracle.w)
        for name, value in optimizer.state_of(variable).items():
            assert_close(value, oracle.state[name])


@in_turn(["Adam", "AddSign", "RowwiseAdagrad"])
def test_a_dense_gradient_for_a_table_idles_its_zero_rows(variant, path):
    random = np.random.default_rng(2)
    variable, optimizer = table(random.uniform(-1, 1, (7, 3))), make(variant)
    step = stepper(optimizer, [variable])
    oracle = Oracle(*ASKED_FOR[optimizer], array(variable))
    for ids in IDS:
        values, dense = random.normal(size=(5, 3)), np.zeros((7, 3))
        np.add.at(dense, ids, values)
        step([dense.astype("float32")])
        oracle.step(ids, values)
    assert_close(variable, oracle.w)
    assert lines(optimizer)[0][1:3] == ("dense", path)


@pytest.mark.parametrize("variant", ["Adam", "Adadelta", "RowwiseAdagrad"])
@pytest.mark.parametrize("lazy", [True, False])
def test_rows_of_a_variable_that_is_no_table(variant, lazy, force):
    force("fused")
    random = np.random.default_rng(3)
    variable = table(random.uniform(-1, 1, (7, 3)), name="kernel")
    optimizer = make(variant, lazy=lazy, tables=[])
    step = stepper(optimizer, [variable])
    oracle = Oracle(*ASKED_FOR[optimizer], array(variable), table=False)
    for ids in IDS:
        values = random.normal(size=(5, 3)).astype("float32")
        step([kso.RowGradient(ids, values)])
        oracle.step(ids, values)
    assert_close(variable, oracle.w)
    assert all(state.shape == variable.shape for state in optimizer.state_of(variable).values())


BRANCHES = ["Ftrl-power", "RMSprop-centered", "RMSprop-momentum", "Adam-amsgrad"]


@pytest.mark.parametrize("variant", IN_KERAS + BRANCHES * (BACKEND == "torch"))
def test_fit_equals_stock_keras_by_default_or_if_not_lazy(variant):
    ours, stock = bag_model(), bag_model()
    ours.compile(make(variant, lazy=None if variant in DENSE_BY_DEFAULT else False), "mse")
    stock.compile(densely(make(variant, keras.optimizers)), "mse")
    assert_same_weights(fit(ours, *bag_data()), fit(stock, *bag_data()), 5e-5)


@pytest.mark.parametrize("name", IN_KERAS)
def test_defaults_are_those_of_keras(name):
    ours, stock = getattr(kso, name)(name="same"), getattr(keras.optimizers, name)(name="same")
    assert stock.get_config().items() <= ours.get_config().items()


@pytest.mark.parametrize("variant", CLASSES if BACKEND == "torch" else [*CORE, "Ftrl"])
def test_a_zero_rate_or_accumulator_gives_finite_weights(variant, force):
    force("fused" if variant in CORE else "native")
    config = make(variant).get_config()
    zeros = {key: 0.0 for key in ("epsilon", "initial_accumulator_value") if key in config}
    zeros.update({key: 0.0 for key in config if "strength" in key or key == "weight_decay"})
    if variant == "Ftrl":
        zeros["beta"] = 0.0
    variable, optimizer = table(), make(variant, **zeros)
    step = stepper(optimizer, [variable])
    step([kso.RowGradient(np.array([1]), np.zeros((1, 1), "float32"))])
    assert_close(variable, 1.0, 0)
    optimizer.learning_rate = 0.0
    step([kso.RowGradient(np.array([1]), np.ones((1, 1), "float32"))])
    assert_close(variable, [1, 0 if variant == "AdagradDA" else 1, 1, 1, 1], 0)
    assert all(np.isfinite(array(state)).all() for state in optimizer.variables)


def test_the_two_shrinkages_of_proximal_adagrad():
    # TensorFlow's kernel gives the first, and the formula in its documentation the second.
    for shrinkage, expected in (("adaptive", 0.38819), ("constant", 0.27830)):
        variable = table([[1.0]])
        optimizer = kso.ProximalAdagrad(0.5, 0.1, 0.4, 0.2, shrinkage)
        optimizer.apply([kso.RowGradient([0], [[2.0]])], [variable])
        assert_close(variable, expected, 1e-5)


def test_schedules_are_read_before_the_step(path):
    schedules = keras.optimizers.schedules
    rate, decay = schedules.PolynomialDecay(1.0, 2, 0.5), schedules.PolynomialDecay(1.0, 2, 0.0)
    variable = table([[0.0]])
    step = stepper(kso.AddSign(rate, sign_decay=decay), [variable])
    for expected in np.cumsum([-1.0 * 2.0, -0.75 * 1.5, -0.5 * 1.0]):
        step([kso.RowGradient(np.array([0]), np.ones((1, 1), "float32"))])
        assert_close(variable, expected)
