"""Attached `Muon`, `ScheduleFreeAdamW` and `Adafactor`, beside stock Keras on dense gradients."""

import importlib
import inspect
import pickle
from unittest import mock

import keras
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import keras_sparse_opt as kso
from catalog import multi
from helpers import (
    BACKEND,
    array,
    assert_close,
    assert_same_weights,
    bag_data,
    bag_model,
    densely,
    fit,
    line_of_table,
    lines,
)
from keras_sparse_opt.checkpoints import reading
from keras_sparse_opt.core.stock import leaves_of
from keras_sparse_opt.models.conversion import why_unknown
from keras_sparse_opt.optimizers.hybrids import SIDES
from test_attach import Nested
from twins import X, Y, attached, compiled, is_pending, steps, stock, twins

pytestmark = pytest.mark.shared_out
makes_a_table = importlib.import_module(f"on_{BACKEND}.allocations").makes_a_table

ARGUMENTS = {
    "Muon": {"adam_weight_decay": 0.2, "adam_lr_ratio": 0.5, "adam_beta_1": 0.8, "epsilon": 1e-3},
    "ScheduleFreeAdamW": {"weight_decay": 0.1, "warmup_steps": 4, "beta_1": 0.7, "epsilon": 1e-3},
    "Adafactor": {"weight_decay": 0.1, "clip_threshold": 0.6},
    "Adafactor with no decay": {"clip_threshold": 0.6},  # under which idle weights stay still
}
each_kind = pytest.mark.parametrize("kind", SIDES)
each_rule = pytest.mark.parametrize("kind", ARGUMENTS)


def maker(kind, rate=0.05, **options):
    return lambda: getattr(keras.optimizers, kind.split()[0])(rate, **ARGUMENTS[kind] | options)


def assert_same_state(ours, theirs, tolerance=2e-5):
    assert_same_weights(ours, theirs, tolerance)
    for pair in zip(ours.optimizer.variables, theirs.optimizer.variables, strict=True):
        scale = max(np.abs(array(pair[1])).max(), 1e-20)  # second moments are tiny
        assert_close(array(pair[0]) / scale, array(pair[1]) / scale, 5 * tolerance)


def test_every_optimizer_of_keras_is_classified():
    base = keras.optimizers.Optimizer
    classes = [c for c in vars(keras.optimizers).values() if inspect.isclass(c)]
    plain = [c for c in classes if issubclass(c, base) and c is not base]
    assert {c.__name__ for c in plain if why_unknown(object.__new__(c))} == {"Lamb"}


@each_rule
@pytest.mark.everywhere
def test_300_steps_with_a_schedule_and_long_idle_rows(kind, force):
    force("fused")
    rate = keras.optimizers.schedules.CosineDecay(0.02, 300, 0.1)
    ids, targets = bag_data(600, 60)
    ids[20:-20] %= 10  # most rows idle for 280 steps
    ours, theirs = (
        make(maker(kind, rate, adam_beta_2=0.99) if kind == "Muon" else maker(kind, rate), model)
        for model in [lambda: bag_model(60)]
        for make in (attached, compiled)
    )
    densely(theirs.optimizer).is_oracle = False  # compiled, as there are many steps
    theirs.optimizer.build(theirs.trainable_variables)  # in a trace, z would start at zero
    fit(ours, ids, targets, 2), fit(theirs, ids, targets, 2)
    assert line_of_table(ours)[1:3] == ("rows", "fused")
    assert line_of_table(ours).idle_rows == "deferred"
    assert {line.path for line in lines(ours.optimizer)[1:]} == {"stock"}
    assert_same_state(ours, theirs, 1e-4)


@each_rule
def test_on_every_path(kind, path, short_history):
    ours, theirs = twins(maker(kind))
    steps([ours, theirs], 14)
    assert is_pending(ours)
    assert_same_state(ours, theirs)


OPTIONS = {
    "global norm": {"global_clipnorm": 0.1},
    "clipvalue": {"clipvalue": 0.02},
    "accumulation": {"gradient_accumulation_steps": 3},
    "clipped accumulation": {"gradient_accumulation_steps": 2, "global_clipnorm": 0.1},
    "average": {"use_ema": True, "ema_overwrite_frequency": 4, "weight_decay": None},
    "loss scale": {"loss_scale_factor": 8.0},
}


@each_kind
@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_spans_both_shares(kind, option, always_logged, always_pooled):
    ours, theirs = twins(maker(kind, **OPTIONS[option]))
    steps([ours, theirs], 10)
    assert is_pending(ours)
    assert_same_weights(ours, theirs)


