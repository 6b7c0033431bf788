"""The tables of whole steps against FBGEMM."""

import functools
from collections.abc import Callable

from benchmarks.ids import SHAPES
from benchmarks.publish import table
from benchmarks.results import BACKENDS, Results, by_backend, ratio
from benchmarks.timing import HEAP_KEPT, measure


@functools.cache
def _whole_steps() -> list[list[Results]]:
    return [
        [measure(backend, "pooling", "whole_steps", index, **HEAP_KEPT) for backend in BACKENDS]
        for index in range(len(SHAPES))
    ]


def _by_shape(title: str, columns: list[str], cells: Callable[[Results], list[str]]) -> str:
    rows = [
        [str(shape), name, *cells(times)]
        for shape, results in zip(SHAPES, _whole_steps(), strict=True)
        for name, times in zip(BACKENDS.values(), results, strict=True)
    ]
    return table([title, "Backend", *columns], rows)


def steps() -> str:
    columns = {
        "ours row-wise": "Bags, row-wise",
        "collection": "Collection, row-wise",
        "stock layers": "Stock layers, row-wise",
        "fbgemm row-wise": "FBGEMM, row-wise",
        "ours": "Bags, Adagrad",
        "fbgemm": "FBGEMM, Adagrad",
        "torch": "`torch.optim`",
        "empty": "Empty Keras step",
    }

    def cells(r: Results) -> list[str]:
        return [f"{r[key]:.1f}" if key in r else "-" for key in columns]

    return _by_shape("ms a step", list(columns.values()), cells)


def fbgemm() -> str:
    def row(label: str, index: int, ours: str, less: str = "") -> list[str]:
        ratios = [(r[ours] - r.get(less, 0)) / r["fbgemm row-wise"] for r in _whole_steps()[index]]
        return [f"{SHAPES[index]}{label}", *(f"{each:.2f}x" for each in ratios)]

    rows = [
        row("", 0, "ours row-wise"),
        row(", as a collection", 1, "collection"),
        row(", less the empty step", 2, "ours row-wise", "empty"),
        row(", as a collection", 3, "collection"),
        row(", as stock layers, less the empty step", 3, "stock layers", "empty"),
        row(", the same with the tables frozen", 3, "stock frozen", "empty"),
    ]
    return table(["Our step / FBGEMM's, row-wise Adagrad", *BACKENDS.values()], rows)


def profile() -> str:
    def cells(r: Results) -> list[str]:
        rest = r["ours profiled"] - r["frozen"] - r["kernel"]
        times = r["frozen"], r["kernel"], rest, r["bare pass"]
        return [f"{each / r['fbgemm row-wise']:.2f}" for each in times]

    columns = ["Tables frozen", "The update's kernel", "The rest", "A bare pass"]
    return _by_shape("Share of FBGEMM's step", columns, cells)


def growth() -> str:
    labels = {
        "bags": "The first shape, `RowwiseAdagrad`",
        "bare pass": "A bare pass over its rows",
        "narrow": "The reference workload at width 32",
        "small pages": "The same, without huge pages",
        "same ids": "The same, with ids from the first 1M rows alone",
    }
    rows = {label: ratio(f"{name} 10M", f"{name} 1M") for name, label in labels.items()}
    results = [measure(backend, "pooling", "sizes") for backend in BACKENDS]
    return by_backend("10M rows / 1M rows", results, rows)
