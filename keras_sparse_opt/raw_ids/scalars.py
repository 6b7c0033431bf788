"""Gives numbers and strings their ids: 64 bits each, as int64. Each function takes one kind."""

import decimal
import itertools
import numbers
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from keras_sparse_opt.core.key_format import ID_OF_2_TO_THE_63, PADDING_ID

_KINDS = numbers.Number, np.generic, str, bytes, bytearray, memoryview, uuid.UUID
_LEAST, _GREATEST = b"%d" % -(2**63), b"%d" % (2**64 - 1)
_LONGEST = len(_GREATEST)  # and as long as the least


def is_scalar(kind: type) -> bool:
    """Whether a value of this type is one id or a gap, and no container."""
    return issubclass(kind, _KINDS) or _is_missing(kind)


def _is_missing(kind: type) -> bool:
    """Whether the type is that of `None`, or of pandas's or NumPy's stand-in for it."""
    return kind.__name__ in ("NoneType", "NAType", "NaTType", "MaskedConstant")


def of_kind(kind: type, values: Sequence[Any], reads_digits: bool) -> np.ndarray:
    """Returns the ids of values that all have one type."""
    if _is_missing(kind):
        return np.full(len(values), PADDING_ID)
    if issubclass(kind, str | uuid.UUID):
        texts = values if issubclass(kind, str) else map(str, values)
        return _of_texts(list(map(str.encode, texts)), reads_digits)
    if issubclass(kind, bytes | bytearray | memoryview):
        return _of_texts(values if kind is bytes else list(map(bytes, values)), reads_digits)
    if issubclass(kind, float | np.floating | np.integer | np.bool_):
        return of_numbers(np.array(values))
    if issubclass(kind, decimal.Decimal):
        if broken := [each for each in values if not each.is_finite() or each != int(each)]:
            raise no_id(f"{broken[0]}, which is no whole number")
        return _of_integers(list(map(int, values)))
    if issubclass(kind, numbers.Integral):
        return _of_integers(values)
    raise no_id(f"{values[0]!r}, a {kind.__name__}")


def of_numbers(array: np.ndarray) -> np.ndarray:
    """Returns the ids of an array of integers, booleans or floats."""
    if array.dtype.kind == "f":
        return _of_floats(array)
    if array.dtype.kind not in "iub":
        raise no_id(f"values of dtype {array.dtype}")
    ids = array.astype("int64", copy=False)
    if array.dtype.kind == "u" and ids.min(initial=0) == PADDING_ID:
        return np.where(ids == PADDING_ID, ID_OF_2_TO_THE_63, ids)
    return ids


def _of_integers(values: Sequence[int]) -> np.ndarray:
    try:
        return np.fromiter(values, "int64", len(values))
    except OverflowError:
        integers = np.array(values, object)
    if (wide := integers[(integers < PADDING_ID) | (integers >= 2**64)]).size:
        raise no_id(f"{wide[0]}, which has more than 64 bits")
    bits = (integers % 2**64).astype("uint64")
    return np.where(integers < 0, bits.view("int64"), of_numbers(bits))


def _of_floats(array: np.ndarray) -> np.ndarray:
    is_gap, bits = np.isnan(array), np.finfo(array.dtype).nmant + 1
    known = np.where(is_gap, 0, array)
    if (rounded := known[np.abs(known) >= 2.0**bits]).size:
        raise ValueError(
            f"Expected ids that {array.dtype} holds exactly, which are those below 2**{bits}. "
            f"Received: {rounded[0]}, which may have been rounded already. pandas stores integers "
            'with gaps as floats, so read that column with `dtype="Int64"`, "UInt64" or `str`.'
        )
    if (broken := known[known != np.floor(known)]).size:
        raise no_id(f"{broken[0]}, which is no whole number")
    return np.where(is_gap, PADDING_ID, known.astype("int64"))


def _of_texts(texts: Sequence[bytes], reads_digits: bool) -> np.ndarray:
    """A text's id is its hash, unless it spells an integer."""
    ids = np.fromiter(map(xxhash.xxh3_64_intdigest, texts), "uint64", len(texts)).view("int64")
    if not reads_digits:
        return ids
    may_be_integer = np.frombuffer(bytes(map(bytes.isdigit, texts)), bool)
    if b"\0-" in b"\0".join([b"", *texts]):
        may_be_integer = may_be_integer | (np.array(texts, "S1") == b"-")
    if (places := np.flatnonzero(may_be_integer)).size:
        is_integer, integers = _spelled(list(itertools.compress(texts, may_be_integer.tobytes())))
        ids[places[is_integer]] = integers[is_integer]
    return ids


def _spelled(texts: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Finds the texts that are an integer of 64 bits as Python prints it, and those integers."""
    lengths = np.fromiter(map(len, texts), "int64", len(texts))
    cut = np.array(texts, f"S{_LONGEST}")
    is_negative = np.strings.startswith(cut, b"-")
    digits = np.strings.lstrip(cut, b"-")
    count = np.strings.str_len(digits)
    is_integer = np.strings.isdigit(digits) & (count + is_negative == lengths)
    is_integer &= ~np.strings.startswith(digits, b"0") | (lengths == 1)
    fits = (lengths == _LONGEST) & (cut <= np.where(is_negative, _LEAST, _GREATEST))
    is_integer &= (lengths < _LONGEST) | fits
    characters = digits.astype(cut.dtype).view("uint8").reshape(len(texts), _LONGEST)
    values = np.zeros(len(texts), "uint64")
    for place in range(count.max(initial=0, where=is_integer)):
        values = np.where(place < count, 10 * values + characters[:, place] - ord("0"), values)
    return is_integer, np.where(is_negative, -values.view("int64"), of_numbers(values))


def no_id(received: str) -> ValueError:
    return ValueError(
        f"Expected integers of up to 64 bits, or strings, as ids. Received: {received}. Convert "
        "them to one of those."
    )
