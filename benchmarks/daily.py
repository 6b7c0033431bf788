"""The tables for raw ids, the sampled softmax, serving and checkpoints."""

from collections.abc import Callable

from benchmarks.publish import ROOT
from benchmarks.results import BACKENDS, Results, by_backend, ratio
from benchmarks.timing import HEAP_KEPT, measure

Rows = dict[str, Callable[[Results], str]]

TORCHREC = str(ROOT / ".venv-torchrec" / "bin" / "python")


def raw_ids() -> str:
    results = [
        measure(backend, "raw_ids", "steps") | measure(backend, "raw_ids", "filling")
        for backend in BACKENDS
    ]
    rows: Rows = {
        "A step / `Embedding`'s": ratio("keys", "plain"),
        "With a combiner / `EmbeddingBag`'s": ratio("bags of keys", "plain bags"),
        "A capacity of 10M / 1M": ratio("10M", "keys"),
        "10,000 ids, at a capacity of 4,095 / 4,096": ratio("4095", "4096"),
        "Keys without room, at 90% of the capacity": lambda r: f"{r['no room']:.3%}",
        "Bytes a row beside its vector": lambda r: f"{r['bytes 1']:.1f}",
        "The same with a `min_count`": lambda r: f"{r['bytes 2']:.1f}",
        "`kso.keys`, integers a second": lambda r: f"{r['integers']:.0f}M",
        "`kso.keys`, strings a second": lambda r: f"{r['strings']:.1f}M",
    }
    return by_backend("`DynamicEmbedding`, 1M x 64", results, rows)


def features() -> str:
    results = [
        measure(name, "raw_ids", "features", python=TORCHREC, **HEAP_KEPT) for name in BACKENDS
    ]
    rows: Rows = {
        "**A step with `raw_ids` / the plain collection's**": ratio("keys", "plain"),
        "The same with `min_count=2`": ratio("counted", "plain"),
        "The first, with hidden layers of 256 and 64": ratio("deep keys", "deep plain"),
        "Ours / TorchRec's managed collisions": ratio("keys", "torchrec"),
    }
    return by_backend("`EmbeddingCollection`, 26 x 100k x 16", results, rows)


def softmax() -> str:
    def against(ours: str, theirs: str) -> Callable[[Results], str]:
        return lambda r: ratio(ours, theirs)(r) if theirs in r else "-"

    def cost(name: str) -> Callable[[Results], str]:
        return lambda r: f"{r[name]:.1f} s, {r[f'{name} memory']:.0f} MB"

    results = [
        measure(backend, "softmax", "steps", **HEAP_KEPT)
        | measure(backend, "softmax", "all_classes")
        for backend in BACKENDS
    ]
    rows: Rows = {
        "The full softmax under stock Adam": lambda r: f"{r['full']:.0f} ms",
        "**Speed-up, Adam attached**": lambda r: f"**{r['full'] / r['attached 100k']:.0f}x**",
        "Speed-up, `kso.Adagrad`": lambda r: f"{r['full'] / r['lazy 100k']:.0f}x",
        "The most, as a step with no table has the scores alone": lambda r: (
            f"{r['full'] / r['no table']:.0f}x"
        ),
        "Our layer with its tables frozen": lambda r: f"{r['full'] / r['frozen']:.0f}x",
        "The same with the time of attached Adam's kernel": lambda r: (
            f"{r['full'] / (r['frozen'] + r['reads'] + r['update']):.0f}x"
        ),
        "1M classes / 100k, Adam attached": ratio("attached 1M", "attached 100k"),
        "Ours / `tf.nn.sampled_softmax_loss`, SGD": against("sgd", "their sgd"),
        "The same under Adagrad": against("lazy 100k", "their adagrad"),
        "The exact loss of one batch, 1M classes": cost("loss"),
        "Its `top_k` of 10": cost("top_k"),
    }
    return by_backend("`SampledSoftmax`, 100k x 64", results, rows)


def serving() -> str:
    def smaller(what: str) -> Callable[[Results], str]:
        return lambda r: f"{r[f'short float {what}'] / r[f'short int8 {what}']:.2f}x"

    rows: Rows = {
        "1M x 32, 1,024 x 8 uniform ids": ratio("short int8", "short float"),
        "1M x 32, 2,048 x 64 Zipf ids": ratio("long int8", "long float"),
        "26 x 100k x 16, 2,048 x 1": ratio("stacked int8", "stacked float"),
        "At width 32, smaller in memory": smaller("memory"),
        "The same in its file": smaller("file"),
    }
    results = [measure(backend, "serving", "predictions", **HEAP_KEPT) for backend in BACKENDS]
    return by_backend("`predict_on_batch`, int8 / float32", results, rows)


def checkpoints() -> str:
    rows: Rows = {
        "`save_weights`": lambda r: f"{r['keras']:.1f} s, {r['keras bytes'] / 1e6:,.0f} MB",
        "`save`, after the first": lambda r: f"{r['ours']:.2f} s, {r['bytes'] / 1e6:.0f} MB",
        "**Quicker**": lambda r: f"**{r['keras'] / r['ours']:.0f}x**",
        "**Smaller**": lambda r: f"**{r['keras bytes'] / r['bytes']:.0f}x**",
        "A whole `save`": lambda r: f"{r['base']:.1f} s",
        "`restore`: the longest chain / its base": lambda r: (
            f"{r['restore chain']:.1f} / {r['restore base']:.1f} s"
        ),
        "A server's next `restore`": lambda r: f"{r['follow']:.2f} s",
        "**With `lock=`, the writes hold it for**": lambda r: (
            f"**{1e3 * r['held']:.0f} ms = {r['held'] / r['follow']:.2f}x**"
        ),
        "The same in an int8 server": lambda r: f"{1e3 * r['held int8']:.0f} ms",
        "All holds of the float server, in sum": lambda r: f"{1e3 * r['all held']:.0f} ms",
        "Extra memory in saving / restoring, of the table's": lambda r: (
            f"{r['saving memory']:.0%} / {r['restoring memory']:.0%}"
        ),
    }
    tables = []
    for is_attached, title in enumerate(("`kso.Adagrad`", "AdamW, attached")):
        results = [measure(backend, "checkpoints", "saves", is_attached) for backend in BACKENDS]
        tables.append(by_backend(f"{title}, 10M x 32", results, rows))
    return "\n\n".join(tables)
