"""What `EmbeddingBag` gives, and its gradients, against float64 NumPy and other libraries."""

import warnings

import keras
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops

import keras_sparse_opt as kso
from helpers import (
    BACKEND,
    array,
    assert_close,
    assert_same_weights,
    bag_data,
    bag_model,
    compiled,
    fit,
    line_of_table,
    quick_compiler,
    total,
)
from keras_sparse_opt.layers import EmbeddingBag

pytestmark = [pytest.mark.shared_out, pytest.mark.usefixtures("always_pooled")]

COMBINERS = ["sum", "mean", "sqrtn"]
RANDOM = np.random.default_rng(0)
TABLE = RANDOM.normal(size=(7, 11)).astype("float32")
# Repeats, padding, ids outside the table, an empty bag, and one whose weights cancel.
IDS = np.array([[1, 1, 6], [0, 2, -1], [7, -8, 2**31 - 1], [3, 4, 0], [0, 0, 0]], "int32")
WEIGHTS = RANDOM.uniform(0.5, 2, IDS.shape).astype("float32")
WEIGHTS[3] = [1, -1, 0]
FACTORS = RANDOM.normal(size=(5, 11)).astype("float32")


def expected(table, ids, weights, combiner, first=0):
    result = np.zeros((len(ids), table.shape[1]))
    for bag, own in enumerate(ids):
        pairs = [(i, weights[bag][j]) for j, i in enumerate(own) if first <= i < len(table)]
        factors = np.array([weight for _, weight in pairs], "float64")
        divisor = {"sum": 1, "mean": factors.sum(), "sqrtn": np.linalg.norm(factors)}[combiner]
        if abs(divisor) > 1e-4:  # so that it stays zero under a finite difference
            result[bag] = sum(table[i].astype("float64") * weight for i, weight in pairs) / divisor
    return result


def slope(function, at):
    at, result = at.astype("float64"), np.zeros(at.shape)
    for index in np.ndindex(at.shape):
        step = np.zeros(at.shape)
        step[index] = 1e-6
        result[index] = (function(at + step) - function(at - step)) / 2e-6
    return result


class Weighted(keras.Model):
    """Its ids' weights are a variable, so that a step of SGD shows their gradient."""

    def __init__(self, layer, is_weighted):
        super().__init__()
        self.layer, self.is_weighted = layer, is_weighted
        if is_weighted:
            self.factors = self.add_weight(IDS.shape, keras.initializers.Constant(WEIGHTS))
        self.built = True

    def call(self, ids):
        weights = self.factors * 1 if self.is_weighted else None
        return ops.sum(ops.multiply(self.layer(ids, weights), FACTORS), axis=1)


def check_a_step(optimizer, combiner, is_weighted, first=1, **options):
    model = Weighted(EmbeddingBag(7, 11, combiner, bool(first), weights=TABLE), is_weighted)
    model.compile(optimizer, total, **options)
    weights = WEIGHTS if is_weighted else np.ones(IDS.shape)

    def loss(table, weights):
        return (expected(table, IDS, weights, combiner, first) * FACTORS).sum()

    assert_close(float(model.train_on_batch(IDS, np.zeros(5))), loss(TABLE, weights))
    assert_close(model.layer.embeddings, TABLE - slope(lambda t: loss(t, weights), TABLE))
    if is_weighted:
        assert_close(model.factors, weights - slope(lambda w: loss(TABLE, w), weights))
    return model


@pytest.mark.parametrize(
    ("combiner", "is_weighted"),
    [("sum", False), ("mean", True), ("sqrtn", True)]
    + [("sum", True), ("mean", False), ("sqrtn", False)] * (BACKEND == "torch"),
)
def test_a_step_equals_float64(combiner, is_weighted, path):
    model = check_a_step(kso.SGD(1.0), combiner, is_weighted, first=int(combiner != "sum"))
    assert line_of_table(model)[1:3] == ("rows", path)


