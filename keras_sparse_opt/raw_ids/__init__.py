"""`keys`, which turns ids as people hold them into a form that passes through Keras unharmed."""

import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_sparse_opt.core import checks
from keras_sparse_opt.core.key_format import PADDING_ID
from keras_sparse_opt.raw_ids.containers import IdReader, library_of

_FRAMEWORKS = {"tensorflow": "tensorflow", "torch": "torch", "jax": "jax", "jaxlib": "jax"}


def keys(values: Any, padding: int | str | None = None, digits: str = "integer") -> Any:
    """Turns integers of up to 64 bits, or strings, into keys for the layers that take raw ids.

    A key is a pair of int32s, in one more axis. It is the same in every process, and however the
    id was stored. A missing value gives the padding key, which is two zeros.

    Args:
        values: An array, a list, a tensor of any framework, or a column or frame of pandas, Arrow
            or polars. A dict of columns is a frame. Lists of different lengths are padded. Floats
            must be whole numbers that weren't rounded.
        padding: One more value that stands for a missing one, such as -1 or "".
        digits: With "integer", a string that spells an integer as Python prints it is that
            integer, so `"7"` is `7` and `"007"` is not. With "text" it is another id.

    Returns:
        A tensor for tensors, and otherwise a NumPy array.

    Example:

    >>> print(kso.keys([[2**40 + 5, None], ["shoes"]]).shape)
    (2, 2, 2)
    >>> print((kso.keys([b"shoes", 7, 7]) == kso.keys(["shoes", 7.0, "7"])).all())
    True
    """
    reader = IdReader(checks.choice("integer", "text")("digits", digits) == "integer")
    if (pad := reader.ids_of(padding)).ndim:
        raise ValueError(f"`padding` must be one id. Received: padding={padding!r}")

    def on_host(values: Any) -> np.ndarray:
        ids = reader.ids_of(values)
        ids = ids if padding is None else np.where(ids == pad, PADDING_ID, ids)
        flipped = np.bitwise_xor(ids, PADDING_ID, order="C").astype("<i8", copy=False)
        return flipped.reshape(-1).view("<i4").reshape(*ids.shape, 2)

    columns = list(values.values()) if isinstance(values, Mapping) else [values]
    frameworks = {_FRAMEWORKS.get(library_of(column, _FRAMEWORKS)) for column in columns}
    if len(frameworks) != 1 or None in frameworks:
        return on_host(values)
    framework = importlib.import_module(f"keras_sparse_opt_{frameworks.pop()}.keys")
    results = [framework.keys_of(column, int(pad), on_host) for column in columns]
    if not isinstance(values, Mapping):
        return results[0]
    return framework.stack(results, min(len(results[0].shape) - 1, 1))


vars(keys)["autograph_info__"] = None  # inside `tf.data`, AutoGraph then leaves it as it is
