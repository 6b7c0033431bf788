"""Rows whose steps are deferred end where the dense rule would have taken them."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_sparse_opt as kso
from catalog import ASKED_FOR, VARIANTS, make
from helpers import (
    BACKEND,
    SMALL_PATH,
    Probe,
    array,
    assert_close,
    assert_rounded_alike,
    fit,
    lines,
)
from keras_sparse_opt.rules import idle_steps
from oracle import Oracle
from parity import caught_up
from twins import attached, stock

pytestmark = pytest.mark.shared_out

SIZE, WIDTH = 11, 9
# At these betas the idle steps fade too slowly, or the rule has no closed form for them.
OTHER_ARGUMENTS = {"Adamax": {"beta_2": 0.95}, "ProximalAdagrad": {"l2_regularization_strength": 0}}
NO_CLOSED_FORM = ["AdagradDA", "Ftrl", "Ftrl-power"]
DEFERRABLE = [variant for variant in VARIANTS if variant not in NO_CLOSED_FORM]


class Run:
    """An attached model beside the oracle. The loss shows what the look-ups returned."""

    def __init__(self, optimizer, size=SIZE, dtype="float32", **options):
        self.random = np.random.default_rng(0)
        self.probe = Probe(optimizer, 0, size, WIDTH, {"dtype": dtype}, **options)
        self.probe.table.assign(self.random.uniform(-1, 1, (size, WIDTH)))
        self.oracle = Oracle(*ASKED_FOR[optimizer], array(self.probe.table))
        self.average = self.oracle.w
        kso.attach(self.probe.model)

    def step(self, ids, rate, tolerance=3e-5):
        factors = self.random.normal(size=(1, len(ids), 1)).astype("float32")
        self.probe.optimizer.learning_rate = self.oracle.h.lr = float(np.float32(rate))
        loss = self.probe.model.train_on_batch([np.array([ids], "int32"), factors], np.zeros(1))
        assert_close(float(loss), (self.oracle.w[ids] * factors[0]).sum(), 10 * tolerance)
        self.oracle.step(ids, np.broadcast_to(factors[0], (len(ids), WIDTH)))
        kept = 0.75 * (self.oracle.h.t > 1)
        self.average = kept * self.average + (1 - kept) * self.oracle.w

    def wander(self, steps):
        for step in range(steps):  # the last two rows are never used
            ids = self.random.integers(3 if step % 7 else SIZE - 2, size=3)
            self.step(ids, 0.125 * (0.6 + 0.4 * np.cos(step)))

    def check(self, path, tolerance=3e-5):
        optimizer, table = self.probe.optimizer, self.probe.table
        assert lines(optimizer)[0][1:3] == ("rows", path)
        assert_close(table, self.oracle.w, tolerance)
        state = caught_up(optimizer, table, self.oracle.h)
        assert state.keys() == self.oracle.state.keys()
        for name, value in state.items():
            assert_close(value, self.oracle.state[name], tolerance)


def dense(variant, **options):
    options = {"weight_decay": 0.25, **OTHER_ARGUMENTS.get(variant, {}), **options}
    return make(variant, lazy=False, **options)


# Where each model must be compiled, one variant stands for each way to idle.
ONE_OF_EACH = """SGD KerasMomentum Momentum-nesterov ProximalSGD ProximalAdagrad RMSprop-centered
    RMSprop-momentum AdamW RowwiseAdam Adamax Nadam Lion""".split()  # noqa: SIM905


@pytest.mark.parametrize("variant", DEFERRABLE if BACKEND == "torch" else ONE_OF_EACH)
def test_every_rule_with_weight_decay_and_a_changing_rate(variant, force, short_history):
    force("fused")
    run = Run(dense(variant))
    run.wander(15)
    run.check("fused")


@pytest.mark.only("torch")  # it needs no compiling, and the formula is the same everywhere
@pytest.mark.parametrize("variant", DEFERRABLE)
def test_every_rule_on_tensors_and_without_decay(variant, force, short_history):
    force("native")
    run = Run(dense(variant, weight_decay=0.0))
    run.wander(12)
    run.check("native")


@pytest.mark.parametrize("variant", ["RowwiseAdam", "Nadam"])
def test_the_tensor_engines(variant, force, short_history):
    path = "native" if variant == "RowwiseAdam" else "portable"
    force(path)
    run = Run(dense(variant), jit_compile=BACKEND != "torch")
    run.wander(15)
    run.check(path)


@pytest.mark.parametrize(
    "variant", ["Nadam", *["AdamW", "Lion", "Momentum-nesterov", "RMSprop"] * (BACKEND == "torch")]
)
def test_the_moving_average(variant, force, short_history):
    force("fused")
    run = Run(dense(variant, use_ema=True, ema_momentum=0.75))
    run.wander(15)
    run.check("fused")
    run.probe.optimizer.finalize_variable_values([run.probe.table])
    assert_close(run.probe.table, run.average)


def test_the_moving_average_of_a_lazy_rule(short_history):
    run = Run(make("AdamW", use_ema=True, ema_momentum=0.75))
    run.wander(15)
    run.check(SMALL_PATH)
    run.probe.optimizer.finalize_variable_values([run.probe.table])
    assert_close(run.probe.table, run.average)


def test_float64(x64, force, short_history):
    force("fused")
    run = Run(dense("KerasMomentum", weight_decay=0.0), dtype="float64")
    run.wander(15)
    run.check("fused", 1e-7)  # the model's output is float32, and so is the rate


@pytest.mark.parametrize(("dtype", "path"), [("bfloat16", "fused"), ("float16", "native")])
def test_16_bit_rows_move_by_less_than_their_spacing(dtype, path, force):
    """Rounding to nearest would leave them at 1."""
    force(path)
    probe = Probe(kso.SGD(1.0, weight_decay=2.0**-16, lazy=False), 1, 500, 8, {"dtype": dtype})
    kso.attach(probe.model)
    inputs = [np.zeros((1, 2), "int32"), np.zeros((1, 2, 1), "float32")]
    for _ in range(8):
        probe.model.train_on_batch(inputs, np.zeros(1))
    looked_up = array(probe.layer(np.arange(500)))
    assert 1 - array(probe.table).mean() == pytest.approx(8 * 2.0**-16, rel=0.3)
    assert_rounded_alike(looked_up, array(probe.table))


@pytest.mark.only("jax")  # the quickest; the others go round a short history in the tests above
def test_a_run_longer_than_the_history():
    """At Keras's settings, with rows that are used once and then idle for good."""
    steps, size = 4400, 8200
    random = np.random.default_rng(0)
    rate = keras.optimizers.schedules.CosineDecay(0.01, steps, alpha=0.1)
    probe = Probe(kso.AdamW(rate, 0.01, lazy=False), 1, size)
    kso.attach(probe.model)
    ids = random.integers(size, size=(steps, 2)).astype("int32")
    factors = random.normal(size=(steps, 2, 1)) * 10.0 ** random.uniform(-7, 0, (steps, 1, 1))
    probe.model.fit([ids, factors.astype("float32")], np.zeros(steps), 1, shuffle=False, verbose=0)

    arguments = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7, "weight_decay": 0.01}
    oracle = Oracle("AdamW", {"learning_rate": 0, "lazy": False, **arguments}, np.ones((size, 1)))
    for step in range(steps):
        oracle.h.lr = 0.01 * (0.1 + 0.45 * (1 + np.cos(np.pi * step / steps)))
        oracle.step(ids[step], factors[step])
    assert lines(probe.optimizer)[0].update == "rows"
    assert_close(probe.table, oracle.w, 1e-5)


