"""The timings of `benchmarks.gpu`, on the current backend's default device.

Each is printed as soon as it is known, so that a later failure loses none.
"""

import functools
import gc
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import keras
import numpy as np
from keras import ops

import keras_sparse_opt as kso
from benchmarks import workloads
from benchmarks.ids import draw_ids
from benchmarks.timing import Runner, race

BACKEND = keras.backend.backend()
_BURST = 16  # updates between two waits for the device, each with ids of its own


class Case(NamedTuple):
    tables: int
    rows: int
    width: int
    count: int
    ids: str

    def draw(self) -> np.ndarray:
        ids = draw_ids(self.rows, self.count, zipf=self.ids == "Zipf")
        return ids * (np.arange(self.count, dtype="int32") % 2) if self.ids == "half one" else ids

    def __str__(self) -> str:
        return f"{self.tables} x {_short(self.rows)} x {self.width}, {self.count:,} {self.ids}"


def _short(rows: int) -> str:
    return f"{rows // 10**6}M" if rows >= 10**6 else f"{rows // 1000}k"


def card() -> str:
    """The GPU's name; empty if the backend sees none."""
    if BACKEND == "torch":
        import torch

        return torch.cuda.get_device_name() if torch.cuda.is_available() else ""
    if BACKEND == "jax":
        import jax

        return jax.devices()[0].device_kind if jax.default_backend() == "gpu" else ""
    import tensorflow as tf

    details = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    return next((each.get("device_name", "GPU") for each in details), "")


