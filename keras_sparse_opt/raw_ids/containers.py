"""Takes lists, arrays, columns and frames apart, and gives their ids in one padded array."""

import dataclasses
import itertools
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_sparse_opt.core.key_format import PADDING_ID
from keras_sparse_opt.raw_ids import scalars

# A padded result may have this many places, or this many for each of its ids.
_MOST_PLACES, _MOST_PLACES_AN_ID = 2**27, 100
_RUN = 2**13  # values that are converted together, and stay in the cache meanwhile


def library_of(value: Any, libraries: Container[str]) -> str:
    """Returns which of the packages a value's class comes from, if any, and imports none."""
    packages = (cls.__module__.partition(".")[0] for cls in type(value).__mro__)
    return next((package for package in packages if package in libraries), "")


@dataclasses.dataclass(frozen=True)
class IdReader:
    """Reads the ids in any container.

    Attributes:
        reads_digits: A string that spells an integer gets that integer's id.
    """

    reads_digits: bool

    def ids_of(self, values: Any) -> np.ndarray:
        """Returns the 64 bits of each id, as int64."""
        if scalars.is_scalar(type(values)):
            return scalars.of_kind(type(values), [values], self.reads_digits).reshape(())
        if isinstance(values, Mapping):
            return self._of_columns(values.values())
        readers = {"pandas": self._of_pandas, "pyarrow": self._of_arrow, "polars": self._of_polars}
        if library := library_of(values, readers):
            return readers[library](values)
        if isinstance(values, np.ma.MaskedArray):
            return self._with_gaps(values.compressed(), np.ma.getmaskarray(values))
        if hasattr(values, "__array__"):
            return self._of_array(np.asarray(values))
        if not isinstance(values, Iterable):
            raise scalars.no_id(f"{values!r}, a {type(values).__name__}")
        return self._of_list(values if isinstance(values, list | tuple) else list(values))

    # Each library's own conversion is used only where it is exact: with a gap, most give floats.

    def _of_pandas(self, values: Any) -> np.ndarray:
        if getattr(values, "ndim", None) == 2:
            return self._of_columns(column for _, column in values.items())
        if isinstance(getattr(values, "dtype", np.dtype("O")), np.dtype):
            return self._of_array(np.asarray(values))
        array = getattr(values, "array", values)
        if hasattr(array, "categories"):
            return np.append(self.ids_of(array.categories), PADDING_ID)[array.codes]
        if hasattr(array.dtype, "pyarrow_dtype"):
            return self._of_arrow(array.__arrow_array__())
        is_missing = np.asarray(array.isna())
        return self._with_gaps(np.asarray(array[~is_missing]), is_missing)

    def _of_arrow(self, values: Any) -> np.ndarray:
        from pyarrow import types

        if hasattr(values, "column_names"):
            return self._of_columns(values.columns)
        if hasattr(values, "as_py"):
            return self.ids_of(values.as_py())
        if types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
        if types.is_primitive(values.type):
            present, is_missing = values.drop_null(), values.is_null()
            return self._with_gaps(
                *(each.to_numpy(zero_copy_only=False) for each in (present, is_missing))
            )
        is_text = types.is_string(values.type) or types.is_large_string(values.type)
        return self.ids_of(values.to_numpy(zero_copy_only=False) if is_text else values.to_pylist())

    def _of_polars(self, values: Any) -> np.ndarray:
        import polars

        if isinstance(values, polars.DataFrame):
            return self._of_columns(values.get_columns())
        if not isinstance(values, polars.Series):
            raise scalars.no_id(f"a polars {type(values).__name__}, which holds no values yet")
        if (values.dtype.is_integer() or values.dtype.is_float()) and "128" not in str(
            values.dtype
        ):
            return self._with_gaps(values.drop_nulls().to_numpy(), values.is_null().to_numpy())
        return self._of_list(values.to_list())

    def _with_gaps(self, present: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
        found = self._of_array(present)
        ids = np.full(is_missing.shape + found.shape[1:], PADDING_ID)
        ids[~is_missing] = found
        return ids

    def _of_columns(self, columns: Iterable[Any]) -> np.ndarray:
        """The columns lie along the second axis. Beside bags, a lone id is a bag of one."""
        parts = list(map(self.ids_of, columns))
        if len(lengths := {part.shape[:1] for part in parts}) != 1:
            raise ValueError(
                f"Expected columns of one length. Received: the shapes {sorted(lengths)}. Call "
                "`kso.keys` on each by itself."
            )
        rank = max(part.ndim for part in parts)
        parts = [part.reshape(part.shape + (1,) * (rank - part.ndim)) for part in parts]
        shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
        axis, count = min(rank, 1), sum(np.count_nonzero(part != PADDING_ID) for part in parts)
        ids = _padding((*shape[:axis], len(parts), *shape[axis:]), count)
        for place, part in enumerate(parts):
            np.moveaxis(ids, axis, 0)[place, ...][tuple(map(slice, part.shape))] = part
        return ids

    def _of_array(self, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind not in "OSUTV":
            return scalars.of_numbers(array)
        if array.dtype.kind == "S":
            _check_no_byte_is_lost(array)
        ids = self._of_list(array.ravel().tolist())
        return ids.reshape(array.shape + ids.shape[1:])

    def _of_list(self, values: Sequence[Any]) -> np.ndarray:
        """Converts the values of each type together. NumPy would make all floats or strings."""
        ids = np.empty(len(values), "int64")
        for start in range(0, len(values), _RUN):
            run, found = values[start : start + _RUN], ids[start : start + _RUN]
            kinds = list(set(map(type, run)))
            if not all(map(scalars.is_scalar, kinds)):
                return self._of_bags(values)
            if len(kinds) == 1:
                found[:] = scalars.of_kind(kinds[0], run, self.reads_digits)
                continue
            numbers = np.fromiter(map(kinds.index, map(type, run)), "int32", len(run))
            for number, kind in enumerate(kinds):
                chosen = list(itertools.compress(run, (numbers == number).tobytes()))
                found[numbers == number] = scalars.of_kind(kind, chosen, self.reads_digits)
        return ids

    def _of_bags(self, values: Sequence[Any]) -> np.ndarray:
        """Pads a list of containers to the longest. Beside them, a lone id is a bag of one."""

        def as_python(value: Any) -> Any:
            if isinstance(value, Mapping):
                raise scalars.no_id("a dict inside a list, where only a dict of columns will do")
            return value if isinstance(value, list | tuple) else self.ids_of(value).tolist()

        values = list(map(as_python, values))
        if all(isinstance(value, int) for value in values):  # they were tensors with no axis
            return np.array(values, "int64")
        bags = [[value] if isinstance(value, int) else value for value in values]
        flat = self._of_list(list(itertools.chain.from_iterable(bags)))
        lengths = np.fromiter(map(len, bags), "int64", len(bags))
        shape = len(bags), int(lengths.max()), *flat.shape[1:]
        ids = _padding(shape, np.count_nonzero(flat != PADDING_ID))
        ids[np.arange(shape[1]) < lengths[:, None]] = flat
        return ids


def _padding(shape: tuple[int, ...], count: Any) -> np.ndarray:
    """Returns an array of padding that is to hold `count` ids."""
    if math.prod(shape) > max(_MOST_PLACES, _MOST_PLACES_AN_ID * count):
        raise ValueError(
            f"Expected bags that pad to at most {_MOST_PLACES:,} places, or to at most "
            f"{_MOST_PLACES_AN_ID} for each id. Received: {count:,} ids that pad to the shape "
            f"{shape}. Cut the longest bags short, or call `kso.keys` on a batch at a time."
        )
    return np.full(shape, PADDING_ID)


def _check_no_byte_is_lost(array: np.ndarray) -> None:
    """NumPy drops the zeros that end fixed-width bytes. Text has none, but a binary UUID may."""
    codes = np.ascontiguousarray(array).reshape(-1, 1).view("uint8")
    if not codes[:, -1:].all() and ((codes > 0) & (codes < ord("\t"))).any():
        raise ValueError(
            f"Expected binary ids in a list, or with the dtype object or 'V{array.itemsize}'. "
            f"Received: dtype {array.dtype}, which can't tell a last byte of zero from padding. "
            f"If they all have {array.itemsize} bytes, pass `ids.view('V{array.itemsize}')`."
        )
