"""`kso.keys` gives one key for one id, however it is held."""

import collections
import decimal
import io
import re
import tracemalloc
import uuid

import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
import xxhash
from hypothesis import example, given
from hypothesis import strategies as st

import keras_sparse_opt as kso
from keras_sparse_opt.core.key_format import TABULATION

IDS = st.integers(-(2**63) + 1, 2**63 - 1)


def pair(number):
    """By Python's own arithmetic."""
    bits = 0 if number is None else number % 2**64 ^ 2**63
    return [(half + 2**31) % 2**32 - 2**31 for half in (bits % 2**32, bits >> 32)]


def assert_keys(values, numbers, **options):
    keys = np.asarray(kso.keys(values, **options))
    assert keys.dtype == np.int32 and keys.reshape(-1, 2).tolist() == list(map(pair, numbers))


def test_they_stay_as_they_were_released():
    """The numbers are XXH3's published ones for no bytes and for "abc"."""
    assert_keys(["", "abc", b"abc"], [0x2D06800538D394C2, *[0x78AF5F94892F3950] * 2])
    assert kso.keys(5).tolist() == [5, -(2**31)] and kso.keys([]).shape == (0, 2)
    assert int(TABULATION.sum(dtype="int64")) == 1098914793984


@given(st.lists(IDS, min_size=1, max_size=5))
def test_integers_however_they_are_stored(numbers):
    signed = np.array(numbers, "int64")
    forms = [numbers, tuple(numbers), signed, signed.view("uint64"), signed.astype(">i8")]
    forms += [signed.view("uint64").tolist(), signed.astype(object), list(signed)]
    forms += [pd.Series(signed, dtype=dtype) for dtype in ("int64", "Int64", "category", object)]
    forms += [pa.array(signed), pa.chunked_array([signed[:1], signed[1:]]), pl.Series(signed)]
    forms += [pl.Series(numbers, dtype=pl.Int128), list(map(decimal.Decimal, numbers))]
    forms += [list(map(str, numbers)), signed.view("uint64").astype("S20"), iter(numbers)]
    for form in (*forms, pd.Index(signed), np.repeat(signed, 2)[::2]):
        assert_keys(form, numbers)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "float32"])
def test_narrow_types(dtype):
    numbers = [0, 100, 200 if dtype[0] == "u" else -100]
    assert_keys(np.array(numbers, dtype), numbers)


def test_gaps_give_the_padding_key():
    big = 2**62 + 1
    masked = np.ma.masked_equal([big, 0], 0)
    columns = [pd.Series([big, None], dtype=dtype) for dtype in ("Int64", "UInt64", object)]
    for form in (
        [big, None],
        [big, np.nan],
        [big, pd.NA],
        masked,
        *columns,
        columns[0].astype("category"),
        columns[0].astype("int64[pyarrow]"),
        pa.array([big, None]),
        pa.array([big, None]).dictionary_encode(),
        pl.Series([big, None]),
    ):
        assert_keys(form, [big, None])
    assert_keys(pd.Series([2**53 - 1, None]), [2**53 - 1, None])
    assert_keys([[1, 2], [3], [], None], [1, 2, 3, *[None] * 5])
    assert_keys([[[1, 2]], [3, 4]], [1, 2, None, None, 3, None, 4, None])
    bags = [[big, None], None, [3]]
    for form in (pd.Series(bags), pa.array(bags), pl.Series(bags)):
        assert_keys(form, [big, None, None, None, 3, None])
    assert_keys(pd.Series(pd.arrays.ArrowExtensionArray(pa.array(bags[:1]))), bags[0])
    assert_keys(np.array([[4, -1]]), [4, None], padding=-1)
    assert_keys(pd.DataFrame({"a": [big, 1], "b": [0.0, None]}), [big, 0, 1, None])


def test_strings_however_they_are_stored():
    words = ["shoes", "größe", "7"]
    expected, encoded = kso.keys(words), [word.encode() for word in words]
    forms = [encoded, np.array(words), np.array(encoded), np.array(words, np.dtypes.StringDType())]
    forms += [pd.Series(words, dtype=dtype) for dtype in (object, "string", "category")]
    forms += [pa.array(words), pa.array(encoded), pa.array(words, pa.string_view())]
    forms += [pl.Series(words, dtype=dtype) for dtype in (pl.String, pl.Categorical)]
    for form in forms:
        np.testing.assert_array_equal(kso.keys(form), expected)
    for gap in (pd.Series(["7", None]), pd.Series(["7", None], dtype="string"), ["7", ""]):
        assert kso.keys(gap, padding="").tolist() == [expected[2].tolist(), [0, 0]]


