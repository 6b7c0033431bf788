"""One table size on the current backend's default device, for `benchmarks.gpu`."""

import gc
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

import keras_sparse_opt as kso
from benchmarks.ids import draw_ids
from benchmarks.timing import Runner, race, repeating, serve
from benchmarks.workloads import bags

BACKEND = keras.backend.backend()
COUNT, WIDTH = 32_768, 64


def card() -> dict[str, str]:
    """The GPU's name; empty if the backend sees none."""
    if BACKEND == "torch":
        import torch

        return {"name": torch.cuda.get_device_name() if torch.cuda.is_available() else ""}
    if BACKEND == "jax":
        import jax

        return {"name": jax.devices()[0].device_kind if jax.default_backend() == "gpu" else ""}
    import tensorflow as tf

    details = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    return {"name": next((each.get("device_name", "GPU") for each in details), "")}


def _in_place(function: Callable[..., None], variables: list[Any]) -> Callable[..., None]:
    """Compiles a function that updates the variables, as `fit` would."""
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.function(function, jit_compile=True, autograph=False)
    if BACKEND == "torch":
        return function
    import jax

    def pure(values: list[Any], *arguments: Any) -> list[Any]:
        with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
            function(*arguments)
        return [scope.get_current_value(variable) for variable in variables]

    compiled = jax.jit(pure, donate_argnums=0)

    def run(*arguments: Any) -> None:
        values = compiled([variable.value for variable in variables], *arguments)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    return run


def _timed(step: Callable[[Any], object], rows: int, written: Callable[[], Any]) -> Runner:
    """Reading a value that the step wrote makes the clock wait for the device."""

    def run(ids: Any) -> None:
        step(ids)
        ops.convert_to_numpy(written())

    return repeating(run, lambda: ops.convert_to_tensor(draw_ids(rows, COUNT)))


def _our_update(rows: int) -> Runner:
    table, optimizer = keras.Variable("ones", (rows, WIDTH), name="embeddings"), kso.Adagrad()
    optimizer.build([table])
    values = ops.ones((COUNT, WIDTH))
    step = _in_place(
        lambda ids, values: optimizer.apply([kso.RowGradient(ids, values)]),
        [table, *optimizer.variables],
    )
    return _timed(lambda ids: step(ids, values), rows, lambda: optimizer.iterations)


def _torch_update(name: str, rows: int) -> Runner:
    import torch

    table, values = ops.ones((rows, WIDTH)).requires_grad_(), ops.ones((COUNT, WIDTH))
    optimizer = getattr(torch.optim, name)([table], lr=0.01)

    def step(ids: Any) -> None:
        table.grad = torch.sparse_coo_tensor(ids[None], values, table.shape, check_invariants=False)
        optimizer.step()

    return _timed(step, rows, lambda: table[0, 0])


def _optax_update(rows: int) -> Runner:
    import jax
    import optax

    optimizer, values = optax.adagrad(0.01), ops.ones((COUNT, WIDTH))

    def update(table: Any, state: Any, ids: Any, values: Any) -> list[Any]:
        change, state = optimizer.update(ops.zeros_like(table).at[ids].add(values), state)
        return [optax.apply_updates(table, change), state]

    compiled, held = jax.jit(update, donate_argnums=(0, 1)), [ops.ones((rows, WIDTH))]
    held.append(optimizer.init(held[0]))

    def step(ids: Any) -> None:
        held[:] = jax.block_until_ready(compiled(*held, ids, values))

    return _timed(step, rows, lambda: 0)


def _stream(elements: int) -> Runner:
    block, count = keras.Variable("ones", (elements,)), keras.Variable(0.0)

    def add_one() -> None:
        block.value.data.add_(1) if BACKEND == "torch" else block.assign_add(1.0)
        count.assign_add(1.0)

    step = _in_place(add_one, [block, count])
    return _timed(lambda ids: step(), 1, lambda: count)


def size(rows: int) -> dict[str, float | None]:
    """Milliseconds, or `None` for what doesn't fit in memory. Rivals run one at a time."""
    elements = min(2**28, rows * WIDTH)
    makers: dict[str, Callable[[], Runner]] = {
        "stream": lambda: _stream(elements),
        "our update": lambda: _our_update(rows),
        "our step": lambda: bags(kso.Adagrad(), rows),
        "stock step": lambda: bags(keras.optimizers.Adagrad(), rows),
    }
    if BACKEND == "torch":
        for name in ("Adagrad", "SparseAdam", "SGD"):
            makers[f"torch.optim.{name} update"] = lambda name=name: _torch_update(name, rows)
    if BACKEND == "jax":
        makers["optax.adagrad update"] = lambda: _optax_update(rows)
    results: dict[str, Any] = {}
    for name, make in makers.items():
        try:
            results.update(race({name: make()}, rounds=2, seconds=0.2))
        except Exception as error:
            if not any(word in repr(error).lower() for word in ("of memory", "exhausted")):
                raise
            results[name] = None
        gc.collect()
    stream, update = results.pop("stream"), results["our update"]
    if stream and update:
        moved = 4 * WIDTH * (4 * len(np.unique(draw_ids(rows, COUNT))) + COUNT)
        results["our % of the bandwidth"] = 100 * (moved / update) / (8 * elements / stream)
    return results


if __name__ == "__main__":
    serve(globals())
