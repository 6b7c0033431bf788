"""A user's own rule gets capture, every path, the options and saving."""

import functools
import gc
import math
import weakref

import keras
import numpy as np
import pytest
from keras import ops
from keras.ops import sqrt

import keras_sparse_opt as kso
from helpers import (
    Probe,
    array,
    assert_close,
    assert_same_weights,
    bag_data,
    bag_model,
    fit,
    lines,
    rows,
    stepper,
    table,
)
from keras_sparse_opt.rules import common

pytestmark = pytest.mark.shared_out


def yogi(weight, v, gradient, learning_rate, beta):
    square = ops.square(gradient)
    v = v - (1 - beta) * ops.sign(v - square) * square
    return weight - learning_rate * gradient / sqrt(v), v


@keras.saving.register_keras_serializable("tests")
class Yogi(kso.Optimizer):
    def __init__(self, learning_rate=0.1, beta=0.75, **kwargs):
        super().__init__(learning_rate, **kwargs)
        self.beta = beta

    def rule(self):
        return kso.Rule(yogi, [kso.State("v", initial=5.0)])


def optimizer_for(*arguments, **options):
    class Own(kso.Optimizer):
        def rule(self):
            return kso.Rule(*arguments, **options)

    return Own(0.5)


def test_paths_and_options(path):
    probe = Probe(Yogi(clipvalue=4.0, weight_decay=1.0))
    # v = 5 + 0.25 * 16 = 9, and w = 0.9 - 0.1 * 4 / 3.
    assert_close(probe.step([1, 1], [3, 4]), [1, 0.9 - 0.4 / 3, 1, 1, 1])
    assert_close(probe.state("v"), [5, 9, 5, 5, 5])
    assert lines(probe.optimizer)[0][1:3] == ("rows", path)


def test_saving(tmp_path):
    model = bag_model()
    model.compile(Yogi(beta=0.5), "mse")
    fit(model, *bag_data()).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (type(loaded.optimizer), loaded.optimizer.beta) == (Yogi, 0.5)
    assert_same_weights(fit(loaded, *bag_data()), fit(model, *bag_data()))


def scaled(x, factor):
    return keras.ops.multiply(x, factor)


# Each is the new weight as a function of the weight and the gradient, then the same in NumPy.
EXPRESSIONS = {
    "operators": (lambda w, g: -w + 2 / (1 + abs(g)) - 2**g + (w * w) ** 1.5, None),
    "equality": (
        lambda w, g: ops.where(g == 0, 7.0, 1 - ops.cast(w != 0, w.dtype)),
        lambda w, g: np.where(g == 0, 7, w == 0),
    ),
    "logic": (
        lambda w, g: ops.where((w > 0) & (g <= 0) | (w < -0.5), w, g),
        lambda w, g: np.where((w > 0) & (g <= 0) | (w < -0.5), w, g),
    ),
    "functions": (
        lambda w, g: ops.exp(w) + ops.log(2 + w) + ops.rsqrt(2 + w) + ops.floor(3 * g),
        lambda w, g: np.exp(w) + np.log(2 + w) + (2 + w) ** -0.5 + np.floor(3 * g),
    ),
    "bounds": (
        lambda w, g: ops.clip(w, -0.2, 0.3) + ops.minimum(w, g),
        lambda w, g: np.clip(w, -0.2, 0.3) + np.minimum(w, g),
    ),
    "helpers": (
        lambda w, g: functools.partial(scaled, factor=np.float32(2))(w) + g,
        lambda w, g: 2 * w + g,
    ),
    "constant": (lambda w, g: ops.zeros_like(w), lambda w, g: 0 * w),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
@pytest.mark.parametrize("path", ["native", "fused"], indirect=True)
def test_what_the_kernel_can_compile(name, path):
    expression, in_numpy = EXPRESSIONS[name]
    weights, gradient = np.random.default_rng(0).uniform(-1, 1, (2, 1, 11)).astype("float32")
    weights[0, 0] = gradient[0, 1] = 0
    variable = table(weights)
    optimizer = optimizer_for(lambda weight, gradient: (expression(weight, gradient),))
    stepper(optimizer, [variable])([kso.RowGradient(np.array([0]), gradient)])
    assert_close(variable, (in_numpy or expression)(weights, gradient))
    assert lines(optimizer)[0].path == path


def test_a_helper_that_is_called_through_its_module(path):
    def update(weight, gradient):
        shrunk = kso.rules.common.soft_threshold(weight - gradient, 0.25)
        return common.divide_or_zero(shrunk, math.sqrt(4))

    probe = Probe(optimizer_for(update))
    assert_close(probe.step([1, 2], [0.5, 0.875]), [1, 0.125, 0, 1, 1])
    assert lines(probe.optimizer)[0].path == path


def test_a_rule_that_the_kernel_cannot_compile_takes_the_native_path(force):
    force("fused")
    optimizer = optimizer_for(
        lambda w, gradient, learning_rate: w - learning_rate * ops.erf(gradient)
    )
    probe = Probe(optimizer)
    assert_close(probe.step([1, 1], [0.25, 0.75]), [1, 1 - 0.5 * 0.8427008, 1, 1, 1])
    line = lines(optimizer)[0]
    assert line[1:3] == ("rows", "native")
    assert "the rule (NotImplementedError" in line.reason and "keras.ops.erf" in line.reason


def test_state_for_each_row_and_for_the_optimizer(path):
    def update(weight, uses, gradient, rate):
        return weight - rate * gradient / (uses + 1), uses + 1

    def prepare(learning_rate, clock):
        return {"clock": clock * 2, "rate": learning_rate * clock}

    state = [kso.State("uses", per="row"), kso.State("clock", 1.0, per="optimizer")]
    probe = Probe(optimizer_for(update, state, prepare), width=2)
    probe.step([1], [1])
    assert_close(probe.step([1], [1])[2:4], 1 - 0.5 - 1 / 2)
    assert_close(probe.state("uses"), [0, 2, 0, 0, 0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lambda w, g: w,), "named `gradient`"),
        ((lambda w, gradient: w, ["m"]), "list of `kso.State`"),
        ((lambda w, a, b, gradient: w, [kso.State("m")] * 2), "name of its own"),
        ((lambda w, gradient, gamma: w,), r"Set `self\.gamma`"),
        (
            (lambda w, m, gradient: w - gradient, [kso.State("m")]),
            "must return the weight and its 1",
        ),
        ((lambda w, m, gradient: (w - 1, m + gradient), [kso.State("m", per="row")]), "row_mean"),
    ],
)
def test_mistakes_are_named(arguments, message, force):
    force("fused")
    variable = table(np.ones((5, 2)))
    with pytest.raises(ValueError, match=message):
        optimizer_for(*arguments).apply([kso.RowGradient([1], [[1.0, 2.0]])], [variable])
    assert (array(variable) == 1).all()


