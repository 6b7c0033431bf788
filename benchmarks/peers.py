"""The tables of whole steps against FBGEMM."""

import functools
from collections.abc import Callable

from benchmarks.ids import SHAPES
from benchmarks.publish import table
from benchmarks.results import BACKENDS, Results
from benchmarks.timing import HEAP_KEPT, measure

_PLACES = 0, 1, 3  # among the shapes


@functools.cache
def _whole_steps(place: int) -> list[Results]:
    return [measure(backend, "pooling", "whole_steps", place, **HEAP_KEPT) for backend in BACKENDS]


def _by_shape(title: str, columns: dict[str, Callable[[Results], str]]) -> str:
    rows = [
        [str(SHAPES[place]), name, *(cell(times) for cell in columns.values())]
        for place in _PLACES
        for name, times in zip(BACKENDS.values(), _whole_steps(place), strict=True)
    ]
    return table([title, "Backend", *columns], rows)


def _share(first: str, second: str = "fbgemm row-wise") -> Callable[[Results], str]:
    return lambda r: f"{r[first] / r[second]:.2f}"


def fbgemm() -> str:
    columns: dict[str, Callable[[Results], str]] = {
        "Row-wise Adagrad / FBGEMM's": lambda r: (
            f"{r['ours row-wise']:.1f} / {r['fbgemm row-wise']:.1f} ms = "
            f"**{_share('ours row-wise')(r)}**"
        ),
        "The same with stock layers": _share("stock layers"),
        "Adagrad / FBGEMM's": _share("ours", "fbgemm"),
        "Adagrad / `torch.optim`": _share("ours", "torch"),
    }
    return _by_shape("Our step", columns)


def profile() -> str:
    columns: dict[str, Callable[[Results], str]] = {
        "Tables frozen": _share("frozen"),
        "The update's kernel": _share("update"),
        "The rest": lambda r: (
            f"{(r['ours row-wise'] - r['frozen'] - r['update']) / r['fbgemm row-wise']:.2f}"
        ),
        "A bare update": _share("bare update"),
        "Our step with it": _share("bare step"),
    }
    return _by_shape("Share of FBGEMM's row-wise step", columns)
