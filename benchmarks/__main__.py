"""Runs the CPU benchmarks, and writes their tables and plot into the docs.

`python -m benchmarks headline update` runs some of them.
"""

import functools
import importlib.metadata
import os
import platform
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from llvmlite import binding
from matplotlib.figure import Figure

from benchmarks import daily, peers
from benchmarks.publish import PAGE, ROOT, publish, table
from benchmarks.results import ATTACHED, BACKENDS, Results, by_backend, on_each, ratio
from benchmarks.timing import HEAP_KEPT, measure

VECTORS = {"avx2": "AVX2", "fma": "FMA", "avx512f": "AVX-512", "neon": "NEON", "sve": "SVE"}


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{found[1] if found else platform.processor()}, {os.cpu_count()} cores"


def vectors() -> str:
    features = binding.get_host_cpu_features()
    names = ", ".join(label for name, label in VECTORS.items() if features.get(name))
    return names + ("" if features.get("avx512f") else "; no AVX-512")


def machine() -> str:
    names = ("keras", "tensorflow", "jax", "torch", "numba", "fbgemm-gpu-cpu")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)
    onednn = [
        "on" if measure(name, "steps", "onednn")["on"] else "off"
        for name in ("tensorflow", "torch")
    ]
    return (
        f"{processor()}, {psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}.\n"
        f"Vector instructions: {vectors()}. "
        f"oneDNN is {onednn[0]} in TensorFlow and {onednn[1]} in torch.\n{versions}."
    )


def best(r: Results) -> float:
    return min(time for name, time in r.items() if name.startswith("stock"))


@functools.cache
def _headline() -> list[Results]:
    """Each ratio is between rivals in one process."""
    results = []
    for runs in zip(on_each("headline"), on_each("headline", **HEAP_KEPT), strict=True):
        hardest = min(runs, key=lambda r: best(r) / r["ours"])
        installed = {"installed": runs[0]["stock"], "beside": runs[0]["ours"]}
        results.append({**hardest, **installed})
    return results


@functools.cache
def _dense_results(place: int) -> list[Results]:
    return [measure(name, "steps", "dense_results", place, **HEAP_KEPT) for name in BACKENDS]


def speed() -> str:
    """The README's table."""
    rows = []
    for stock, ours, results in (
        ("Keras's AdamW", "With `kso.attach`", _dense_results(0)),
        ("Keras's Adagrad", "`kso.Adagrad`", _headline()),
    ):
        rows += [
            [f"{stock}, ms", *(f"{best(r):.0f}" for r in results)],
            [f"{ours}, ms", *(f"{r['ours']:.1f}" for r in results)],
            ["**Speed-up**", *(f"**{best(r) / r['ours']:.0f}x**" for r in results)],
        ]
    return table(["", *BACKENDS.values()], rows)


def headline() -> str:
    def speed_up(r: Results) -> str:
        most = f" ({best(r) / r['frozen']:.0f}x)" if "frozen" in r else ""
        return f"{best(r):.0f} / {r['ours']:.1f} ms = **{best(r) / r['ours']:.0f}x**{most}"

    rows = [
        [f"`{n}`, attached", *map(speed_up, _dense_results(at))] for at, n in enumerate(ATTACHED)
    ]
    others: dict[str, Callable[[Results], str]] = {
        "`Adagrad` / `kso.Adagrad`": speed_up,
        "The same without the CPU kernel": lambda r: f"{best(r) / r['native']:.0f}x",
        "The same, both as installed": lambda r: f"{r['installed'] / r['beside']:.0f}x",
    }
    rows += [[label, *map(cell, _headline())] for label, cell in others.items()]
    return table(["Keras at its best / ours, 1M x 64", *BACKENDS.values()], rows)


