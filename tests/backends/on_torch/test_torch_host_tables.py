"""A table in host memory, under a model on an accelerator, against the same model on the CPU."""

import keras
import numpy as np
import pytest
import torch
from keras import layers

import keras_sparse_opt as kso
from catalog import make, multi
from helpers import KERAS_VERSION, array, assert_close, bag_data, fit, line_of_table
from on_torch.dispatching import ACCELERATOR, Recorder, accelerator

ROWS = 20_011
X, Y = bag_data(16)

pytestmark = pytest.mark.skipif(KERAS_VERSION < (3, 16), reason="it can't fill a meta tensor")


def model_of(optimizer, kind=layers.Embedding, attach=True, table_device="cpu", **layer):
    def values(*shape):
        return keras.initializers.Constant(np.random.default_rng(0).uniform(-1, 1, shape))

    with keras.device(table_device):
        table = kind(ROWS, 8, embeddings_initializer=values(ROWS, 8), name="items", **layer)
        table.build()
    ids = keras.Input((3,), dtype="int32")
    near = layers.Embedding(20, 2, values(20, 2), name="near")(ids)
    both = layers.concatenate([layers.Flatten()(each) for each in (table(ids), near)])
    model = keras.Model(ids, layers.Dense(1, kernel_initializer=values(both.shape[1], 1))(both))
    model.compile(optimizer, "mse")
    if attach:
        kso.attach(model)
    return model


def on_the_cpu(optimizer, *arguments, **options):
    with keras.device("cpu"):
        return [array(v) for v in fit(model_of(optimizer(), *arguments, **options), X, Y).weights]


def assert_weights(model, expected):
    for variable, values in zip(model.weights, expected, strict=True):
        assert_close(variable, values, 1e-2 if variable.dtype == "bfloat16" else 1e-4)


def rate():
    return keras.optimizers.schedules.CosineDecay(0.1, 10)


FROZEN = {"items": [2, 3, 9]}
CASES = {
    "plain": (lambda: make("Adagrad"), {}),
    "schedule": (lambda: make("Nadam", learning_rate=rate(), loss_scale_factor=4.0), {}),
    "clipnorm": (lambda: make("Adam", clipnorm=0.1, frozen_rows=FROZEN, table_l2=0.1), {}),
    "global_clipnorm": (lambda: make("RowwiseAdagrad", global_clipnorm=0.1), {}),
    "clipvalue": (lambda: make("Ftrl", clipvalue=0.05, lazy=False), {}),
    "counters": (lambda: make("RMSprop", lazy=False, frozen_rows=FROZEN), {}),
    "deferred": (lambda: make("AdamW", lazy=False, frozen_rows=FROZEN), {}),
    "averages": (lambda: make("Momentum", use_ema=True, ema_overwrite_frequency=3), {}),
    "accumulation": (
        lambda: make("Adam", gradient_accumulation_steps=2, global_clipnorm=0.1, use_ema=True),
        {},
    ),
    "accumulation on rows": (lambda: make("Adam", gradient_accumulation_steps=2, lazy=False), {}),
    "constraint": (
        lambda: make("Adam", use_locking=True),
        {"embeddings_constraint": keras.constraints.MaxNorm(1.0, axis=1)},
    ),
    "16 bits": (lambda: make("Adagrad"), {"dtype": "bfloat16"}),
    "wrapped": (lambda: kso.LossScaleOptimizer(multi(make("Adagrad"))), {}),
    "stock": (lambda: keras.optimizers.AdamW(0.1, epsilon=1e-3), {}),
}


