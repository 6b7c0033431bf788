"""Checks how a layer is being called, for the layers that do more in training than look up."""

from collections.abc import Callable
from typing import Any

import keras

from keras_sparse_opt.core import keras_internals
from keras_sparse_opt.core.tensors import Tensor
from keras_sparse_opt.runtime.backend import current_backend

PASS_TRAINING = (
    "Give your model's `call` the argument `training=None`, and Keras passes it down. In "
    "`compute_loss` or a loop of your own, pass `training` to the layer or the model."
)


def on_gradient(value: Tensor, callback: Callable[[], None]) -> Tensor:
    """Returns `value`, and calls back if a gradient is taken through it outside an export."""
    backend = current_backend()
    if backend.bags.needs_plain_ops():
        return value
    return backend.control.uncompiled(backend.bags.on_gradient, value, callback)


def check_runs_once(layer: keras.Layer) -> None:
    """Raises inside a function that is run again for its gradient, or mapped over the batch."""
    if keras_internals.is_called_from(*current_backend().control.transform_modules):
        raise ValueError(
            f"Expected `{type(layer).__name__}` '{layer.name}' to run once in a training step, as "
            "it changes its state. Received: a call inside `remat` or `vectorized_map`. Call it "
            "outside those, and create the models and layers that contain it outside `RematScope`."
        )


def check_metrics(output_as_loss: Any) -> None:
    """Raises if a metric is about to take an output that has this loss for a prediction."""
    if (config := keras_internals.unmeasured_compile_config()) is None:
        return
    loss, found = config["loss"], list[Any]()
    for metrics in (config["metrics"], config["weighted_metrics"]):
        pairs = [(loss, metrics)]
        if isinstance(loss, dict) and isinstance(metrics, dict):
            pairs = [(loss.get(name), each) for name, each in metrics.items()]
        elif isinstance(loss, list | tuple) and loss[1:] and isinstance(metrics, list | tuple):
            pairs = list(zip(loss, metrics, strict=False))
        for losses, group in pairs:
            if keras.tree.flatten(losses) == [output_as_loss]:
                found += filter(_compares, keras.tree.flatten(group))
    if found and keras_internals.is_inside("fit", "evaluate", "train_on_batch", "test_on_batch"):
        raise ValueError(
            "Expected no metric of predictions on the output of a `SampledSoftmax`, which is each "
            f"example's loss. Received: {[getattr(each, 'name', each) for each in found]}. Leave "
            "it out, and measure accuracy or recall on a second model, whose output is "
            "`head.top_k(hidden, k)` or `head.logits(hidden)`."
        )


def _compares(metric: Any) -> bool:
    """Whether a metric is one of Keras's that compare a prediction with a label."""
    is_keras = getattr(metric, "__module__", "").startswith("keras.")
    is_wrapper = type(metric) is keras.metrics.MeanMetricWrapper
    return isinstance(metric, str) or (is_keras and not is_wrapper)
