"""`kso.keys` gives one key for one id, however it is held."""

import keras
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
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
    ):
        assert_keys(form, [big, None])
    assert_keys(pd.Series([2**53 - 1, None]), [2**53 - 1, None])
    assert_keys([[1, 2], [3], [], None], [1, 2, 3, *[None] * 5])
    assert_keys(pd.Series([[1, 2], [3]]), [1, 2, 3, None])
    assert_keys(np.array([[4, -1]]), [4, None], padding=-1)
    assert_keys(pd.DataFrame({"a": [big, 1], "b": [0.0, None]}), [big, 0, 1, None])


def test_strings_however_they_are_stored():
    words = ["shoes", "größe", "7"]
    expected, encoded = kso.keys(words), [word.encode() for word in words]
    forms = [encoded, np.array(words), np.array(encoded), np.array(words, np.dtypes.StringDType())]
    forms += [pd.Series(words, dtype=dtype) for dtype in (object, "string", "category")]
    for form in forms:
        np.testing.assert_array_equal(kso.keys(form), expected)
    for gap in (pd.Series(["7", None]), pd.Series(["7", None], dtype="string"), ["7", ""]):
        assert kso.keys(gap, padding="").tolist() == [expected[2].tolist(), [0, 0]]
    assert kso.keys(["7", 7]).tolist() == [expected[2].tolist(), pair(7)]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (pd.Series([2**60 + 1, None]), 'rounded already.*dtype="Int64"'),
        (np.array([2**24], "float32"), r"below 2\*\*24"),
        ([1, np.inf], "rounded"),
        ([1.5], "no whole number"),
        ([2**64], "more than 64 bits"),
        ([True], "a bool"),
        (np.array(["2020-01-01"], "datetime64[D]"), "dtype datetime64"),
        ([[[1]], [1]], "different depths"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_no_id(values, message):
    with pytest.raises(ValueError, match=message):
        kso.keys(values)


WIDE = [2**62 + 1, -3, -1]


@pytest.mark.only("tensorflow")
def test_inside_tf_data():
    import tensorflow as tf

    def mapped(values, **options):
        data = tf.data.Dataset.from_tensors(values).map(lambda each: kso.keys(each, **options))
        assert data.element_spec._shape[-1] == 2
        return next(iter(data))

    assert_keys(tf.constant(WIDE, tf.int64), WIDE)
    assert mapped(np.array(WIDE), padding=-1).numpy().tolist() == [*map(pair, WIDE[:2]), [0, 0]]
    for values in (["shoes", "hat"], np.array([2**64 - 3], "uint64"), [3.0, np.nan], "hat"):
        np.testing.assert_array_equal(mapped(values), kso.keys(values))
    ragged = tf.ragged.constant([[1, 2], [], [3]])
    for values in (ragged, ragged.to_sparse()):
        assert mapped(values).to_list() == [[pair(1), pair(2)], [], [pair(3)]]


@pytest.mark.only("torch")
def test_torch_tensors():
    import torch

    assert_keys(torch.tensor(WIDE), [*WIDE[:2], None], padding=-1)
    assert_keys(torch.tensor([[1, 2], [-3, 4]], dtype=torch.int16).T, [1, -3, 2, 4])
    assert_keys(torch.tensor([2**64 - 3], dtype=torch.uint64), [-3])
    assert_keys(torch.tensor([3.0, np.nan]), [3, None])


@pytest.mark.only("jax")
def test_jax_arrays(x64):
    import jax

    for values in (np.array(WIDE), np.array([-3, -1], "int32"), np.array([2**32 - 1], "uint32")):
        for function in (kso.keys, jax.jit(kso.keys, static_argnums=1)):
            keys = function(jax.numpy.asarray(values), -1)
            np.testing.assert_array_equal(keys, kso.keys(values, -1))


def test_they_pass_through_keras_unharmed():
    model = keras.Sequential([keras.Input((2,), dtype="int32"), keras.layers.Identity()])
    np.testing.assert_array_equal(model.predict(kso.keys(WIDE), verbose=0), kso.keys(WIDE))
