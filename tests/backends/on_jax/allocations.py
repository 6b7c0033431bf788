import jax

import hlo


def train_state(model):
    groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    return tuple([variable.value for variable in group] for group in groups)


def compiled_step(model, x, y):
    model._symbolic_build(data_batch=(x, y))
    state = train_state(model)
    shardings = (None, jax.tree.map(lambda value: value.sharding, state))
    step = jax.jit(model.train_step, donate_argnums=0, out_shardings=shardings)
    return step.lower(state, (x, y)).compile()


def makes_a_table(model, x, y):
    if model.run_eagerly:  # there is no program to read, so see if the table has moved
        before = model.weights[0].value
        address = before.unsafe_buffer_pointer()
        model.train_on_batch(x, y)
        return model.weights[0].value.unsafe_buffer_pointer() != address
    text = compiled_step(model, x, y).as_text()
    # As on the other backends, two steps count. The loop is accumulation's updating step.
    skip_loops = (model.optimizer.gradient_accumulation_steps or 0) > 2
    return bool(hlo.large_results(text, model.weights[0].shape[0], skip_loops))