def hashed(text):
    return xxhash.xxh3_64_intdigest(text.encode() if isinstance(text, str) else text)


EDGES = [2**64 - 1, 2**64, 2**63 + 1, 10**19, 10**20, -(2**63) + 1, -(2**63) - 1, 0, -1]
NEAR = ["007", "+7", "7.0", "-0", "--7", "7-", "-", "", " 7", "7\0", "1_0", "\u0667", "0" * 30]


@given(st.lists(st.text("-+0179. ", max_size=21) | st.integers(-(2**65), 2**65).map(str)))
@example([*map(str, EDGES), *NEAR, f"{10**19}7"])
def test_a_string_that_spells_an_integer_is_that_integer(texts):
    def expected(text):
        is_integer = re.fullmatch("0|-?[1-9][0-9]*", text) and -(2**63) <= int(text) < 2**64
        return int(text) if is_integer and int(text) != 2**63 else hashed(text)

    assert_keys(texts, list(map(expected, texts)))
    assert_keys(texts, list(map(hashed, texts)), digits="text")


def test_only_the_least_signed_integer_is_padding():
    top = [hashed(str(2**63))]
    for form in (2**63, str(2**63), np.array([2**63], "uint64"), pa.array([2**63], pa.uint64())):
        assert_keys(form, top)
    assert_keys([2**63, -(2**63), str(-(2**63)), "-1", -1], [*top, *[None] * 4], padding="-1")


@pytest.mark.filterwarnings("ignore::pandas.errors.DtypeWarning")
def test_a_column_has_the_same_keys_whatever_else_is_in_its_file():
    def column(*lines):
        return pd.read_csv(io.StringIO("".join(f"{each},0\n" for each in ("id", *lines))))["id"]

    top = 2**63 + 5
    assert_keys(column(7, r"\N"), [7, None], padding=r"\N")
    assert_keys(column(7, top, "x")[:2], [7, top])
    assert_keys(column(7, top, ""), [7, top, None], padding="")
    long = column(*[7] * 300_000, "x")  # pandas reads it in parts, each with a type of its own
    assert {type(long[0]), type(long[299_999])} == {int, str}
    assert (kso.keys(long[:-1]) == pair(7)).all()


def test_frames_of_each_library(tmp_path):
    columns = {
        "user": [2**62 + 1, None, 3],
        "columns": ["a", None, "b"],
        "new": [True, False, None],
    }
    table = pa.table(columns)
    pa.parquet.write_table(table, tmp_path / "log.parquet")
    coded = pa.parquet.read_table(tmp_path / "log.parquet", read_dictionary=["columns"])
    frames = [columns, table, table.to_batches()[0], coded, pl.DataFrame(columns)]
    frames += [coded.to_pandas(types_mapper=pd.ArrowDtype), pd.DataFrame(columns, dtype=object)]
    for frame in frames:
        assert kso.keys(frame).shape == (3, 3, 2)
        assert_keys(frame, [2**62 + 1, hashed("a"), 1, None, None, 0, 3, hashed("b"), None])
    assert_keys(coded["columns"].chunk(0), [hashed("a"), None, hashed("b")])
    assert_keys(pd.Series({"columns": 4, "b": 5}), [4, 5])
    assert_keys({"user": 4, "item": "5"}, [4, 5])
    bags = {"user": [1, 2], "seen": [[3, 4], [5]]}
    for frame in (bags, pd.DataFrame(bags), pa.table(bags), pl.DataFrame(bags)):
        assert kso.keys(frame).shape == (2, 2, 2, 2)
        assert_keys(frame, [1, None, 3, 4, 2, None, 5, None])


def test_bytes_keep_their_last_zero_and_other_types_have_keys():
    binary = uuid.UUID(int=2**120 + 256)
    raw = binary.bytes
    forms = [raw, [raw], bytearray(raw), pl.Series([raw]), pa.array([raw], pa.binary(16))]
    for form in (*forms, pa.scalar(raw), np.array([raw], "V16"), np.array(raw, object)):
        assert_keys(form, [hashed(raw)])
    for form in (binary, [binary], pd.Series([binary]), pa.array([raw], pa.uuid())):
        assert_keys(form, [hashed(str(binary))])
    assert_keys(collections.deque([7, "a"]), [7, hashed("a")])
    for form in (
        [True, False],
        np.array([True, False]),
        pl.Series([True, False]),
        range(1, -1, -1),
    ):
        assert_keys(form, [1, 0])