def attached() -> str:
    def kernels(r: Results) -> str:
        return f"{r['attached reads']:.1f} + {r['attached update']:.1f} / {r['lazy update']:.1f} ms"

    def beyond_frozen(name: str) -> Callable[[Results], str]:
        return lambda r: f"{(r[name] - r['frozen']) / r[f'{name} update']:.1f}x"

    def least(r: Results) -> str:
        backward = r.get("leaves", 0) - r["frozen"]
        return f"{1 + backward / r['lazy update']:.1f}x" if "leaves" in r else "-"

    shared = {
        "**Attached / `kso.AdamW(lazy=True)`**": ratio("attached", "lazy"),
        "The least: the lazy step with a bare read of the moments": ratio("bare", "lazy"),
        "In the kernel: attached look-ups + update / lazy update": kernels,
    }
    sections: dict[tuple[str, str], dict[str, Callable[[Results], str]]] = {
        ("The reference workload", "over_lazy"): {
            **shared,
            "Attached, 10M rows / 1M rows": ratio("10M", "1M"),
            "One pass, to catch up all rows": lambda r: f"{r['pass']:.0f} ms",
        },
        ("26 stock layers of 100k x 16", "many_layers"): {
            **shared,
            "The step with the tables frozen": lambda r: f"{r['frozen']:.1f} ms",
            "The lazy step less that / its update's kernel": beyond_frozen("lazy"),
            "The same, attached": beyond_frozen("attached"),
            "The least: that kernel, and autograd's pass to the rows": least,
        },
    }
    return "\n\n".join(
        by_backend(title, [measure(b, "attached", name, **HEAP_KEPT) for b in BACKENDS], rows)
        for (title, name), rows in sections.items()
    )


