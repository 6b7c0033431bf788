"""int8 tables: Keras's codes and scales for some rows, and what `model.quantize` needs of us."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_sparse_opt.core import keras_internals as internals
from keras_sparse_opt.core.tensors import dtype_of
from keras_sparse_opt.optimizers.interface import RowOptimizer, stores_in
from keras_sparse_opt.runtime.patches import Patches, wrap_class
from keras_sparse_opt.state.moving import numpy_dtype

MODE = "int8"


def quantized_rows(layer: keras.layers.Embedding, vectors: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the codes and scales that quantizing the layer would give those vectors."""
    quantizer = getattr(layer.quantization_config, "weight_quantizer", None)
    vectors = np.asarray(vectors).astype(numpy_dtype(dtype_of(layer.embeddings_scale)))
    parts = (quantizer or keras.quantizers.AbsMaxQuantizer(axis=-1))(vectors, to_numpy=True)
    codes, scales = map(keras.ops.convert_to_numpy, parts)
    return codes, scales[:, 0]


def watch_quantize() -> None:
    """Has `quantize` check our layers first, and let go of the optimizer's tables afterwards."""
    wrap_class(keras.Model, "quantize", _quantize)


def _quantize(
    method: Callable[..., Any],
    model: keras.Model,
    mode: Any = None,
    config: Any = None,
    filters: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    layers = [each for each in internals.layers_in(model) if not each.quantization_mode]
    ours = [each for each in layers if hasattr(each, "_id_map") or hasattr(each, "_sampler")]
    for layer in (each for each in ours if isinstance(each, keras.layers.Embedding)):
        if internals.passes_filters(layer, filters):
            layer._check_can_quantize(mode or getattr(config, "mode", None))
    result = method(model, mode, config, filters, *args, **kwargs)
    optimizer = getattr(model, "optimizer", None)
    tables = [e for e in layers if isinstance(e, keras.layers.Embedding) and e.quantization_mode]
    if tables and optimizer is not None and (ours or isinstance(optimizer, RowOptimizer)):
        _drop_optimizer(model)
    return result


def _drop_optimizer(model: keras.Model) -> None:
    """It holds the float tables and their state, which would stay in memory and in each file."""
    optimizers = [store.optimizer for store in stores_in(model.optimizer)]
    for attachment in {each for o in optimizers for each in o._attachments if each.model is model}:
        attachment.detach()
    internals.drop_optimizer(model)
    Patches().wrap(model, "make_train_function", functools.partial(_make_train_function, model))


def _make_train_function(model: keras.Model, method: Callable[..., Any], **kwargs: Any) -> Any:
    if model.optimizer is None:
        raise ValueError(
            "Expected an optimizer. Received: a model whose `quantize` has dropped it, with the "
            "float tables. To train the other weights, call `compile` again."
        )
    return method(**kwargs)