@pytest.mark.only("torch")
def test_a_list_with_a_gap_is_converted_a_type_at_a_time(monkeypatch):
    calls, real = [], kso.raw_ids.scalars.of_kind
    monkeypatch.setattr(
        kso.raw_ids.scalars, "of_kind", lambda *given: calls.append(len(given[1])) or real(*given)
    )
    for values in ([*range(500), None], [None, *["a"] * 500], [1.0] * 500, [[1], [2, 3, 4]] * 125):
        calls.clear(), kso.keys(values)
        assert max(calls) == 500 and len(calls) <= 3


@pytest.mark.only("torch")
def test_bags_that_would_be_nearly_all_padding_are_refused_before_they_are_padded():
    bags = [[1, 2]] * 10_000 + [list(range(100_000))]
    tracemalloc.start()
    with pytest.raises(ValueError, match=r"134,217,728 places.*\(10001, 100000\)"):
        kso.keys(bags)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (pd.Series([2**60 + 1, None]), 'rounded already.*dtype="Int64"'),
        (np.array([2**24], "float32"), r"below 2\*\*24"),
        ([1, np.inf], "rounded"),
        ([1.5], "no whole number"),
        ([2**64], "more than 64 bits"),
        ([1j], "a complex"),
        ([decimal.Decimal("1.5")], "no whole number"),
        (object(), "a object"),
        (pl.LazyFrame({"a": [1]}), "LazyFrame"),
        (pa.array([1], pa.timestamp("s")), "dtype datetime64"),
        (np.array([b"\1\2", b"\1\0"]), r"view\('V2'\)"),
        ({"a": [1], "b": [1, 2]}, "columns of one length"),
        ([{"a": 1}], "dict inside a list"),
        (np.array(["2020-01-01"], "datetime64[D]"), "dtype datetime64"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_no_id(values, message):
    with pytest.raises(ValueError, match=message):
        kso.keys(values)


WIDE = [2**62 + 1, -3, -1]


@pytest.mark.only("tensorflow")
def test_inside_tf_data(caplog):
    import tensorflow as tf

    def mapped(values, **options):
        data = tf.data.Dataset.from_tensors(values).map(lambda each: kso.keys(each, **options))
        assert data.element_spec._shape[-1] == 2
        return next(iter(data))

    assert_keys(tf.constant(WIDE, tf.int64), WIDE)
    assert mapped(np.array(WIDE), padding=-1).numpy().tolist() == [*map(pair, WIDE[:2]), [0, 0]]
    for values in (["shoes", "hat"], np.array([2**64 - 3], "uint64"), [3.0, np.nan], "hat"):
        np.testing.assert_array_equal(mapped(values), kso.keys(values))
    frame = {"user": ["7", "a"], "item": np.array([2**63, 1], "uint64"), "new": [True, False]}
    for values in (b"a\0", frame):
        np.testing.assert_array_equal(mapped(values), kso.keys(values))
    assert_keys(tf.constant(b"a\0"), [hashed(b"a\0")])
    assert mapped("7", digits="text").numpy().tolist() == pair(hashed("7"))
    assert "AutoGraph" not in caplog.text
    ragged = tf.ragged.constant([[1, 2], [], [3]])
    for values in (ragged, ragged.to_sparse()):
        assert mapped(values).to_list() == [[pair(1), pair(2)], [], [pair(3)]]


@pytest.mark.only("torch")
def test_torch_tensors():
    import torch

    assert_keys(torch.tensor(WIDE), [*WIDE[:2], None], padding=-1)
    assert_keys(torch.tensor([[1, 2], [-3, 4]], dtype=torch.int16).T, [1, -3, 2, 4])
    assert_keys(torch.tensor([2**64 - 3, 2**63], dtype=torch.uint64), [-3, hashed(str(2**63))])
    assert_keys({"a": torch.tensor([1, 2]), "b": torch.tensor([True, False])}, [1, 1, 2, 0])
    assert_keys([torch.tensor(1), torch.tensor(2)], [1, 2])
    assert_keys([torch.tensor([1, 2]), torch.tensor([3])], [1, 2, 3, None])
    assert_keys(torch.tensor([3.0, np.nan]), [3, None])


@pytest.mark.only("jax")
def test_jax_arrays(x64):
    import jax

    others = [np.array([2**32 - 1], "uint32"), np.array([2**63], "uint64"), np.array([True])]
    for values in (np.array(WIDE), np.array([-3, -1], "int32"), *others):
        for function in (kso.keys, jax.jit(kso.keys, static_argnums=1)):
            keys = function(jax.numpy.asarray(values), -1)
            np.testing.assert_array_equal(keys, kso.keys(values, -1))


def test_they_pass_through_keras_unharmed():
    model = keras.Sequential([keras.Input((2,), dtype="int32"), keras.layers.Identity()])
    np.testing.assert_array_equal(model.predict(kso.keys(WIDE), verbose=0), kso.keys(WIDE))