def _in_bursts(step: Callable[[Any], Any], inputs: list[Any]) -> Runner:
    """`step` returns a small tensor that it has written, for the clock to wait on."""

    def burst() -> float:
        start = time.perf_counter()
        for each in itertools.islice(itertools.cycle(inputs), _BURST):
            written = step(each)
        ops.convert_to_numpy(written)
        return (time.perf_counter() - start) / _BURST

    return lambda steps: [burst() for _ in range(max(2, steps // _BURST))]


def _compiled(function: Callable[[Any], None], variables: list[Any]) -> Callable[[Any], Any]:
    """As `fit` would run a function that updates the variables. It returns the first of them."""
    if BACKEND == "jax":
        import jax

        def pure(values: list[Any], argument: Any) -> list[Any]:
            with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
                function(argument)
            return [scope.get_current_value(variable) for variable in variables]

        return _carrying(jax.jit(pure, donate_argnums=0), [v.value for v in variables])
    if BACKEND == "tensorflow":
        import tensorflow as tf

        function = tf.function(function, jit_compile=True, autograph=False)
    return lambda argument: (function(argument), variables[0])[1]


def _carrying(function: Callable[..., list[Any]], held: list[Any]) -> Callable[[Any], Any]:
    def run(argument: Any) -> Any:
        held[:] = function(held, argument)
        return held[0]

    return run


def _gradients(case: Case) -> list[list[kso.RowGradient]]:
    def one() -> kso.RowGradient:
        values = keras.random.normal((case.count, case.width))
        return kso.RowGradient(ops.convert_to_tensor(case.draw()), values)

    return [[one() for _ in range(case.tables)] for _ in range(_BURST)]


def _tables(case: Case) -> list[keras.Variable]:
    shape = case.rows, case.width
    return [keras.Variable("uniform", shape, name="embeddings") for _ in range(case.tables)]


def ours(case: Case) -> Runner:
    (optimizer := kso.Adagrad()).build(tables := _tables(case))
    step = _compiled(optimizer.apply, [*optimizer.variables, *tables])
    return _in_bursts(step, _gradients(case))


def _without_triton(case: Case) -> Runner:
    return mock.patch.dict(os.environ, KERAS_SPARSE_OPT_PATH="native")(ours(case))


def _torch_optim(case: Case) -> Runner:
    import torch

    tables = [table.value for table in _tables(case)]
    optimizer = torch.optim.Adagrad(tables, initial_accumulator_value=0.1)

    def step(gradients: list[Any]) -> Any:
        for table, gradient in zip(tables, gradients, strict=True):
            table.grad = gradient
        optimizer.step()
        return tables[0][0, 0]

    def sparse(ids: Any, values: Any) -> Any:
        shape = tables[0].shape
        return torch.sparse_coo_tensor(ids[None].long(), values, shape, check_invariants=False)

    return _in_bursts(step, [list(itertools.starmap(sparse, each)) for each in _gradients(case)])


def _optax(case: Case) -> Runner:
    import jax
    import optax

    def update(held: list[Any], gradients: list[Any]) -> list[Any]:
        count, tables, state = held
        dense = [ops.zeros_like(tables[0]).at[ids].add(values) for ids, values in gradients]
        change, state = optimizer.update(dense, state)
        return [count + 1, optax.apply_updates(tables, change), state]

    optimizer, tables = optax.adagrad(0.01), [table.value for table in _tables(case)]
    held = [ops.zeros(()), tables, optimizer.init(tables)]
    return _in_bursts(_carrying(jax.jit(update, donate_argnums=0), held), _gradients(case))


@functools.cache
def _bytes_a_millisecond(elements: int) -> float:
    """Read and written, in one pass over a large array."""
    block, count = keras.Variable("uniform", (elements,)), keras.Variable(0.0)

    def add_one(_: Any) -> None:
        block.value.data.add_(1) if BACKEND == "torch" else block.assign_add(1.0)
        count.assign_add(1.0)

    return 8 * elements / _timed(lambda: _in_bursts(_compiled(add_one, [count, block]), [0]))


def _floor(case: Case) -> float:
    """The time to read the gradient, and to read and write each named row and its accumulator."""
    moved = 4 * case.width * case.tables * (case.count + 4 * len(np.unique(case.draw())))
    return moved / _bytes_a_millisecond(2**28 if card() else 2**22)


def _timed(make: Callable[[], Runner]) -> float:
    return race({"": make()}, rounds=3, seconds=0.15)[""]


def _card_alone(case: Case) -> float:
    """The time of all that our update runs on the card, without the host's."""
    from torch import profiler

    (run := ours(case))(1)
    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile:
        updates = len(run(1)) * _BURST
    return sum(event.device_time_total for event in profile.key_averages()) / updates / 1e3


def _in_host_memory(rows: int) -> Runner:
    with keras.device("cpu"):
        (table := kso.layers.EmbeddingBag(rows, 64)).build()
    model = keras.Sequential([keras.Input((8,), dtype="int32"), table, keras.layers.Dense(1)])
    return workloads.Fit(model, kso.Adagrad(), 1024, lambda n: draw_ids(rows, (n, 8)))


def _cells(sizes: list[int]) -> Iterator[tuple[str, str, str, Callable[[], float]]]:
    """The table, row and column of each timing, and the function that takes it."""
    middle = sizes[len(sizes) // 2]
    cases = [Case(1, middle, 64, 32_768, "uniform")]
    cases += [Case(1, middle, 64, 262_144, ids) for ids in ("uniform", "Zipf", "half one")]
    rivals = {
        "torch": {"torch.optim": _torch_optim, "Without Triton": _without_triton},
        "jax": {"optax": _optax},
    }.get(BACKEND, {})
    for case in [*cases, Case(26, 100_000, 16, 2048, "Zipf")]:
        for name, make in {**rivals, "Ours": ours}.items():
            yield (
                "update",
                str(case),
                name,
                functools.partial(_timed, functools.partial(make, case)),
            )
        if BACKEND == "torch" and card():
            yield "update", str(case), "Ours, card alone", functools.partial(_card_alone, case)
        yield "update", str(case), "Floor", functools.partial(_floor, case)
    fits = {
        "Stock Adagrad": lambda rows: workloads.bags(keras.optimizers.Adagrad(), rows),
        "Our Adagrad": lambda rows: workloads.bags(kso.Adagrad(), rows),
        "Table frozen": lambda rows: workloads.bags(None, rows),
        "Stock AdamW": lambda rows: workloads.bags(keras.optimizers.AdamW(), rows),
        "AdamW, attached": lambda rows: workloads.attached(keras.optimizers.AdamW(), rows),
    }
    for rows in sizes:
        on_host = {"Table on the host": _in_host_memory} if BACKEND == "torch" else {}
        for name, make in {**fits, **(on_host if rows <= middle else {})}.items():
            yield (
                "fit",
                _short(rows),
                name,
                functools.partial(_timed, functools.partial(make, rows)),
            )


def main(sizes: list[int]) -> None:
    for *place, take in _cells(sizes):
        try:
            result: float | str = take()
        except Exception as error:
            is_full = any(word in repr(error).lower() for word in ("of memory", "exhausted"))
            result = "no memory" if is_full else "failed"
            print(*place, repr(error)[:2000], file=sys.stderr)
        print(json.dumps([*place, result]), flush=True)
        keras.backend.clear_session(free_memory=False)
        gc.collect()


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:]))) if sys.argv[1:] else print(card())