@each_rule
@pytest.mark.parametrize("pooled", [True, "stacked"])
def test_with_our_layers_under_a_loss_scale(kind, pooled):
    def wrapped():
        return keras.optimizers.LossScaleOptimizer(maker(kind)(), 4.0, 3)

    ours, theirs = twins(wrapped, lambda: bag_model(40, pooled=pooled))
    steps([ours, theirs], 5)
    assert is_pending(ours)
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize(
    ("kind", "options", "layer", "reason"),
    [
        ("Muon", {"exclude_embeddings": False}, {}, "orthogonalises"),
        ("ScheduleFreeAdamW", {"use_ema": True}, {}, "`use_ema` has no closed form"),
        ("Adafactor", {}, {"embeddings_constraint": keras.constraints.MaxNorm(1, 1)}, "constraint"),
        ("Muon", {"gradient_accumulation_steps": 2}, {"dtype": "bfloat16"}, "16 bits"),
    ],
)
def test_what_has_no_exact_form_takes_keras_own_step(kind, options, layer, reason):
    ours, theirs = twins(maker(kind, **options), lambda: bag_model(**layer))
    steps([ours, theirs], 4)
    assert line_of_table(ours)[1:3] == ("dense", "stock")
    assert reason in line_of_table(ours).reason
    assert "lazy" not in line_of_table(ours).reason
    assert_same_weights(ours, theirs, 2**-6 if "dtype" in layer else 2e-5)


@each_rule
@pytest.mark.everywhere
def test_a_step_allocates_nothing_the_size_of_the_table(kind, real_sizes):
    model, data = attached(maker(kind), lambda: bag_model(300_000, 8)), bag_data(64, 300_000)
    assert not makes_a_table(model, *data)
    assert line_of_table(model).update == "rows"


@each_kind
@pytest.mark.parametrize("accumulation", [None, 2])
@pytest.mark.filterwarnings("ignore:Skipping variable loading")  # from a pickle, as without us
def test_it_is_taken_over_saved_and_given_back_as_keras_own(kind, accumulation, tmp_path):
    make = maker(kind, gradient_accumulation_steps=accumulation)
    ours, theirs = compiled(make), stock(make)
    densely(optimizer := ours.optimizer).build(ours.trainable_variables)
    steps([ours, theirs], 3)
    vars(optimizer).pop("apply", None), vars(optimizer).pop("is_oracle", None)
    names = set(vars(optimizer))
    kso.attach(ours)
    assert ours.optimizer is optimizer
    assert isinstance(optimizer, getattr(keras.optimizers, kind))
    steps([ours, theirs], 4, 3)
    ours.save(tmp_path / "model.keras")
    ours.save_weights(tmp_path / "model.weights.h5")
    loaded, resumed = keras.models.load_model(tmp_path / "model.keras"), attached(make)
    assert type(loaded.optimizer) is type(theirs.optimizer)
    assert type(pickle.loads(pickle.dumps(optimizer))) is type(theirs.optimizer)
    assert_same_state(loaded, theirs)
    steps([resumed], 2)
    resumed.load_weights(tmp_path / "model.weights.h5")
    steps([ours, theirs, resumed], 4, 7)
    assert_same_weights(resumed, theirs)
    kso.detach(ours)
    assert (type(optimizer), set(vars(optimizer))) == (type(theirs.optimizer), names)
    assert_same_state(ours, theirs)


@each_rule
def test_checkpoints_resume_serve_and_open_unattached(kind, tmp_path):
    ours, theirs = twins(maker(kind), lambda: bag_model(600))
    checkpoints = kso.Checkpoints(ours, tmp_path)
    for first in (0, 3):
        steps([ours, theirs], 3, first)
        checkpoints.save()
    assert is_pending(ours)
    others = [make(maker(kind), lambda: bag_model(600)) for make in (attached, stock)]
    for model in others:
        assert kso.Checkpoints(model, tmp_path).restore() == 6
    server = bag_model(600)
    with mock.patch.object(reading, "SavedSteps", wraps=reading.SavedSteps) as catch_up:
        assert kso.Checkpoints(server, tmp_path).restore() == 6
    assert catch_up.called != ("no decay" in kind)
    assert_same_weights(server, theirs)
    steps([theirs, *others], 3, 6)
    for model in others:
        assert_same_weights(model, theirs)


def set_rows(variable, ids, values):
    new = array(variable)
    new[ids] = values
    variable.assign(new.astype("float32"))


def reset_by_hand(model, ids):
    table = model.weights[0]
    for variable in (each for each in model.optimizer.variables if each.shape[:1] == (20,)):
        is_copy = "Free" in type(model.optimizer).__name__ and "momentum" in variable.name
        set_rows(variable, ids, array(table)[ids] if is_copy else 0)