@pytest.mark.parametrize(
    "how",
    [
        "as it is",
        pytest.param("jit_compile", marks=[pytest.mark.heavy] * (BACKEND == "torch")),
        "run_eagerly",
    ],
)
@pytest.mark.parametrize("library", [keras.optimizers, kso], ids=["stock", "ours"])
def test_under_any_optimizer_and_compiler(library, how):
    options = {} if how == "as it is" else {how: True}
    with quick_compiler(how == "jit_compile"):
        check_a_step(library.SGD(1.0), "mean", True, **options)


def test_a_stock_optimizer_gets_repeats_summed():
    """On TensorFlow it would square each by itself."""
    models = bag_model(pooled=True), bag_model()
    models[0].compile(keras.optimizers.Adagrad(0.5), "mse")
    models[1].compile(kso.Adagrad(0.5), "mse")
    assert_same_weights(*(fit(model, *bag_data()) for model in models))


@given(data=st.data(), combiner=st.sampled_from(COMBINERS), mask_zero=st.booleans())
def test_any_ids(data, combiner, mask_zero):
    # JAX compiles each op for each shape.
    shape = data.draw(
        st.sampled_from([(3, 4), (2, 0), (0, 3), (3, 1)][: 2 + 2 * (BACKEND != "jax")])
    )
    count = shape[0] * shape[1]
    ids = np.reshape(data.draw(st.lists(st.integers(-2, 8), min_size=count, max_size=count)), shape)
    layer = EmbeddingBag(7, 11, combiner, mask_zero, weights=TABLE)
    weights = np.arange(1, count + 1, dtype="float32").reshape(shape)
    for given_weights, own in ((None, np.ones(shape)), (weights, weights)):
        result = layer(ids.astype("int32"), given_weights)
        assert_close(result, expected(TABLE, ids, own, combiner, int(mask_zero)))


def test_padding_never_meets_a_row_or_a_weight(path):
    table = np.array([[np.nan], [2], [np.inf]], "float32")
    layer = EmbeddingBag(3, 1, mask_zero=True, weights=table)
    result = keras.Variable("zeros", (2, 1))
    call = compiled(lambda *given: result.assign(layer(*given)), [result, layer.embeddings])
    call(ops.array([[1, 0, 3], [-1, 0, 9]]), ops.array([[3, np.nan, np.inf]] * 2, "float32"))
    assert_close(result, [2, 0])


def test_more_axes_and_other_dtypes_of_ids():
    layer = EmbeddingBag(7, 11, weights=TABLE)
    ids = RANDOM.integers(7, size=(2, 4, 3))
    model = keras.Sequential([keras.Input((4, 3)), layer])  # the ids arrive as floats
    assert model.output_shape == (None, 4, 11)
    assert_close(model.predict(ids, verbose=0), TABLE[ids].mean(axis=2))
    assert_close(layer(ids.astype("uint8")), TABLE[ids].mean(axis=2))


@pytest.mark.parametrize(
    ("dtype", "forced"),
    [
        *[(dtype, "fused") for dtype in ("bfloat16", "float16", "float64")],
        *[(dtype, "native") for dtype in ("bfloat16", "mixed_bfloat16")],
    ],
)
def test_other_dtypes(dtype, forced, force, x64):
    """A 16-bit sum would stop growing at 256 or 2,048."""
    force(forced)
    layer = EmbeddingBag(3, 9, "sum", embeddings_initializer="ones", dtype=dtype)
    model = keras.Sequential([keras.Input((4096,), dtype="int32"), layer])
    model.compile(kso.SGD(2.0**-13), total)
    ids = np.ones((2, 4096), "int32")
    assert keras.backend.standardize_dtype(model(ids).dtype) == layer.compute_dtype
    assert_close(np.asarray(model.predict(ids, verbose=0), "float64"), 4096.0)
    assert_close(array(fit(model, ids, np.zeros(2)).weights[0])[:, 0], [1, 0, 1])


