"""An argument is read live or refuses to change, and what is saved always loads."""

import importlib.metadata
import json
import warnings

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

import keras_sparse_opt as kso
from catalog import ASKED_FOR, VARIANTS, make, multi
from helpers import (
    BACKEND,
    Probe,
    array,
    assert_close,
    assert_same,
    assert_same_weights,
    bag_data,
    bag_model,
    densely,
    fit,
    lines,
    rows,
    snapshot,
    stepper,
    table,
)
from oracle import Oracle

pytestmark = pytest.mark.shared_out

X, Y = bag_data()
# Row 0 idles from the first step to the last, and the change comes after the third.
IDS = [[0, 1], [1, 2], [2, 3], [1, 3], [0, 2]]
VALUES = np.random.default_rng(0).normal(size=(5, 2, 1)).astype("float32")

# Each case compiles twice on the other backends, so there the kernel stands for both.
on_each_engine = pytest.mark.parametrize(
    "path", ["fused", *["native"] * (BACKEND == "torch")], indirect=True
)


def follow(optimizer, change, in_oracle):
    """Takes compiled steps around `change()`, beside an oracle whose arguments change too."""
    variable = table(np.linspace(0.5, 1, 5)[:, None])
    name, arguments = ASKED_FOR[optimizer]
    arguments = {k: array(v) if isinstance(v, keras.Variable) else v for k, v in arguments.items()}
    step, oracle = stepper(optimizer, [variable]), Oracle(name, arguments, array(variable))
    for count, (ids, values) in enumerate(zip(IDS, VALUES, strict=True)):
        if count == 3:
            change()
            vars(oracle.h).update(in_oracle)
        step([rows(ids, values)])
        oracle.step(ids, values)
    assert_close(variable, oracle.w)
    return variable


@pytest.mark.parametrize(
    ("variant", "options", "name", "value"),
    [
        ("RMSprop-centered", {"lazy": False}, "rho", 0.3),
        ("Adadelta", {"lazy": False}, "rho", 0.3),
        ("PowerSign", {}, "beta", 0.1),
        ("KerasMomentum", {}, "nesterov", True),
        ("KerasMomentum", {}, "lazy", False),
        ("SGD", {"momentum": 0.5}, "momentum", 0.0),
        ("Ftrl", {}, "learning_rate_power", -0.7),
        ("ProximalAdagrad", {}, "shrinkage", "constant"),
        ("Adagrad", {}, "update_slots", False),
        ("Adam", {}, "beta_1", 0.2),
        ("Adam", {}, "weight_decay", 0.5),
        ("Adam", {}, "clipvalue", 0.1),
    ],
    ids=str,
)
@on_each_engine
def test_a_change_reaches_a_compiled_step(variant, options, name, value, path):
    optimizer = make(variant, **options)
    follow(optimizer, lambda: setattr(optimizer, name, value), {name: value})
    assert optimizer.get_config()[name] == value


@pytest.mark.parametrize(
    ("variant", "name", "value"),
    [
        ("SGD", "momentum", 0.9),
        ("RMSprop", "momentum", 0.9),
        ("RMSprop", "centered", True),
        ("RMSprop", "lazy", False),
        ("AddSign", "lazy", True),
        ("Adam", "amsgrad", True),
        ("Adam", "use_ema", True),
        ("Adam", "gradient_accumulation_steps", 2),
        ("Adagrad", "initial_accumulator_value", 0.5),
        ("Adam", "beta_1", 1.0),
        ("Adam", "loss_scale_factor", 0),
    ],
    ids=str,
)
def test_a_change_that_cannot_be_honoured_is_refused(variant, name, value):
    optimizer = make(variant)
    config = optimizer.get_config()

    def change():
        with pytest.raises(ValueError, match=f"`{name}`.*Received: {name}="):
            setattr(optimizer, name, value)

    follow(optimizer, change, {})
    assert optimizer.get_config() == config