def switch(model, to_evaluation):
    """A schedule-free model is evaluated at the average x, where y = (1 - b) z + b x."""
    table, beta = model.weights[0], model.optimizer.beta_1
    y, z = array(table), array(model.optimizer.variables[2])
    new = (y - (1 - beta) * z) / beta if to_evaluation else (1 - beta) * z + beta * y
    table.assign(new.astype("float32"))


@each_kind
def test_any_order_of_steps_writes_and_resets(kind):
    ours, theirs = twins(maker(kind))
    steps([ours, theirs], 1)
    actions = ["step", "step", "scale", "reset", "rate", *["switch"] * ("Free" in kind)]

    @settings(max_examples=6, suppress_health_check=list(HealthCheck))
    @given(
        st.lists(st.tuples(st.sampled_from(actions), st.integers(0, 11)), min_size=3, max_size=6)
    )
    def check(program):
        for action, number in program:
            steps([ours, theirs], 1, number)
            if action == "reset":
                ours.optimizer.reset_rows(ours.weights[0], X[number])
                reset_by_hand(theirs, X[number])
            for model in (ours, theirs):
                if action == "scale":
                    set_rows(model.weights[0], [number, 19], 1 + number / 4)
                elif action == "rate":
                    model.optimizer.learning_rate = 0.002 * (1 + number)
                elif action == "switch":
                    switch(model, True)
                    model.predict_on_batch(X[:2])
                    switch(model, False)
        steps([ours, theirs], 2)
        assert_same_weights(ours, theirs, 1e-4)

    check()


def test_schedule_free_is_evaluated_at_its_average():
    ours, theirs = twins(maker("ScheduleFreeAdamW"))
    steps([ours, theirs], 6)
    before = theirs.predict_on_batch(X)
    for model in (ours, theirs):
        switch(model, True)
    assert not np.allclose(before, theirs.predict_on_batch(X), atol=1e-3)
    assert_close(ours.predict_on_batch(X), theirs.predict_on_batch(X))


@each_kind
@pytest.mark.only("tensorflow")  # the others build it before
def test_a_model_that_is_built_in_its_first_step(kind):
    ours, theirs = twins(maker(kind), Nested)
    assert_same_weights(fit(ours, X, Y), fit(theirs, X, Y))


@each_kind
@pytest.mark.parametrize("how", ["jit_compile", "run_eagerly", "mixed_float16", "multi", "float64"])
def test_as_users_train(kind, how, policy, x64):
    """With an exclusion from decay, and a callback that lowers the rate."""

    def make():
        optimizer = maker(kind)()
        optimizer.exclude_from_weight_decay(var_names=["kernel"])
        return multi(optimizer, keras.optimizers) if how == "multi" else optimizer

    def lower(epoch, logs):
        leaves_of(callback.model.optimizer)[0].learning_rate = 0.02

    if how == "jit_compile" and BACKEND == "torch":
        how = None  # test_costs.py has torch's compiler
    policy(how if how == "mixed_float16" else "float32")
    layer = {"dtype": "float64" if how == "float64" else "float32"}
    options = {how: True} if how in ("jit_compile", "run_eagerly") else {}
    ours, theirs = twins(make, lambda: bag_model(**layer), **options)
    for model in (ours, theirs):
        callback = keras.callbacks.LambdaCallback(on_epoch_end=lower)
        fit(model, X[:12], Y[:12], epochs=2, callbacks=[callback])
    assert_same_weights(ours, theirs, 2e-3 if how == "mixed_float16" else 2e-5)


@each_kind
def test_eviction_resets_the_freed_rows(kind):
    table = kso.layers.DynamicEmbedding(40, 2)
    model = keras.Sequential([keras.Input((2,), dtype="int32"), table])
    model.compile(maker(kind)(), "mse")
    kso.attach(model)
    for ids in ([1, 2], [3, 4], [3, 4]):
        model.train_on_batch(kso.keys(ids), np.ones((2, 2), "float32"))
    rows = table._id_map.idle_rows(2)
    assert kso.evict(model, 2) == 2
    for role, state in model.optimizer.state_of(table.embeddings).items():
        is_copy = (kind, role) == ("ScheduleFreeAdamW", "momentum")
        assert_close(array(state)[rows], array(table.embeddings)[rows] if is_copy else 0, 0)