@pytest.mark.only("torch")
@pytest.mark.parametrize(("mode", "is_weighted"), [("sum", False), ("sum", True), ("mean", False)])
@pytest.mark.parametrize("mask_zero", [False, True])
def test_it_equals_torchs_layer(mode, is_weighted, mask_zero, path):
    import torch

    ours = EmbeddingBag(7, 11, mode, mask_zero, weights=TABLE)
    theirs = torch.nn.EmbeddingBag.from_pretrained(
        torch.tensor(TABLE), False, mode=mode, padding_idx=0 if mask_zero else None
    )
    results = []
    for layer, table in ((ours, ours.embeddings.value), (theirs, theirs.weight)):
        weights = [torch.tensor(WEIGHTS, requires_grad=True)] * is_weighted
        given = weights if layer is ours else [None, *weights]
        sums = layer(torch.tensor(IDS % 7), *given)
        factors = torch.tensor(FACTORS, device=sums.device)
        results.append([sums, *torch.autograd.grad(sums, [table, *weights], factors)])
    for own, other in zip(*results, strict=True):
        assert_close(own, array(other))


BAGS = [[1, 1, 6], [], [0, 9], [2], []]
BAG_WEIGHTS = [[1.0, 2.0, 0.5], [], [3.0, 1.0], [0.25], []]


def as_kind(kind, bags, dtype):
    values, lengths = np.concatenate(bags).astype(dtype), list(map(len, bags))
    places = np.array([(i, j) for i, length in enumerate(lengths) for j in range(length)])
    if BACKEND == "tensorflow":
        import tensorflow as tf

        ragged = tf.RaggedTensor.from_row_lengths(values, lengths)
        return ragged if kind == "ragged" else ragged.to_sparse()
    if BACKEND == "jax":  # out of order, and with an entry of padding
        from jax.experimental.sparse import BCOO

        parts = np.append(values[::-1], values[0]), np.vstack([places[::-1], [5, 3]])
        return BCOO(parts, shape=(5, 3))
    import torch

    if kind == "sparse":
        return torch.sparse_coo_tensor(places.T, values, (5, 3), check_invariants=True)
    offsets = torch.tensor(np.cumsum([0, *lengths]))
    return torch.nested.nested_tensor_from_jagged(torch.tensor(values), offsets)


