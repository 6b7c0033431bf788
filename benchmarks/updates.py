"""The update alone, on torch, beside other libraries'."""

import warnings
from typing import Any

import keras
import torch

import keras_sparse_opt as kso
from benchmarks.ids import draw_ids
from benchmarks.timing import Runner, race, repeating, serve

ROWS, WIDTH, COUNT = 1_000_000, 64, 32_768
VALUES = torch.randn(COUNT, WIDTH)


def _ids(kind: str) -> torch.Tensor:
    return torch.from_numpy(draw_ids(ROWS, COUNT, kind == "Zipf")).long()


def _ours(optimizer: kso.Optimizer, kind: str) -> Runner:
    optimizer.build([keras.Variable("ones", (ROWS, WIDTH), name="embeddings")])
    return repeating(
        lambda ids: optimizer.apply([kso.RowGradient(ids, VALUES)]), lambda: _ids(kind)
    )


def _fbgemm(rule: str, kind: str) -> Runner:
    """Its backward pass, which holds the update. The forward pass is not timed."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    table = (ROWS, WIDTH, training.EmbeddingLocation.HOST, training.ComputeDevice.CPU)
    bags = training.SplitTableBatchedEmbeddingBagsCodegen([table], optimizer=EmbOptimType[rule])
    offsets = torch.arange(COUNT + 1)
    return repeating(lambda rows: rows.backward(VALUES), lambda: bags(_ids(kind), offsets))


def _torch_optim(kind: str) -> Runner:
    table = torch.ones(ROWS, WIDTH, requires_grad=True)
    optimizer = torch.optim.Adagrad([table])

    def prepare() -> None:
        table.grad = torch.sparse_coo_tensor(_ids(kind)[None], VALUES, table.shape)

    return repeating(lambda _: optimizer.step(), prepare)


def _tensorflow(kind: str) -> Runner:
    import tensorflow as tf

    table, sums = (tf.Variable(tf.ones((ROWS, WIDTH))) for _ in range(2))
    values = tf.constant(VALUES.numpy())

    @tf.function(autograph=False)
    def step(ids: Any) -> None:
        distinct, places = tf.unique(ids)
        summed = tf.math.unsorted_segment_sum(values, places, tf.size(distinct))
        tf.raw_ops.ResourceSparseApplyAdagrad(
            var=table.handle, accum=sums.handle, lr=0.01, grad=summed, indices=distinct
        )

    return repeating(step, lambda: tf.constant(_ids(kind).numpy()))


def update() -> dict[str, float]:
    warnings.filterwarnings("ignore", "Sparse invariant")
    results = {}
    for kind in ("uniform", "Zipf"):
        runners = {
            "ours": _ours(kso.Adagrad(), kind),
            "fbgemm": _fbgemm("EXACT_ADAGRAD", kind),
            "torch": _torch_optim(kind),
            "tensorflow": _tensorflow(kind),
            "ours row-wise": _ours(kso.RowwiseAdagrad(), kind),
            "fbgemm row-wise": _fbgemm("EXACT_ROWWISE_ADAGRAD", kind),
        }
        results.update({f"{name} {kind}": time for name, time in race(runners, 10, 0.2).items()})
    return results


def quality() -> dict[str, float]:
    """Held-out RMSE on the demo's data and model, for each dtype of the table."""
    from tutorials import movielens

    data, results = movielens.load(1_000_000), {}
    for dtype in ("float32", "bfloat16", "float16"):
        model = movielens.recommender(1_000_000, dtype=dtype)
        optimizer = kso.Adagrad(0.02, initial_accumulator_value=1e-5, loss_scale_factor=1024.0)
        model.compile(optimizer, "mse")
        model.fit(data.x, data.y, 1024, 3, shuffle=False, verbose=0)
        results[dtype] = data.rmse(model)
        if dtype == "float32":
            model.quantize("int8")
            results['float32, then `quantize("int8")`'] = data.rmse(model)
    return {**results, "baseline": data.baseline}


if __name__ == "__main__":
    serve(globals())
