"""Counts what a training step of each layer asks of an accelerator, with none at hand.

The library is told that no tensor is on the host, so the CPU takes an accelerator's route without
Triton.
"""

import contextlib
import cProfile
import os
import pstats
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import keras
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import keras_sparse_opt as kso
from benchmarks.timing import serve
from keras_sparse_opt.runtime.backend import current_backend

# Each gives a layer for that many rows, and the shape of one example's ids.
LAYERS: dict[str, Callable[[int], tuple[keras.Layer, tuple[int, ...]]]] = {
    "`Embedding`": lambda n: (keras.layers.Embedding(n, 16), (8,)),
    "`EmbeddingBag`": lambda n: (kso.layers.EmbeddingBag(n, 16), (8,)),
    "`EmbeddingCollection`": lambda n: (kso.layers.EmbeddingCollection([n] * 26, 16), (26,)),
    "The same with raw ids": lambda n: (
        kso.layers.EmbeddingCollection([n] * 26, 16, raw_ids=True),
        (26, 2),
    ),
    "`DynamicEmbedding`": lambda n: (kso.layers.DynamicEmbedding(n, 16, 2, "mean"), (8, 2)),
    "`SampledSoftmax`": lambda n: (kso.layers.SampledSoftmax(n, 64), ()),
}


class _Ops(TorchDispatchMode):
    """Counts the ops that are no views, and those whose result the host would have to wait for."""

    launches = waits = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.launches += not op.is_view
        is_masked = op is torch.ops.aten.index.Tensor and args[1][0].dtype == torch.bool
        is_dynamic = (
            torch.Tag.dynamic_output_shape in op.tags and op is not torch.ops.aten.index.Tensor
        )
        self.waits += is_masked or is_dynamic or torch.Tag.data_dependent_output in op.tags
        return op(*args, **(kwargs or {}))


def counts_of(name: str, rows: int = 10**5) -> dict[str, int]:
    """Returns the counts of a look-up, its backward pass and its update, from the third step on."""
    (layer, shape), optimizer = LAYERS[name](rows), kso.RowwiseAdagrad()
    ids = np.random.default_rng(0).integers(10**4, size=(256, *shape[:1]), dtype="int32")
    inputs = [torch.from_numpy(kso.keys(ids) if shape[1:] else ids)]
    inputs[:0] = [] if shape else [torch.ones((256, 16))]
    layer.build(inputs[0].shape)
    optimizer.build(layer.trainable_weights)

    def step() -> None:
        loss = optimizer.scale_loss(layer(*inputs, training=True).sum())
        optimizer.apply(torch.autograd.grad(loss, [v.value for v in layer.trainable_weights]))

    storage, profile = current_backend().storage, cProfile.Profile()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, KERAS_SPARSE_OPT_PATH="native"))
        for label, module in list(sys.modules.items()):
            if label.startswith("keras_sparse_opt_torch") and hasattr(module, "is_on_host"):
                stack.enter_context(mock.patch.object(module, "is_on_host", lambda tensor: False))
        step(), step(), profile.runcall(step)
        with mock.patch.object(storage, "awaited", wraps=storage.awaited) as reads, _Ops() as seen:
            step()
    functions: Any = pstats.Stats(profile).stats
    calls = sum(each[1] for (file, *_), each in functions.items() if "keras_sparse_opt" in file)
    return {"launches": seen.launches, "waits": seen.waits + reads.call_count, "calls": calls}


def counts() -> dict[str, dict[str, int]]:
    return {name: counts_of(name) for name in LAYERS}


if __name__ == "__main__":
    serve(globals())