KINDS = ["sparse"] if BACKEND == "jax" else ["ragged", "sparse"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("combiner", COMBINERS)
def test_ragged_and_sparse_ids(kind, combiner):
    layer, ids = EmbeddingBag(7, 11, combiner, weights=TABLE), as_kind(kind, BAGS, "int32")
    assert_close(layer(ids), expected(TABLE, BAGS, np.ones((5, 3)), combiner))
    weights = as_kind(kind, BAG_WEIGHTS, "float32")
    assert_close(layer(ids, weights), expected(TABLE, BAGS, BAG_WEIGHTS, combiner))
    with pytest.raises(ValueError, match="in other places"):
        layer(ids, as_kind(kind, BAG_WEIGHTS[::-1], "float32"))
    with pytest.raises(ValueError, match="of one kind"):
        layer(ids, WEIGHTS)


@pytest.mark.only("tensorflow", "jax")
@pytest.mark.parametrize(("kind", "forced"), [(KINDS[0], "fused"), (KINDS[-1], "native")])
def test_they_train_as_padded_ids_do(kind, forced, force):
    force(forced)
    padded = [np.array([[*bag, -1, -1, -1][:3] for bag in b]) for b in (BAGS, BAG_WEIGHTS)]
    given = [as_kind(kind, *each) for each in ((BAGS, "int32"), (BAG_WEIGHTS, "float32"))]
    models = []
    for x, options in ((given, {kind: True}), (padded, {})):
        inputs = [keras.Input((3,), dtype=dtype, **options) for dtype in ("int32", "float32")]
        model = keras.Model(inputs, EmbeddingBag(7, 11, weights=TABLE)(*inputs))
        model.compile(kso.LazyAdam(0.1), "mse")
        batches = ((tuple(own), FACTORS) for own in [x, x])
        models.append(fit(model, batches, None, None, steps_per_epoch=2))
    assert_same_weights(*models)
    assert line_of_table(models[0])[1:3] == ("rows", forced)


@pytest.mark.only("tensorflow", "jax")
def test_a_scipy_matrix_holds_ids():
    model = keras.Sequential([keras.Input((3,), dtype="int32", sparse=True)])
    model.add(EmbeddingBag(7, 11, weights=TABLE))
    ids = np.abs(IDS) % 7
    result = model.predict(scipy.sparse.csr_matrix(ids), verbose=0)
    assert_close(result, expected(TABLE, ids, np.ones(ids.shape), "mean", 1))


def test_lora():
    layer = EmbeddingBag(7, 11, "sum", weights=TABLE)
    layer.enable_lora(2)
    model = keras.Sequential([keras.Input((3,), dtype="int32"), layer])
    model.compile(kso.SGD(0.1), "mse")
    adapted = array(fit(model, IDS, FACTORS, 5).layers[0].embeddings)
    assert np.abs(adapted - TABLE).max() > 1e-3
    assert_close(model(IDS), expected(adapted, IDS, np.ones(IDS.shape), "sum"))


def test_bad_arguments():
    with pytest.raises(ValueError, match="`combiner` must be one of"):
        EmbeddingBag(7, 11, "max")
    layer = EmbeddingBag(7, 11)
    for ids in (IDS[0], keras.Input((), dtype="int32")):
        with pytest.raises(ValueError, match=r"shape \(batch, ..., bag\)"):
            layer(ids)
    for ids, weights in ((IDS, WEIGHTS.T), (keras.Input((3,)), keras.Input((3, 1)))):
        with pytest.raises(ValueError, match="one weight for each id"):
            layer(ids, weights)
    with pytest.raises(ValueError, match="Expected the mode 'int8'"):
        layer.quantize("int4")
    with pytest.raises(ValueError, match="Expected the mode 'int8'"):
        EmbeddingBag(7, 11, dtype="int4_from_float32")


def test_it_has_the_stock_layers_weights_and_is_saved(tmp_path):
    model = bag_model(
        pooled=True, combiner="sqrtn", mask_zero=True, embeddings_constraint="non_neg"
    )
    model.save(tmp_path / "bags.keras")
    loaded = keras.saving.load_model(tmp_path / "bags.keras")
    assert loaded.layers[0].get_config() == model.layers[0].get_config()
    assert_close(loaded(IDS), array(model(IDS)))
    stock = layers.Embedding(20, 4, weights=model.layers[0].get_weights())
    assert stock.weights[0].name == model.weights[0].name


def test_ids_that_keras_would_cut_to_32_bits():
    layer, ids = EmbeddingBag(7, 11, weights=TABLE), np.array([[2**32 + 3, 2]])
    if BACKEND == "tensorflow":
        assert_close(layer(ids), TABLE[2])
    else:
        with pytest.raises(ValueError, match="ids from 2 to 4294967299"):
            layer(ids)


@pytest.mark.parametrize("options", [{}, {"jit_compile": BACKEND != "torch"}], ids=str)
def test_a_run_in_which_no_row_trains_is_not_silent(options):
    model, (x, y) = bag_model(pooled=True), bag_data(8)
    model.compile(kso.Adagrad(), "mse", **options)
    with warnings.catch_warnings(action="error", category=UserWarning):
        fit(model, np.where(np.arange(8)[:, None] < 4, -1, x + 10).astype("int32"), y)
    with pytest.warns(UserWarning, match=r"Expected ids in \[0, 20\).*no row trains"):
        fit(model, x + 20, y)