def test_what_a_hybrid_refuses():
    model = attached(maker("Adafactor"))
    steps([model], 1)
    for name, value in {"lazy": True, "table_l2": 0.1, "frozen_rows": [0]}.items():
        with pytest.raises(ValueError, match=f"Expected {name}=.*MultiOptimizer"):
            setattr(model.optimizer, name, value)
    with pytest.raises(ValueError, match="named after its variable"):
        kso.warm_start(attached(maker("Adafactor")), model)
    with pytest.raises(ValueError, match=r"Received: `Muon`.*kso.attach"):
        kso.from_keras(keras.optimizers.Muon())
    bad = compiled(maker("Adafactor", epsilon_1=-1.0))
    bad.optimizer.build(bad.trainable_variables)
    names = set(vars(bad.optimizer))
    with pytest.raises(ValueError, match="epsilon_1"):
        kso.attach(bad)
    assert (type(bad.optimizer), set(vars(bad.optimizer))) == (keras.optimizers.Adafactor, names)


def test_a_class_whose_step_was_replaced_is_refused(monkeypatch):
    class Own(keras.optimizers.Adafactor):
        pass

    monkeypatch.setattr(keras.optimizers.Adafactor, "update_step", lambda *arguments: None)
    with pytest.raises(TypeError, match="its own `update_step`"):
        kso.attach(model := compiled(Own))
    assert type(model.optimizer) is Own


@pytest.mark.parametrize("kind", ["Muon", "ScheduleFreeAdamW"])
def test_warm_start_carries_the_state(kind):
    (ours, theirs), new = twins(maker(kind)), attached(maker(kind), lambda: bag_model(30, seed=5))
    steps([ours, theirs], 3)
    kso.warm_start(new, ours)
    steps([new, theirs], 3, 3)
    assert_close(array(new.weights[0])[:20], array(theirs.weights[0]))


def subclass_of(parent):
    @keras.saving.register_keras_serializable(parent.__name__)
    class Mine(parent):
        """It changes nothing of the step."""

        LABEL: str = "mine"

        def __init__(self, steps=3):
            super().__init__(0.05)
            self.steps, self._notes = steps, ["made"]

        def note(self, text):
            self._notes = [*self._notes, text]
            return list(self._notes)

        def get_config(self):
            return {"steps": self.steps}

    return Mine


@pytest.mark.parametrize("parent", ["AdamW", "Muon"])
def test_a_subclass_that_keeps_the_step_attaches_as_its_parent(parent, tmp_path):
    cls = subclass_of(getattr(keras.optimizers, parent))
    ours, theirs = twins(cls)
    steps([ours, theirs], 4)
    assert is_pending(ours)
    optimizer = ours.optimizer
    assert (optimizer.LABEL, optimizer.steps, optimizer.note("a")) == ("mine", 3, ["made", "a"])
    assert not hasattr(optimizer, "nothing")
    ours.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras").optimizer
    assert (type(loaded), loaded.iterations.numpy()) == (cls if parent == "Muon" else kso.AdamW, 4)
    kso.detach(ours)
    assert (type(optimizer), optimizer.note("b")) == (cls, ["made", "a", "b"])
    assert_same_state(ours, theirs)


def overriding(name, member):
    return lambda: type("Mine", (keras.optimizers.Adam,), {name: member})()


def with_a_variable():
    optimizer = type("Mine", (keras.optimizers.Adam,), {})()
    optimizer.count = keras.Variable(0.0)
    return optimizer


def lamb_among_others():
    routes = kso.OptimizerMap(keras.optimizers.Lamb(), {".*embeddings": keras.optimizers.Adam()})
    return keras.optimizers.MultiOptimizer(routes)


@pytest.mark.parametrize(
    ("make", "received"),
    [
        (lambda: keras.optimizers.Lamb(0.01, loss_scale_factor=4.0), "Lamb"),
        (lambda: keras.optimizers.Lamb(keras.optimizers.schedules.CosineDecay(0.1, 9)), "Lamb"),
        (lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Lamb()), "Lamb"),
        (lamb_among_others, "Lamb"),
        (overriding("update_step", lambda *a: keras.optimizers.Adam.update_step(*a)), "update_st"),
        (with_a_variable, "its own `count`"),
    ],
)
def test_the_error_for_an_unknown_one_has_a_line_that_works(make, received):
    model = compiled(make)
    with pytest.raises(ValueError, match=f"Received: .*{received}") as error:
        kso.attach(model)
    names = {"kso": kso, "keras": keras, "model": model}
    exec(str(error.value).splitlines()[-1].strip(), names)
    model.compile(names["optimizer"], "mse")
    kso.attach(model)
    steps([model], 2)
    assert is_pending(model)
    assert {line.name: line.path == "stock" for line in lines(model.optimizer)} == {
        weight.path: "embeddings" not in weight.path for weight in model.weights
    }
