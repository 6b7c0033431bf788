"""JAX's own ways to read an attached model, and to train it."""

import jax
import numpy as np

IDS = np.arange(18).reshape(-1, 3)

READERS = {
    "stateless": lambda model: model.stateless_call([v.value for v in model.weights], [], IDS)[0],
    "inside jit": lambda model: jax.jit(lambda ids: model(ids))(IDS),
    "array": lambda model: jax.numpy.asarray(model.weights[0]),
}


def jitted(model):
    call = jax.jit(lambda weights: model.stateless_call(weights, [], IDS)[0])
    call([variable.value for variable in model.weights])
    return lambda: call([variable.value for variable in model.weights])


# Each makes a function that reads later. With it goes the reason for which deferring then stops.
HOLDERS = {"jitted": (jitted, "")}


def custom_loop(model, batches, is_marked):
    optimizer = model.optimizer

    def step(weights, state, x, y):
        def loss(weights):
            return ((model.stateless_call(weights, [], x)[0] - y) ** 2).mean()

        return optimizer.stateless_apply(state, jax.grad(loss)(weights), weights)

    step = jax.jit(optimizer.training_step(step) if is_marked else step, donate_argnums=(0, 1))
    groups = model.trainable_variables, optimizer.variables
    weights, state = ([variable.value for variable in group] for group in groups)
    for x, y in batches:
        weights, state = step(weights, state, x, y)
    if is_marked:
        weights, state = optimizer.stateless_catch_up(state, weights)
    for variable, value in zip([*groups[1], *groups[0]], [*state, *weights], strict=True):
        variable.assign(value)
