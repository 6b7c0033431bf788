"""`keys`, which turns ids as people hold them into a form that passes through Keras unharmed."""

import importlib
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

from keras_sparse_opt.core.key_format import PADDING_ID

_FRAMEWORKS = {"tensorflow": "tensorflow", "torch": "torch", "jax": "jax", "jaxlib": "jax"}
_SEQUENCES = list, tuple, np.ndarray


def keys(values: Any, padding: int | str | None = None) -> Any:
    """Turns integers of up to 64 bits, or strings, into keys for `kso.layers.DynamicEmbedding`.

    A key is a pair of int32s, in one more axis. It is the same in every process and release, and
    however the id was stored. A missing value gives the padding key, which is two zeros.

    Args:
        values: A NumPy array, a list, a pandas column or frame, or a tensor of any framework. Lists
            of different lengths are padded. Floats must be whole numbers that weren't rounded.
        padding: One more value that stands for a missing one, such as -1 or "".

    Returns:
        A tensor for a tensor, and otherwise a NumPy array.

    Example:

    >>> print(kso.keys([[2**40 + 5, None], ["shoes"]]).shape)
    (2, 2, 2)
    >>> print((kso.keys([b"shoes", 7]) == kso.keys(["shoes", 7.0])).all())
    True
    """
    pad = PADDING_ID if padding is None else _id_of(padding)

    def on_host(values: Any) -> np.ndarray:
        ids = _ids_of(values)
        ids = ids if padding is None else np.where(ids == pad, PADDING_ID, ids)
        flipped = np.bitwise_xor(ids, PADDING_ID, order="C").astype("<i8", copy=False)
        return flipped.reshape(-1).view("<i4").reshape(*ids.shape, 2)

    for cls in type(values).__mro__:
        if framework := _FRAMEWORKS.get(cls.__module__.partition(".")[0]):
            own = importlib.import_module(f"keras_sparse_opt_{framework}.keys")
            return own.keys_of(values, pad, on_host)
    return on_host(values)


def _ids_of(values: Any) -> np.ndarray:
    """The ids' bits as int64. A string's are its hash."""
    if hasattr(values, "columns"):
        return np.stack([_ids_of(values.iloc[:, i]) for i in range(values.shape[1])], axis=1)
    if hasattr(values, "isna") and not isinstance(values.dtype, np.dtype):
        return _of_extension_array(getattr(values, "array", values))
    if isinstance(values, np.ma.MaskedArray):
        return _with_gaps(values.compressed(), np.ma.getmaskarray(values))
    if isinstance(values, list | tuple):
        return _of_list(values)
    array = np.asarray(values)
    if array.dtype.kind in "iu":
        return array.astype("int64", copy=False)
    if array.dtype.kind == "f":
        return _of_floats(array)
    if array.dtype.kind not in "OSUT":
        raise _no_id(f"values of dtype {array.dtype}")
    ids = _of_list(array.ravel().tolist())
    return ids.reshape(array.shape + ids.shape[1:])


def _of_extension_array(array: Any) -> np.ndarray:
    """NumPy would get one that has gaps as floats."""
    is_missing = np.asarray(array.isna())
    if hasattr(array, "categories"):
        return np.append(_ids_of(array.categories), PADDING_ID)[array.codes]
    return _with_gaps(np.asarray(array[~is_missing] if is_missing.any() else array), is_missing)


def _with_gaps(present: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
    own = _ids_of(present)
    ids = np.full(is_missing.shape + own.shape[1:], PADDING_ID)
    ids[~is_missing] = own
    return ids


def _of_list(values: Any) -> np.ndarray:
    """NumPy would make floats or strings of a list that has several types."""
    kinds = set(map(type, values))
    if kinds <= {str, bytes}:
        encoded = (
            values if kinds == {bytes} else map(str.encode if kinds == {str} else _bytes, values)
        )
        return _from_unsigned(map(xxhash.xxh3_64_intdigest, encoded), len(values))
    if kinds == {int} and PADDING_ID <= min(values) <= max(values) < 2**63:
        return np.array(values, "int64")
    if not any(issubclass(kind, _SEQUENCES) for kind in kinds):
        return np.fromiter(map(_id_of, values), "int64", len(values))
    rows = [_ids_of(each if isinstance(each, _SEQUENCES) else [each]) for each in values]
    if len({row.ndim for row in rows}) > 1:
        raise _no_id("lists that are nested to different depths")
    ids = np.full((len(rows), *np.max([row.shape for row in rows], axis=0)), PADDING_ID)
    for place, row in enumerate(rows):
        ids[place][tuple(slice(size) for size in row.shape)] = row
    return ids


def _from_unsigned(numbers: Iterable[int], count: int) -> np.ndarray:
    return np.fromiter(numbers, "uint64", count).view("int64")


def _bytes(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else text


def _id_of(value: Any) -> int:
    if isinstance(value, str | bytes):
        value = xxhash.xxh3_64_intdigest(_bytes(value))
    elif value is None or type(value).__name__ in ("NAType", "NaTType"):
        return PADDING_ID
    elif isinstance(value, float | np.floating):
        return int(_of_floats(np.array([value]))[0])
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise _no_id(f"{value!r}, a {type(value).__name__}")
    if not PADDING_ID <= int(value) < 2**64:
        raise _no_id(f"{value}, which has more than 64 bits")
    return (int(value) - PADDING_ID) % 2**64 + PADDING_ID


def _of_floats(array: np.ndarray) -> np.ndarray:
    is_missing, bits = np.isnan(array), np.finfo(array.dtype).nmant + 1
    known = np.where(is_missing, 0, array)
    if (rounded := known[np.abs(known) >= 2.0**bits]).size:
        raise ValueError(
            f"Expected ids that {array.dtype} holds exactly, which are those below 2**{bits}. "
            f"Received: {rounded[0]}, which may have been rounded already. pandas stores integers "
            'with gaps as floats, so read that column with `dtype="Int64"`, "UInt64" or `str`.'
        )
    if (broken := known[known != np.floor(known)]).size:
        raise _no_id(f"{broken[0]}, which is no whole number")
    return np.where(is_missing, PADDING_ID, known.astype("int64"))


def _no_id(received: str) -> ValueError:
    return ValueError(
        f"Expected integers of up to 64 bits, or strings, as ids. Received: {received}. Convert "
        "them to one of those."
    )