@pytest.mark.only("torch")
@pytest.mark.parametrize("name", ["Adam", "Adamax", "Nadam"])
@given(
    betas=st.sampled_from([(0.9, 0.999), (0.9, 0.99), (0.9, 0.98), (0.95, 0.99), (0.5, 0.9)]),
    born=st.sampled_from([1, 10, 1000]),
    gap=st.integers(1, 60),
    rates=st.lists(st.floats(0.1, 1), min_size=1, max_size=4),
)
def test_the_error_is_within_a_ten_thousandth_of_the_distance(name, betas, born, gap, rates):
    """In float32, for gradients from far below epsilon to far above it."""
    optimizer = getattr(kso, name)(1.0, *betas, lazy=False)
    rule, scales = optimizer.rule(), 10.0 ** np.arange(-11, 1, 0.25)
    arguments = {"learning_rate": 0, "epsilon": 1e-7, "lazy": False}
    arguments["beta_1"], arguments["beta_2"] = betas
    oracle = Oracle(name, arguments, np.zeros(len(scales)))
    state = [scales, scales if name == "Adamax" else scales**2]
    oracle.state, oracle.h.t = dict(zip(oracle.state, map(np.copy, state), strict=True)), born
    oracle.h.past = [betas[0]] * born

    own = idle_steps.IdleSteps(1, rule.idle, False, False)
    past = {key: keras.ops.full((1,), value, "float32") for key, value in own.start.items()}
    product = np.prod([betas[0] * (1 - 0.5 * 0.96**t) for t in range(1, born + 1)])
    for step in range(gap):
        oracle.h.lr = rates[step * len(rates) // gap]
        oracle.dense_step(np.zeros(len(scales)))
        known = {**arguments, "learning_rate": oracle.h.lr, "step": oracle.h.t, "amsgrad": False}
        known["u_product"] = product
        known.update(rule.prepare(**{key: known[key] for key in rule.prepare_inputs}))
        past, product = idle_steps.advance(own, lambda f: f, past, known), known["u_product"]
    values = [keras.ops.array(each, "float32") for each in (0 * scales, *state)]
    moved = rule.idle.catch_up(*values, *[None] * (name == "Adam"), past)[0]
    np.testing.assert_allclose(array(moved), oracle.w, rtol=1e-4)


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    ("variant", "options", "why"),
    [
        ("Ftrl", {}, "doesn't state its idle steps"),
        ("ProximalAdagrad", {}, "l2 has no closed form"),
        ("Adam", {"beta_1": 0.9, "beta_2": 0.9}, "fade too slowly"),
        ("ProximalSGD", {"use_ema": True, "ema_momentum": 0.75}, "`use_ema` has no closed form"),
    ],
)
def test_what_cannot_be_deferred_takes_the_whole_pass(variant, options, why):
    run = Run(make(variant, lazy=False, **options))
    run.wander(3)
    (line,) = lines(run.probe.optimizer)
    assert line.update == "dense"
    assert why in line.reason
    assert_close(run.probe.table, run.oracle.w)


