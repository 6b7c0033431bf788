import inspect
from unittest import mock

import jax

import hlo
from keras_sparse_opt.core.keras_internals import stored_value
from keras_sparse_opt.runtime import dispatch
from keras_sparse_opt_jax.tracing import carrying

USUAL_EMITTERS = {"xla_cpu_use_fusion_emitters": True} if jax.__version__[:5] == "0.10." else {}


def train_state(model):
    groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    return tuple(list(map(stored_value, group)) for group in groups)


def compiled_step(model, x, y):
    """The very program that `fit` runs, from the emitters that a user gets."""
    model._symbolic_build(data_batch=(x, y))
    model.make_train_function()
    function = getattr(model.train_function, "deferring", model.train_function)
    step = inspect.getclosurevars(function).nonlocals["step_function"]
    carried = getattr(model.train_function, "state", None)
    with carrying(carried.tables if carried else []):
        state = train_state(model)
    return step.lower(state, jax.device_put((x, y, None))).compile(USUAL_EMITTERS)


def makes_a_table(model, x, y, size=None):
    if model.run_eagerly:  # there is no program to read, so see if the table has moved
        before = model.weights[0].value
        address = before.unsafe_buffer_pointer()
        model.train_on_batch(x, y)
        return model.weights[0].value.unsafe_buffer_pointer() != address
    text = compiled_step(model, x, y).as_text()
    return bool(hlo.large_results(text, size or model.weights[0].shape[0]))


def peak_bytes(function):
    """What the programs that it compiles hold beside their arguments."""
    dispatch._replays.clear()  # so that it shares none with an earlier call
    with mock.patch.object(jax.stages.Lowered, "compile", autospec=True) as spy:
        spy.side_effect = lambda lowered: programs.append(compile_(lowered)) or programs[-1]
        programs = []
        function()
    sizes = [program.memory_analysis() for program in programs]
    return max(s.temp_size_in_bytes + s.output_size_in_bytes - s.alias_size_in_bytes for s in sizes)


def compile_(lowered, real=jax.stages.Lowered.compile):
    return real(lowered, USUAL_EMITTERS)