def sizes() -> str:
    results = on_each("sizes", **HEAP_KEPT)
    figure = Figure((9, 3), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    for axes, name, times in zip(panels, BACKENDS.values(), results, strict=True):
        for who, label in (("stock", "keras.optimizers.Adagrad"), ("ours", "kso.Adagrad")):
            points = {int(key.split()[1]): t for key, t in times.items() if key.startswith(who)}
            axes.loglog(list(points), list(points.values()), "o-", label=label)
        axes.set(title=name, xlabel="rows in the table")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("ms a step")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(ROOT / "docs" / "step_time.png", dpi=100)
    rows = {
        "10M rows / 1M rows": ratio(f"ours {10**7}", f"ours {10**6}"),
        "Memory gained in 1,000 steps": lambda r: f"{r['growth']:.1f} MB",
    }
    return by_backend("`kso.Adagrad`", results, rows)


def options() -> str:
    results = on_each("options", **HEAP_KEPT)
    rows = [[name, *(f"{r[name]:.2f}x" for r in results)] for name in results[0]]
    return table(["Step / a plain one, 2M rows", *BACKENDS.values()], rows)


def frozen() -> str:
    models = {"bags": "Reference", "dlrm": "DLRM-like", "linear": "Width-1 linear"}
    rows = {label: ratio(f"{name} ours", f"{name} frozen") for name, label in models.items()}
    rows["DLRM-like, with the backward pass to the frozen rows"] = ratio(
        "probe ours", "probe probed"
    )
    return by_backend("`kso.Adagrad` / tables frozen", on_each("frozen", **HEAP_KEPT), rows)


def update() -> str:
    results = measure("torch", "updates", "update", **HEAP_KEPT)
    rivals = [
        ("`kso.Adagrad`", "ours", "ours"),
        ("FBGEMM `EXACT_ADAGRAD` backward", "fbgemm", "ours"),
        ("`torch.optim.Adagrad`", "torch", "ours"),
        ("TensorFlow's op, after merging repeats", "tensorflow", "ours"),
        ("`kso.RowwiseAdagrad`", "ours row-wise", "ours row-wise"),
        ("FBGEMM `EXACT_ROWWISE_ADAGRAD` backward", "fbgemm row-wise", "ours row-wise"),
    ]

    def cell(name: str, ours: str, kind: str) -> str:
        time, base = results[f"{name} {kind}"], results[f"{ours} {kind}"]
        return f"{time:.1f} ms" + (f" ({time / base:.2f}x ours)" if name != ours else "")

    rows = [
        [label, *(cell(*names, kind) for kind in ("uniform", "Zipf"))] for label, *names in rivals
    ]
    return table(["32,768 ids, 1M x 64", "Uniform ids", "Zipf ids"], rows)


def quality() -> str:
    results = measure("torch", "updates", "quality")
    results["predict the mean"] = results.pop("baseline")
    return table(["Table", "Held-out RMSE"], [[k, f"{v:.4f}"] for k, v in results.items()])


def sweep() -> str:
    results = [measure(backend, "attached", "sweep", **HEAP_KEPT) for backend in BACKENDS]
    figure = Figure((9, 3), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    for axes, name, ratios in zip(panels, BACKENDS.values(), results, strict=True):
        for width in ("8", "64"):
            points = {int(k.split()[1]): r for k, r in ratios.items() if k.split()[0] == width}
            axes.semilogx(list(points), list(points.values()), "o-", label=f"width {width}")
        axes.axhline(1, color="grey", linewidth=1)
        axes.set(title=name, xlabel="rows in the table", ylim=(0, 1.3))
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("attached / stock Adam")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(ROOT / "docs" / "attach_sweep.png", dpi=100)
    rows: dict[str, Callable[[Results], str]] = {
        "The worst size": lambda r: f"{max(v for k, v in r.items() if k != 'no table'):.2f}x",
        "No table": lambda r: f"{r['no table']:.2f}x",
    }
    return by_backend("Attached / stock Adam", results, rows)


def online() -> str:
    results = [
        measure(backend, "attached", "online", **HEAP_KEPT)
        | measure(backend, "attached", "accumulation", **HEAP_KEPT)
        for backend in BACKENDS
    ]
    rows = {
        "Attached Adam: predict and train / the two timed apart": ratio("both", "apart"),
        "Accumulation's update / a plain step on as many ids": ratio("lazy", "lazy plain"),
        "The same under attached Adam": ratio("attached", "attached plain"),
    }
    results = [{**r, "apart": r["predict"] + r["train"]} for r in results]
    return by_backend("`train_on_batch`", results, rows)


def penalty() -> str:
    rows = []
    for batch in (128, 4096):
        results = measure("jax", "penalty", "errors", batch)
        for name in dict.fromkeys(key.partition("|")[0] for key in results):
            errors = [f"{results[f'{name}|{form}']:.4f}" for form in ("none", "whole", "rows")]
            rows.append([name, f"{batch:,}", *errors])
    header = ["Held-out RMSE", "Batch", "No penalty", "`embeddings_regularizer`", "`table_l2`"]
    return table(header, rows)


def replicas() -> str:
    setups = {
        "JAX `DataParallel`": ("jax", "jax_data"),
        "JAX `ModelParallel`, by rows": ("jax", "jax_rows"),
        "TensorFlow `MirroredStrategy`": ("tensorflow", "mirrored"),
        "torch DDP with `exchange_rows`": ("torch", "ddp"),
    }
    rows, dense = [], 5_000_000 * 64 * 4
    for label, (backend, section) in setups.items():
        r = measure(backend, "replicas", section)
        sizes = [f"{r['bytes'] / 1e6:.1f} MB", f"{dense / 1e6:,.0f} MB"]
        rows.append([label, ratio("5000000", "500000")(r), *sizes])
    return table(["Two devices", "5M rows / 500k rows", "Gradient held", "Dense, at 5M"], rows)


def traffic() -> str:
    counts, rows = (2, 4, 8), []
    labels = {
        ("torch", "shards", "traffic"): {
            "bag": "torch, `sharded=True`",
            "large": "The same with 10M rows",
            "zipf": "The same with Zipf ids",
            "keys": "The same with raw ids",
        },
        ("jax", "replicas", "traffic"): {
            "sharded": "JAX, `sharded=True`",
            "bag": "JAX `ModelParallel`, `EmbeddingBag`",
            "stock": "JAX `ModelParallel`, `Embedding`",
        },
    }
    for section, names in labels.items():
        results = [measure(*section, count) for count in counts]
        rows += [
            [name, *(f"{r[key] / 1e6:.2f} MB" for r in results)] for key, name in names.items()
        ]
    return table(["Bytes of one shard in a step", *(f"{count} shards" for count in counts)], rows)


def launches() -> str:
    results: Any = measure("torch", "launches", "counts")
    rows = [[name, *(f"{count:,}" for count in r.values())] for name, r in results.items()]
    return table(["One step", "Launches", "Waits for the card", "Our Python calls"], rows)


def start() -> str:
    rows = []
    for count in (100, 300):
        pairs = [[measure(b, "attached", "start", count, a) for a in (1, 0)] for b in BACKENDS]
        for name, key, unit in (("seconds", "seconds", 1), ("GB gained", "bytes", 1e9)):
            cells = [(ours[key] / unit, stock[key] / unit) for ours, stock in pairs]
            rows.append(
                [
                    f"{count} layers, attached / stock Adam, {name}",
                    *(f"{a:.1f} / {b:.1f} = {a / b:.2f}x" for a, b in cells),
                ]
            )
    many = [measure(backend, "attached", "many_tables") for backend in BACKENDS]
    rows.append(["The first catch-up of 100 tables", *(f"{r['catch up']:.1f} s" for r in many)])
    rows.append(["The first `restore` of 30", *(f"{r['restore']:.1f} s" for r in many)])
    firsts = []
    for backend in BACKENDS:
        with tempfile.TemporaryDirectory() as empty:
            firsts.append(measure(backend, "steps", "first_step", NUMBA_CACHE_DIR=empty))
    labels = {"compiling": "Importing numba and compiling", "pages": "Moving 512 MB to huge pages"}
    rows += [[label, *(f"{r[key]:.1f} s" for r in firsts)] for key, label in labels.items()]
    return table(["The first step", *BACKENDS.values()], rows)


def shards() -> str:
    rows = []
    for place, shape in enumerate(("1M x 64, bags of 8", "26 x 100k x 16")):
        r = measure("torch", "shards", "speed", 2, place, python=daily.TORCHREC, **HEAP_KEPT)
        time, plan = min((t, name) for name, t in r.items() if name.endswith("wise"))
        own = r["ours"] - r["empty"]
        cells = (
            f"{r['ours']:.1f} - {r['empty']:.1f}",
            f"{time:.1f}, {plan}",
            f"**{own / time:.2f}x**",
        )
        rows.append([shape, *cells])
    return table(["Two ranks, ms", "Ours less the empty step", "TorchRec's best", "Ratio"], rows)


def shard_memory() -> str:
    one, four = (measure("torch", "shards", "memory", count) for count in (1, 4))
    rows = [
        [stage, *(f"{r[stage] / 1e9:.2f} GB" for r in (one, four)), f"{four[stage] / most:.0%}"]
        for stage, most in one.items()
    ]
    return table(["The most gained, while", "One process", "Any of 4 ranks", "Share"], rows)


SECTIONS: dict[str, Callable[[], str]] = {
    section.__name__: section
    for section in (
        *(machine, headline, speed, sizes, attached, sweep, online, options, frozen, start),
        *(peers.fbgemm, peers.profile, update, daily.raw_ids, daily.features, daily.softmax),
        *(daily.serving, daily.checkpoints, shards, traffic, shard_memory, replicas),
        *(penalty, quality, launches),
    )
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - SECTIONS.keys():
        sys.exit(f"Expected some of {list(SECTIONS)}. Received: {sorted(unknown)}")
    for name in sys.argv[1:] or SECTIONS:
        text = SECTIONS[name]()
        described = f"-->\n{processor()}", f"instructions: {vectors()}."
        if name != "machine" and not all(each in PAGE.read_text() for each in described):
            text += f"\n\nMeasured on {processor()} ({vectors()})."
        publish(name, text)