@pytest.mark.filterwarnings("ignore::keras_sparse_opt.DenseGradientWarning")
@pytest.mark.parametrize(
    ("case", "kind", "forced"),
    [(case, layers.Embedding, "auto") for case in CASES]
    + [(case, kso.layers.EmbeddingBag, "auto") for case in ("clipnorm", "deferred", "wrapped")]
    + [(case, layers.Embedding, "native") for case in ("schedule", "counters", "deferred")],
)
def test_only_the_batch_crosses(case, kind, forced, force):
    optimizer, layer = CASES[case]
    force(forced)
    with accelerator(), Recorder() as recorder:
        model = fit(model_of(optimizer(), kind, **layer), X, Y)
        model.predict(X, verbose=0)
    table, *_, bias = model.weights
    assert (table.value.device.type, bias.value.device) == ("cpu", ACCELERATOR)
    large = [v for v in model.optimizer.variables if v.shape[:1] == (ROWS,)]
    assert large and all(variable.value.is_cpu for variable in large)
    # The accelerator's own small table may have a history, which starts on the host.
    crossed = [count for count in recorder.crossed if count % 4096]
    assert X[:4].size <= max(crossed) < ROWS // 32
    assert line_of_table(model).path == ("fused" if forced == "auto" else "native")
    assert line_of_table(model).update == "rows" or case in ("accumulation", "clipvalue")
    assert_weights(model, on_the_cpu(optimizer, kind, **layer))


def test_it_is_saved_loaded_and_moved_in_without_crossing(tmp_path):
    def new():
        return model_of(make("AdamW", lazy=False))

    with accelerator():
        first, second, third = fit(new(), X[:8], Y[:8]), new(), new()
        with Recorder() as recorder:
            first.save_weights(path := tmp_path / "first.weights.h5")
            with keras.device("cpu"):
                second.load_weights(path)
            kso.warm_start(third, first)
            fit(second, X[8:], Y[8:])
            fit(third, X[8:], Y[8:])
    assert max(count for count in recorder.crossed if count % 4096) < ROWS
    for model in (second, third):
        assert_weights(model, on_the_cpu(lambda: make("AdamW", lazy=False)))


@pytest.mark.parametrize("kind", [layers.Embedding, kso.layers.EmbeddingBag])
def test_lora_is_added_where_the_table_is(kind):
    def new():
        keras.utils.set_random_seed(0)
        return model_of(make("Adagrad"), kind, lora_rank=2)

    with accelerator(), Recorder() as recorder:
        model = fit(new(), X, Y)
    assert max(recorder.crossed) < ROWS // 32
    with keras.device("cpu"):
        assert_weights(model, [array(v) for v in fit(new(), X, Y).weights])


def test_a_stock_layer_that_is_not_attached_is_copied_whole_and_says_so():
    with accelerator(), pytest.warns(kso.DenseGradientWarning, match="copies all of it there"):
        model = fit(model_of(make("Adagrad"), attach=False), X, Y)
    assert_weights(model, on_the_cpu(lambda: make("Adagrad")))


def test_a_row_gradient_may_be_on_the_other_device():
    with keras.device("cpu"):
        variable = keras.Variable(np.ones((5, 1), "float32"), name="embeddings")
    with accelerator():
        gradient = kso.RowGradient(keras.ops.array([1, 1]), keras.ops.array([[3.0], [4.0]]))
        kso.SGD(0.1).apply([gradient], [variable])
    assert_close(variable, [1, 0.3, 1, 1, 1])


@pytest.mark.skipif(ACCELERATOR.type == "cuda", reason="CUDA has sparse tensors")
@pytest.mark.parametrize("kind", [layers.Embedding, kso.layers.EmbeddingBag])
def test_with_no_sparse_tensors_the_gradient_stays_dense(kind):
    with accelerator(), pytest.warns(kso.DenseGradientWarning, match="no sparse tensors"):
        model = fit(model_of(make("Adam"), kind, table_device=str(ACCELERATOR)), X, Y)
    assert line_of_table(model).update == "dense"
    assert_weights(model, on_the_cpu(lambda: make("Adam"), kind))


def test_a_bags_ids_and_weights_may_be_on_the_host():
    ids, weights = torch.tensor([[0, 2]]), torch.tensor([[1.0, 10.0]])
    with accelerator():
        rows = keras.initializers.Constant(np.array([[1.0], [2], [3]]))
        sums = kso.layers.EmbeddingBag(3, 1, "sum", embeddings_initializer=rows)(ids, weights)
    assert sums.device == ACCELERATOR
    assert_close(sums, [31])