def test_a_subclass_must_define_its_rule_and_keep_its_arguments():
    class Forgetful(kso.Optimizer):
        def __init__(self, gamma=1.0):
            super().__init__()

    with pytest.raises(NotImplementedError, match="must define `rule"):
        Forgetful().apply([rows([1], [1])], [table()])
    with pytest.raises(ValueError, match=r"Set `self\.gamma`"):
        Forgetful().get_config()


@pytest.mark.parametrize("name", ["embeddings", "kernel"])
def test_state_may_hold_the_old_weight(name, path):
    variable = table(name=name)
    optimizer = optimizer_for(lambda w, old, gradient: (w - gradient, w), [kso.State("old")])
    stepper(optimizer, [variable])([ops.ones((5, 1))])
    assert_close(variable, 0.0, 0)
    assert_close(optimizer.state_of(variable)["old"], 1.0, 0)


class Closing(kso.Optimizer):
    def __init__(self, scale=1.0):
        super().__init__()
        self.scale = scale

    def rule(self):
        return kso.Rule(lambda weight, gradient: weight - self.scale * gradient)


def test_a_rule_that_closes_over_its_optimizer_follows_it(path):
    probe = Probe(Closing(0.5))
    probe.step([1], [1])
    probe.optimizer.scale = 0.25
    assert_close(probe.step([1], [1])[1], 0.25)
    assert lines(probe.optimizer)[0].path == path


def test_such_a_rule_keeps_no_table_alive(force):
    force("fused")
    probe = Probe(Closing())
    probe.step([1], [1])
    assert lines(probe.optimizer)[0].path == "fused"
    references = [weakref.ref(probe.table), weakref.ref(probe.optimizer)]
    del probe
    keras.backend.clear_session()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("name", ["update_step", "assign_sub", "_backend_update_step"])
def test_a_method_that_would_never_be_called_is_refused(name):
    mixin = type("Mixin", (), {name: lambda *arguments: None})
    with pytest.raises(TypeError, match=f"`rule.*its own `{name}`"):
        type("Own", (kso.SGD,), {name: lambda *arguments: None})
    with pytest.raises(TypeError, match="`rule"):
        type("Own", (mixin, kso.SGD), {})
    with pytest.raises(TypeError, match="`rule"):
        setattr(kso.SGD(), name, print)


def test_a_subclass_with_a_build_of_its_own(tmp_path):
    class Late(kso.Optimizer):
        def __init__(self, floor=1.0, scale=None):
            super().__init__()
            self.floor, self.scale = floor, ops.array(0.5) if scale is None else scale

        def build(self, variables):
            self.count = len(variables)
            super().build(variables)

        def rule(self):
            def update(weight, v, gradient, floor, scale):
                return weight - scale * gradient / (v + floor), v + 1

            return kso.Rule(update, [kso.State("v", self.floor * self.count)])

    first, second = Probe(Late()), Probe(Late())
    first.step([1], [4])
    first.model.save_weights(tmp_path / "model.weights.h5")
    second.model.load_weights(tmp_path / "model.weights.h5")
    assert_close(second.step([1], [6])[1], 1 - 1 - 1)
    second.optimizer.floor = 2.0  # it gave the state's first value, but the rule reads it too
    assert_close(second.step([1], [10])[1], -2)
    assert ops.is_tensor(Late.from_config(second.optimizer.get_config()).scale)
