"""Runs a section on each backend, and lays the results out side by side."""

from collections.abc import Callable

from benchmarks.publish import table
from benchmarks.timing import measure

BACKENDS = {"tensorflow": "TensorFlow", "jax": "JAX", "torch": "torch"}
ATTACHED = "AdamW", "Muon", "ScheduleFreeAdamW", "Adafactor"
Results = dict[str, float]


def on_each(section: str, **environment: str) -> list[Results]:
    return [measure(backend, "steps", section, **environment) for backend in BACKENDS]


def by_backend(
    title: str, results: list[Results], rows: dict[str, Callable[[Results], str]]
) -> str:
    cells = [[label, *map(cell, results)] for label, cell in rows.items()]
    return table([title, *BACKENDS.values()], cells)


def ratio(first: str, second: str) -> Callable[[Results], str]:
    return lambda r: f"{r[first]:.1f} / {r[second]:.1f} ms = {r[first] / r[second]:.2f}x"
