"""`gradient_accumulation_steps`, whose updating step takes its rows from a log of their ids."""

import keras
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import keras_sparse_opt as kso
from catalog import ASKED_FOR, CLASSES, make
from helpers import (
    BACKEND,
    Probe,
    array,
    assert_close,
    assert_same_weights,
    bag_model,
    fit,
    lines,
    rows,
    snapshot,
    stepper,
    table,
)
from keras_sparse_opt.training.id_log import IdLog
from oracle import Oracle
from twins import X, Y, adamw, attached, compiled, is_pending, steps, stock

pytestmark = [pytest.mark.shared_out, pytest.mark.usefixtures("always_logged")]


def test_by_hand(path):
    probe = Probe(kso.Adagrad(0.1, 0.0, gradient_accumulation_steps=2))
    assert_close(probe.step([1], [2]), 1.0, 0)
    assert lines(probe.optimizer)[0][1:3] == ("rows", path)
    assert_close(probe.step([1, 2], [4, 6]), [1, 0.9, 0.9, 1, 1])
    assert_close(probe.state("accumulator"), [0, 9, 9, 0, 0])
    assert lines(probe.optimizer)[0][1:3] == ("rows", path)


@pytest.mark.parametrize("variant", CLASSES if BACKEND == "torch" else ["AddSign", "Nadam"])
def test_it_equals_a_step_on_the_union(variant, force):
    force("fused")
    micro = [([0, 1], [1, 2]), ([1, 3], [-2, 0]), ([2, 2], [1, 1]), ([0, 2], [3, 1])]
    ours, reference = table(), table()
    step = stepper(make(variant, gradient_accumulation_steps=2), [ours])
    for ids, values in micro:
        step([rows(ids, values)])
    step = stepper(make(variant), [reference])
    for (ids, values), (more_ids, more_values) in zip(micro[::2], micro[1::2], strict=True):
        step([rows(ids + more_ids, np.array(values + more_values) / 2)])
    assert_close(ours, array(reference))


@pytest.mark.parametrize(
    "options", [{}, {"lazy": False}, {"lazy": False, "momentum": 0.5}], ids=str
)
def test_missing_gradients(options):
    def run(accumulation, steps):
        variables = [table(), table(), table(name="other")]
        optimizer = kso.RMSprop(0.1, gradient_accumulation_steps=accumulation, **options)
        optimizer.build(variables)
        for step in steps:
            optimizer.apply([rows([1], [g]) for g in step.values()], [variables[i] for i in step])
        return np.array(snapshot(*variables))

    # The first is missing from an updating step, and the second from a whole update.
    micro = [{0: 2, 1: 2}, {2: 2}, {0: 2}, {0: 2}, {1: 2}, {2: 2}]
    assert_close(run(2, micro), run(None, [{0: 1, 1: 1, 2: 1}, {0: 2}, {1: 1, 2: 1}]))


def test_decay_reaches_a_variable_that_only_an_earlier_run_saw():
    variables = [table(), table(name="other")]
    first, resumed = (kso.SGD(0.5, weight_decay=1.0, gradient_accumulation_steps=2) for _ in "ab")
    for optimizer in (first, resumed):
        optimizer.build(variables)
    first.apply([rows([1], [0])], variables[:1])
    resumed.set_weights([variable.numpy() for variable in first.variables])
    resumed.apply([rows([1], [0])], variables[1:])
    assert_close(variables[0], [1, 0.5, 1, 1, 1])


@pytest.mark.parametrize("xla", [False, True] if BACKEND == "tensorflow" else [False])
def test_the_update_visits_the_logged_rows_alone_unless_the_log_is_in_doubt(xla):
    variable, optimizer = table(np.ones((9, 1))), kso.SGD(1.0, gradient_accumulation_steps=2)
    optimizer.build([variable])
    step = optimizer.apply if BACKEND == "jax" else stepper(optimizer, [variable], xla)
    buffer, seen = (v for v in optimizer.variables if v.name.endswith(("accumulator", "seen")))
    planted = np.eye(9, dtype="float32")[8]
    keras.Variable.assign(buffer, planted[:, None])  # unseen by the optimizer
    keras.Variable.assign(seen, planted)
    for ids in ([1, 2], [2, 3]):
        step([rows(ids, [1, 1])])
    assert_close(variable, [1, 0.5, 0, 0.5, 1, 1, 1, 1, 1])
    seen.assign(planted)
    for ids in ([4, 4], [4, 4]):
        step([rows(ids, [1, 1])])
    assert_close(variable, [1, 0.5, 0, 0.5, -1, 1, 1, 1, 0])