def test_a_change_from_a_callback_in_mid_epoch():
    class Change(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            if batch == 2:
                self.model.optimizer.rho = 0.3

    model, stock = bag_model(), bag_model()
    model.compile(kso.RMSprop(0.1, lazy=False), "mse")
    stock.compile(densely(keras.optimizers.RMSprop(0.1)), "mse", run_eagerly=True)
    for each in (model, stock):
        fit(each, X, Y, callbacks=[Change()])
    assert_same_weights(model, stock)
    assert lines(model.optimizer)[0].update == "rows"


@pytest.mark.only("jax", "tensorflow")
def test_frequent_changes_of_a_compiled_step_are_advised_against():
    optimizer = kso.SGD(weight_decay=0.5)
    step = stepper(optimizer, [table()])
    with pytest.warns(UserWarning, match=r"`keras\.Variable` or a schedule"):
        for count in range(5):
            step([rows([1], [1])])
            optimizer.weight_decay = 0.01 * count


@on_each_engine
def test_a_scheduled_decay_takes_the_dense_result(path):
    def update(weight, v, gradient, keep):
        v = keep * v + gradient * gradient
        return weight - gradient / ops.sqrt(v + 1), v

    class Own(kso.Optimizer):
        def __init__(self, prepare):
            super().__init__(lazy=False)
            self.keep = 0.5 if prepare else kso.schedules.PolynomialDecay(1.0, 4, 0.0)
            self.prepare = prepare

        def rule(self):
            state = [kso.State("v", idle_decay="keep")]
            return kso.Rule(update, state, self.prepare, still_when_idle=True)

    for prepare in (None, lambda step: {"keep": 1 - (step - 1) / 4}):
        probe = Probe(Own(prepare))
        for ids in ([0], [1], [1], [0]):
            weights = probe.step(ids, [1])
        assert_close(weights[0], 1 - 2**-0.5 - (2 + 0.75 * 0.5 * 0.25) ** -0.5)
        assert "the decay may change" in lines(probe.optimizer)[0].reason


def holders():
    """Ways to hold a number that can change: how to make one, and how to set it."""
    found = {"keras": (keras.Variable, lambda holder, value: holder.assign(value))}
    if BACKEND == "tensorflow":
        import tensorflow as tf

        found["tf.Variable"] = tf.Variable, found["keras"][1]
    if BACKEND == "torch":
        found["tensor"] = ops.array, lambda holder, value: holder.fill_(value)
    return found


@pytest.mark.parametrize("kind", holders())
def test_a_variable_as_momentum_and_rate(kind, path):
    hold, assign = holders()[kind]
    momentum, rate = hold(0.0), hold(3.0)
    probe = Probe(kso.SGD(rate, momentum), initial=0.0)
    assign(rate, 1.0)
    for value in (0.5, 0.5, 0.9):
        assign(momentum, value)
        weights = probe.step([1], [1])
    assert_close(weights[1], -4.85)
    assert lines(probe.optimizer)[0][1:3] == ("rows", path)


@pytest.mark.parametrize("variant", VARIANTS if BACKEND == "torch" else ["AdamW", "Adadelta"])
@on_each_engine
def test_every_number_of_a_rule_may_be_a_variable(variant, path):
    numbers = {k: v for k, v in VARIANTS[variant].items() if isinstance(v, float)}
    variables = {k: keras.Variable(v) for k, v in {"weight_decay": 0.5, **numbers}.items()}
    optimizer = make(variant, **variables)
    halved = {name: array(variable) / 2 for name, variable in variables.items()}

    def change():
        for name, value in halved.items():
            setattr(optimizer, name, float(value))
            assert getattr(optimizer, name) is variables[name]

    short = {"l1_regularization_strength": "l1", "l2_regularization_strength": "l2"}
    follow(optimizer, change, {short.get(name, name): value for name, value in halved.items()})


def test_constant_tensors_are_taken():
    arguments = {"learning_rate": 0.125, "beta_1": 0.5, "epsilon": 0.25, "clipvalue": 0.5}
    optimizer = make("Adam", **{name: ops.array(value) for name, value in arguments.items()})
    ASKED_FOR[optimizer][1].update(arguments)
    follow(optimizer, lambda: setattr(optimizer, "learning_rate", 0.25), {"lr": 0.25})


def test_a_variable_is_checked_too():
    with pytest.raises(ValueError, match=r"`momentum` must be.*Received: momentum=1\.5"):
        kso.SGD(momentum=keras.Variable(1.5))
    with pytest.raises(ValueError, match="`learning_rate` must be"):
        kso.SGD(keras.Variable([0.1, 0.1]))
    with pytest.raises(ValueError, match="assign a new number"):
        kso.SGD(clipnorm=keras.Variable(1.0))


def test_variables_are_saved_and_may_be_shared(tmp_path):
    rate, momentum, scale = keras.Variable(0.1), keras.Variable(0.0), keras.Variable(4.0)
    model = bag_model()
    optimizer = multi(kso.SGD(rate, momentum), on_others=kso.Adam(rate, ema_momentum=momentum))
    optimizer.loss_scale_factor = scale
    model.compile(optimizer, "mse")
    fit(model, X, Y).save(tmp_path / "model.keras")
    with warnings.catch_warnings(action="error", category=UserWarning):
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, loaded):
        each.optimizer.optimizers[0].momentum.assign(0.5)
    assert_same_weights(fit(loaded, X, Y), fit(model, X, Y))


