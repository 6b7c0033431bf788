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

    def unpacked(weights, own, others, data):
        logs, new = model.train_step((weights, others[0], own, others[1]), data)
        return new[0], new[2], new[1::2], logs

    def train_step(state, data):
        """As `fit` has it, with the optimizer told of the step."""
        marked = getattr(model.optimizer, "training_step", lambda step: step)(unpacked)
        weights, own, others, logs = marked(state[0], state[2], state[1::2], data)
        return logs, (weights, others[0], own, others[1])

    step = jax.jit(train_step, donate_argnums=0, out_shardings=shardings)
    return step.lower(state, (x, y)).compile()


def makes_a_table(model, x, y, size=None):
    if model.run_eagerly:  # there is no program to read, so see if the table has moved
        before = model.weights[0].value
        address = before.unsafe_buffer_pointer()
        model.train_on_batch(x, y)
        return model.weights[0].value.unsafe_buffer_pointer() != address
    text = compiled_step(model, x, y).as_text()
    # As on the other backends, two steps count. The loop is accumulation's updating step.
    skip_loops = (model.optimizer.gradient_accumulation_steps or 0) > 2
    return bool(hlo.large_results(text, size or model.weights[0].shape[0], skip_loops))