def leaky(weight, trail, gradient, learning_rate, leak):
    trail = leak * trail + gradient
    return weight - learning_rate * trail, trail


def advance(past, kept, learning_rate, leak):
    left = past["left"] * leak
    return {"left": left, "gone": past["gone"] * kept + learning_rate * left}


def catch_up(weight, trail, past):
    return weight - past["gone"] * trail, past["left"] * trail


class Leaky(kso.Optimizer):
    """Classical momentum, as a user would write it."""

    def __init__(self, advance=advance, **kwargs):
        super().__init__(0.125, lazy=False, weight_decay=0.25, **kwargs)
        self.leak, self.advance = 0.6, advance
        ASKED_FOR[self] = ASKED_FOR[dense("Momentum")]

    def rule(self):
        idle = kso.Idle({"left": 1.0, "gone": 0.0}, self.advance, catch_up)
        return kso.Rule(leaky, [kso.State("accumulator")], idle=idle)


def test_a_rule_of_ones_own(force, short_history):
    force("fused")
    run = Run(Leaky())
    run.wander(12)
    run.check("fused")


def test_idle_steps_that_forget_the_decay_are_not_trusted():
    run = Run(Leaky(lambda past, learning_rate, leak: advance(past, 1.0, learning_rate, leak)))
    with pytest.warns(kso.DenseGradientWarning, match="doesn't give what its `update` gives"):
        run.wander(5)
    assert_close(run.probe.table, run.oracle.w)


@pytest.mark.only("torch")
def test_idle_steps_that_are_declared_wrongly():
    with pytest.raises(ValueError, match="`start` must be a dict"):
        kso.Idle([1.0], advance, catch_up)
    with pytest.raises(ValueError, match="not `still_when_idle`"):
        kso.Rule(leaky, [kso.State("a")], still_when_idle=True, idle=Leaky().rule().idle)
    with pytest.raises(ValueError, match="must return the numbers that `start` names"):
        Run(Leaky(lambda past: {})).wander(1)


@pytest.mark.only("jax", "torch")  # one flushes denormal numbers, as TensorFlow does, and one not
@pytest.mark.parametrize("beta_2", [0.25, 0.55])
def test_lion_stops_where_the_dense_rule_does(beta_2, short_history):
    """An idle row moves at full speed until its mean underflows, if it ever does."""

    def trained(make):
        model = make(lambda: keras.optimizers.Lion(2.0**-10, beta_2=beta_2))
        x = np.array([[0, 1, 2]] + [[3, 3, 3]] * 199, "int32")
        return fit(model, x, np.ones((200, 1), "float32"), 1)

    ours = trained(attached)
    assert (lines(ours.optimizer)[0].update == "dense") == (BACKEND == "torch" and beta_2 < 0.5)
    assert_close(array(ours.weights[0])[:3], array(trained(stock).weights[0])[:3], 1.1 * 2.0**-10)