VALUES_TO_SET = [None, True, False, -1.0, 0, 0.0, 0.5, 1.0, 2, 3, "constant", float("nan")]


@settings(max_examples=150 if BACKEND == "torch" else 10)
@given(st.sampled_from(list(VARIANTS)), st.booleans(), st.data())
def test_whatever_is_assigned_the_saved_optimizer_loads(variant, is_built, data):
    optimizer, variable = make(variant), table()
    if is_built:
        optimizer.apply([rows([1], [1])], [variable])
    names = st.sampled_from(sorted(optimizer.get_config().keys() - {"name", "learning_rate"}))
    for name, value in data.draw(
        st.lists(st.tuples(names, st.sampled_from(VALUES_TO_SET)), min_size=4)
    ):
        before = optimizer.get_config()
        try:
            setattr(optimizer, name, value)
        except ValueError:
            assert optimizer.get_config() == before
    optimizer.learning_rate = data.draw(st.sampled_from([0.5, -1e-9]))
    optimizer.build([variable])
    store = {}
    optimizer.save_own_variables(store)
    loaded = type(optimizer).from_config(json.loads(json.dumps(optimizer.get_config())))
    loaded.build([variable])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*The rest of it is loaded")  # state that was turned off
        loaded.load_own_variables({key: ops.convert_to_numpy(v) for key, v in store.items()})
    assert array(loaded.iterations) == array(optimizer.iterations)
    for name, state in loaded.state_of(variable).items():
        if name != "last_step":
            assert_same(snapshot(optimizer.state_of(variable)[name]), [state])


def test_accumulation_may_change_between_updates():
    probe = Probe(kso.SGD(1.0, gradient_accumulation_steps=2))
    probe.step([1], [1])
    with pytest.raises(ValueError, match="gradient_accumulation_steps"):
        probe.optimizer.gradient_accumulation_steps = 4
    for _ in range(3):
        probe.step([1], [1])
    probe.optimizer.gradient_accumulation_steps = 4
    assert [probe.step([1], [1])[1] for _ in range(4)] == [-1, -1, -1, -2]


def test_a_wrapper_takes_keras_defaults_and_refuses_the_rest():
    optimizer = kso.LossScaleOptimizer(kso.SGD(), weight_decay=None, use_ema=False, dynamic=True)
    config = {**optimizer.get_config(), "clipnorm": None, "ema_momentum": 0.99}
    assert type(kso.LossScaleOptimizer.from_config(config).inner_optimizer) is kso.SGD
    with pytest.raises(ValueError, match="set `weight_decay` on the `inner_optimizer`"):
        kso.LossScaleOptimizer(kso.SGD(), weight_decay=0.1)
    with pytest.raises(ValueError, match="`clipnorm` to be set on an inner optimizer"):
        optimizer.clipnorm = 1.0
    with pytest.raises(ValueError, match="`dynamic_growth_steps` must be"):
        optimizer.dynamic_growth_steps = 0
    optimizer.build([table()])
    with pytest.raises(ValueError, match="`dynamic_scale`"):
        optimizer.initial_scale = 2.0


def test_a_wrappers_argument_reaches_a_compiled_step():
    probe = Probe(kso.LossScaleOptimizer(kso.SGD(), 4.0))
    probe.step([1], [1])
    probe.optimizer.dynamic_growth_steps = 2
    probe.step([1], [1])
    assert array(probe.optimizer.dynamic_scale) == 8


@pytest.mark.cpu
def test_the_names_that_keras_has_beside_its_optimizers():
    assert kso.schedules is keras.optimizers.schedules
    assert kso.__version__ == importlib.metadata.version("keras-sparse-opt")
    if hasattr(keras.optimizers, "OptimizerMap"):
        assert kso.OptimizerMap is keras.optimizers.OptimizerMap
    else:
        for absent in (kso.OptimizerMap, kso.MultiOptimizer):
            with pytest.raises(ImportError, match=r"Keras 3\.15"):
                absent(kso.SGD())