@pytest.mark.parametrize(
    ("forced", "pooled", "options"),
    [("fused", False, {"global_clipnorm": 0.3}), ("native", True, {})],
    ids=["clipped", "bags"],
)
def test_attached_it_equals_keras(forced, pooled, options, force, short_history):
    def optimizer():
        rate = keras.optimizers.schedules.CosineDecay(0.1, 40)
        return adamw(rate, gradient_accumulation_steps=2, **options)

    force(forced)
    ours, theirs = pair = attached(optimizer, lambda: bag_model(pooled=pooled)), stock(optimizer)
    steps(pair, 9)
    assert is_pending(ours) and lines(ours.optimizer)[0][1:3] == ("rows", forced)
    for model in pair:  # the log is lost halfway, so the next update finds its rows by a pass
        model.set_state_tree(model.get_state_tree())
    steps(pair, 12, 9)
    assert_same_weights(ours, theirs)


def test_the_saved_file_has_no_log_and_resumes_halfway(tmp_path, monkeypatch):
    def new():
        return compiled(lambda: kso.Adagrad(0.1, gradient_accumulation_steps=3))

    first, second = fit(new(), X[:8], Y[:8], 2), fit(new(), X[16:], Y[16:], 2)
    first.save_weights(tmp_path / "model.weights.h5")
    first.optimizer.save_own_variables(logged := {})
    second.load_weights(tmp_path / "model.weights.h5")
    assert_same_weights(*(fit(model, X[8:], Y[8:], 2) for model in (first, second)))
    monkeypatch.setattr("keras_sparse_opt.training.accumulation.SMALL_TABLE", 1000)
    (plain := new()).optimizer.build(plain.trainable_variables)
    plain.optimizer.save_own_variables(unlogged := {})
    assert bytes(logged["layout"]) == bytes(unlogged["layout"]) and logged.keys() == unlogged.keys()


@settings(
    max_examples=60 if BACKEND == "torch" else 4,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    variant=st.sampled_from(CLASSES),
    options=st.fixed_dictionaries(
        {}, optional={"clipnorm": st.just(0.5), "table_l2": st.just(0.1)}
    ),
    batches=st.lists(
        st.tuples(st.sampled_from([1, 2, 5]), st.sampled_from(["rows", "rows", "dense", "reset"])),
        min_size=6,
        max_size=6,
    ),
)
def test_batches_of_any_size_and_form_match_numpy(variant, options, batches):
    """Three of the largest overflow the log."""
    random = np.random.default_rng(0)
    variable = table(random.uniform(-1, 1, (12, 2)))
    optimizer = make(variant, lazy=True, gradient_accumulation_steps=3, **options)
    step, (name, arguments) = stepper(optimizer, [variable]), ASKED_FOR[optimizer]
    oracle, waiting = Oracle(name, arguments, array(variable)), []
    for count, (size, form) in enumerate(batches):
        ids, values = random.integers(11, size=size), random.normal(size=(size, 2)).astype("f")
        waiting += zip(ids, values / 3, strict=True)
        np.add.at(dense := np.zeros((12, 2), "float32"), ids, values)
        step([dense if form == "dense" else kso.RowGradient(ids.astype("int32"), values)])
        if count % 3 == 2:
            oracle.step(*map(np.array, zip(*waiting, strict=True)))
            waiting.clear()
        elif form == "reset" and count < 2:  # while no row has any other state
            optimizer.reset_rows(variable, ids[:1])
            waiting = [each for each in waiting if each[0] != ids[0]]
    assert_close(variable, oracle.w, 1e-4)


@pytest.mark.cpu
@pytest.mark.everywhere
@pytest.mark.parametrize("options", [{}, {"global_clipnorm": 0.5}], ids=str)
def test_the_kernel_reads_the_buffer_unless_the_mean_is_needed(options, force, monkeypatch):
    force("fused")
    gathers, real = [], IdLog.mean
    monkeypatch.setattr(IdLog, "mean", lambda *given: gathers.append(1) or real(*given))
    models = [f(lambda: adamw(gradient_accumulation_steps=2, **options)) for f in (attached, stock)]
    steps(models, 7)
    assert is_pending(models[0])
    assert bool(gathers) == bool(options)
    assert_same_weights(*models)
