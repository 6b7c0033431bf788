"""Trains sharded layers in real processes, and compares them with the same runs in one.

Its arguments are the processes, the devices of each, this one's number, a port, a folder, and the
names of the checks to run.
"""

import datetime
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

if __name__ == "__main__":
    PROCESSES, DEVICES, RANK, PORT = map(int, sys.argv[1:5])
    if os.environ["KERAS_BACKEND"] == "jax":
        import jax

        jax.config.update("jax_num_cpu_devices", DEVICES)
        if PROCESSES > 1:
            address = f"127.0.0.1:{PORT}"
            jax.distributed.initialize(address, PROCESSES, RANK, coordinator_bind_address=address)
else:
    PROCESSES, DEVICES, RANK = 1, 1, 0

import keras
import numpy as np
import pytest
from keras import ops

import catalog
import keras_sparse_opt as kso
from helpers import BACKEND, array, assert_close, bag_model, fit, lines, quick_compiler
from keras_sparse_opt.layers import DynamicEmbedding, EmbeddingBag, EmbeddingCollection
from keras_sparse_opt.state.moving import read_rows

SIZE, BATCH = 41, 12
RANDOM = np.random.default_rng(0)
X = RANDOM.integers(-1, SIZE + 2, (6, BATCH, 3)).astype("int32")
X[2] = X[2] // 6 * 6  # all of one shard, on two processes and on three
Y = RANDOM.normal(size=(6, BATCH, 1)).astype("float32")
KEYS = kso.keys(RANDOM.zipf(1.2, (6, BATCH, 3)) % 90, padding=3)
PER_TABLE = {"table_l2": 0.05, "frozen_rows": [0, 3, 17, 28]}
is_spread = False  # whether the distribution is set up


def start(seed):
    return keras.initializers.RandomUniform(-1, 1, seed)


def bag(size=SIZE, seed=1, **options):
    return EmbeddingBag(size, 4, embeddings_initializer=start(seed), sharded=True, **options)


def stacked(sizes=(20, 9, 20), **options):
    options |= {"embeddings_initializer": start(1), "shared": [(0, 2)], "sharded": True}
    return EmbeddingCollection(sizes, 4, **options)


def raw(capacity=80, seed=1, **options):
    options |= {"embeddings_initializer": start(seed), "sharded": True}
    return DynamicEmbedding(capacity, 4, **options)


def model_of(layer, optimizer, has_head=True):
    head = [keras.layers.Dense(1, kernel_initializer=start(2))] * has_head
    ids = keras.Input((3, *layer._id_map.id_shape), dtype="int32")
    model = keras.Sequential([ids, layer, keras.layers.Flatten(), *head])
    model.compile(optimizer, "mse")
    return model


def attached(model):
    kso.attach(model)
    return model


def share(values, cuts=None):
    """This process's part of a global batch."""
    return np.array_split(values, cuts or PROCESSES)[RANK] if is_spread else values


def train(model, steps=range(4), cuts=None):
    x = KEYS if len(model.inputs[0].shape) == 3 else X
    batches = [(share(x[step], cuts), share(Y[step], cuts)) for step in steps]
    return fit(model, (each for each in batches * 2), None, None, steps_per_epoch=len(batches))


def whole(model):
    variables = [*model.weights, *(model.optimizer.variables if model.compiled else ())]
    arrays = [np.array(read_rows(variable), "float64") for variable in variables]
    pairs = zip(arrays, variables, strict=True)  # a count's place in its bucket means nothing
    return [np.sort(a.reshape(-1, 16)) if v.name == "counts" else a for a, v in pairs]


def everyones(values):
    """The results of all processes for their parts of a batch."""
    from keras_sparse_opt.runtime.backend import current_backend

    if BACKEND == "torch" and is_spread:
        return np.concatenate(current_backend().shards.gathered(array(values))[0])
    return array(values)


# Each run returns arrays that must be one process's.


def every_rule():
    results = []
    for place, variant in enumerate(catalog.CLASSES):
        lazy = (
            {} if variant.startswith(("Rowwise", "Prox", "AdagradDA")) else {"lazy": place % 2 == 0}
        )
        model = model_of(bag(), catalog.make(variant, **lazy))
        results += whole(train(attached(model) if place % 4 < 3 else model))
    return results


def options():
    adam = kso.AdamW(0.1, 0.2, epsilon=1e-3, lazy=False, global_clipnorm=0.1, **PER_TABLE)
    model = train(attached(model_of(bag(), kso.LossScaleOptimizer(adam, 8.0, 2))))
    assert lines(model.optimizer)[0][1::4] == ("rows", "deferred")
    model.optimizer.reset_rows(model.weights[0], [1, 2, 40])
    return whole(train(model, [4]))


def accumulated():
    options = {"gradient_accumulation_steps": 2, "use_ema": True, "clipnorm": 0.1, **PER_TABLE}
    layer = stacked(embeddings_constraint=keras.constraints.MaxNorm(1.0, axis=1))
    model = train(model_of(layer, kso.RMSprop(0.1, lazy=False, **options)), range(5))
    layer.set_table(1, np.arange(36).reshape(9, 4))
    return [*whole(model), layer.get_table(2), layer.get_table(1)]


def without_other_layers():
    """It starts from a whole table, and grows. An overflow in one shard skips the step in all."""
    optimizer = kso.LossScaleOptimizer(kso.Adagrad(0.1, clipvalue=0.05), 8.0)
    model = model_of(bag(), optimizer, has_head=False)
    model.set_weights([np.linspace(-1, 1, 4 * SIZE).reshape(-1, 4)])
    model.set_weights(train(model).get_weights())
    y = np.where(np.arange(BATCH)[:, None], 0, np.inf).astype("float32")
    model.train_on_batch(share(np.full((BATCH, 3), 7, "int32") * (y > 0)), share(y))
    grown = model_of(bag(SIZE + 6, 5), kso.LossScaleOptimizer(kso.Adagrad(0.1), 8.0), False)
    kso.warm_start(grown, model, rows=[*range(SIZE)[::-1], *[-1] * 6])
    return whole(train(grown, [4]))


def raw_ids():
    """A key needs two sights, which may be in two processes. Some keys find no room."""
    results = []
    layers = raw(min_count=2, combiner="mean"), stacked((20, 5, 20), raw_ids=True)
    for layer, features in zip(layers, ([()], [(0,), (1,)]), strict=True):
        model = attached(model_of(layer, keras.optimizers.Adam(0.1, epsilon=1e-3)))
        # Where room is short, the CPU kernel packs the keys otherwise.
        path = {"KERAS_SPARSE_OPT_PATH": "native" if features[1:] else "auto"}
        with warnings.catch_warnings(), mock.patch.dict(os.environ, path):
            warnings.filterwarnings("ignore", "A key has found no room")
            assert kso.evict(train(model, range(3)), 1) > 0
            results += whole(train(model, range(3, 6)))
        results += [np.array(layer.usage(*feature)) for feature in features]
        results += layer.items(*features[0])
    assert results[-3][2] > 0
    return results


def upkeep():
    """Pretrained keys, eviction by load, and two of Keras's optimizers that keep their class."""
    results = []
    for name in ("Muon", "ScheduleFreeAdamW"):
        optimizer = getattr(keras.optimizers, name)(0.05, epsilon=1e-3, global_clipnorm=0.1)
        model = attached(model_of(layer := raw(combiner="mean"), optimizer))
        layer.set_items(kso.keys(np.arange(4, 14)), np.arange(40).reshape(10, 4) / 40)
        assert kso.evict(train(model, range(3)), max_load=0.2) > 0
        results += whole(train(model, range(3, 5)))
    return results


def softmax():
    results = []
    for table, sampler, x in ((bag(), "log_uniform", X), (raw(combiner="sum"), "in_batch", KEYS)):
        key = table._id_map.id_shape
        ids, labels = (keras.Input((*shape, *key), dtype="int32") for shape in ((3,), ()))
        head = kso.layers.SampledSoftmax(num_sampled=7, table=table, sampler=sampler, seed=3)
        model = keras.Model([ids, labels], head(hidden := table(ids), labels))
        model.compile(keras.optimizers.Adam(0.1, epsilon=1e-3), head.loss), kso.attach(model)
        given = x[:, :, 0]  # some are masked, and more in one rank's share than in another's
        for step in range(3):
            cuts = [0, 5][: PROCESSES - 1] if step != 1 and BACKEND == "torch" else None
            batch = [share(x[step], cuts), share(given[step], cuts)], share(Y[step], cuts)
            model.train_on_batch(*batch)
        outputs = [head(hidden, labels), head.logits(hidden), *head.top_k(hidden, 20, ids)]
        predicted = keras.Model([ids, labels], outputs).predict_on_batch(batch[0])
        results += [*whole(model), *map(everyones, predicted)]
    return results


def uneven():
    """One rank has most of each batch, and then another has none."""
    model = attached(model_of(raw(combiner="mean"), keras.optimizers.AdamW(0.1, epsilon=1e-3)))
    train(model, range(2), [1, 3][: PROCESSES - 1])
    train(model, range(2, 4), [0, 5][: PROCESSES - 1])
    plain = train(model_of(bag(), kso.Adagrad(0.1)), range(3), [BATCH, BATCH][: PROCESSES - 1])
    compiled = model_of(bag(), kso.Adagrad(0.1))
    with quick_compiler():
        compiled.jit_compile = True
        train(compiled, range(2), [1, 3][: PROCESSES - 1])
    return [*whole(model), *whole(compiled), *whole(plain), plain.history.history["loss"]]


def exact_gradient():
    table, ids = bag(), keras.Input((3,), dtype="int32")
    head = kso.layers.SampledSoftmax(num_sampled=7, table=table)

    class Exact(keras.Model):
        def call(self, ids):
            return self.head(self.table(ids), ops.abs(ids[:, 0]) % SIZE, training=False)

    (model := Exact()).table, model.head = table, head
    model(ids), model.compile(kso.Adagrad(0.1), head.loss)
    model.train_on_batch(share(X[0]), share(Y[0]))
    return whole(model)


def as_users_do():
    """Weighted and ragged bags, mixed precision, two optimizers, a clone, a frozen table."""
    ids, layer = keras.Input((3,), dtype="int32"), bag(combiner="sqrtn")
    frozen, factors = bag(seed=4, trainable=False), keras.layers.Dense(3, "sigmoid", True, start(3))
    sums = layer(ids, factors(ops.cast(ids, "float32") / SIZE)) + frozen(ids)
    model = keras.models.clone_model(keras.Model(ids, sums))
    model.compile(catalog.multi(kso.Adagrad(0.1, clipnorm=0.1)), "mse")
    stopping = keras.callbacks.EarlyStopping("loss", mode="max", restore_best_weights=True)
    batches = [(share(X[0]), share(Y[0]))] * 4
    fit(model, (b for b in batches), None, None, steps_per_epoch=1, epochs=3, callbacks=[stopping])
    results = [*whole(model), model.test_on_batch(*batches[0]), everyones(model(batches[0][0]))]
    if BACKEND == "torch":
        import torch

        bags = [torch.from_numpy(each[: 1 + each[0] % 3]) for each in batches[0][0]]
        results.append(everyones(layer(torch.nested.nested_tensor(bags, layout=torch.jagged))))
    mixed = model_of(bag(dtype="mixed_bfloat16"), kso.SGD(0.1), has_head=False)
    mixed.compile(mixed.optimizer, lambda y, output: ops.sum(ops.cast(output, "float32"), 1) * 3)
    return [*results, *whole(train(mixed, [0, 1]))]


RUNS = [every_rule, options, accumulated, without_other_layers, raw_ids, softmax, uneven]
RUNS += [upkeep, exact_gradient, as_users_do]


# Checkpoints. Each leg of a relay resumes the one before, which had other processes.

LEG = 2  # steps


def relay_model(seed, is_trained=True):
    plain, keys = keras.Input((3,), dtype="int32"), keras.Input((3, 2), dtype="int32")
    same = {"embeddings_initializer": keras.initializers.Constant(0.5), "sharded": True}
    tables = [
        EmbeddingBag(
            30_001, 4, embeddings_initializer=keras.initializers.Constant(seed), sharded=True
        ),
        DynamicEmbedding(3_000, 4, 2, "mean", **same),
        EmbeddingBag(20_000, 4, embeddings_initializer=keras.initializers.Constant(seed)),
    ]
    vectors = ops.concatenate([t(x) for t, x in zip(tables, (plain, keys, plain), strict=True)], 1)
    model = keras.Model([plain, keys], keras.layers.Dense(1, kernel_initializer="ones")(vectors))
    if is_trained:
        model.compile(kso.AdamW(0.05, 0.2, epsilon=1e-3), "mse"), kso.attach(model)
    return model


def relay_step(model, step):
    x = share(X[step] * 450), share(KEYS[step])
    model.train_on_batch(x, share(Y[step]), np.ones(len(x[0]), "float32"))


def relay(folder):
    checkpoints = kso.Checkpoints(model := relay_model(0.25), folder / "relay", keep=2)
    first = checkpoints.restore() or 0
    for step in range(first, first + LEG):
        relay_step(model, step), checkpoints.save()
    files = sorted((folder / "relay" / f"kso-shard{RANK}").glob("*.h5"))
    assert "-on0-" in files[-2].name and "-on0-" not in files[-1].name
    assert files[-1].stat().st_size < 0.3 * files[-2].stat().st_size
    expected, other = whole(model), relay_model(1.0)
    assert kso.Checkpoints(other, folder / "relay").restore() == first + LEG
    for ours, theirs in zip(whole(other), expected, strict=True):
        assert_close(ours, theirs)


def interrupted(folder):
    """A `fit` that evicts and saves is stopped, and its rerun ends as an unbroken one does."""

    def run(name, stop=None):
        def check(batch, logs):
            if batch == stop:
                raise InterruptedError

        model = attached(model_of(raw(combiner="sum"), keras.optimizers.Adam(0.1)))
        callbacks = [kso.callbacks.Evict(2, 2), kso.callbacks.Checkpoint(folder / name, 2, run="a")]
        callbacks.append(keras.callbacks.LambdaCallback(on_train_batch_begin=check))
        x, y = (np.concatenate(list(map(share, each))) for each in (KEYS, Y))
        return whole(fit(model, x, y, BATCH // PROCESSES, callbacks=callbacks))

    with pytest.raises(InterruptedError):
        run("broken", 3)
    with pytest.warns(UserWarning, match="skips all up to batch 2"):
        resumed = run("broken")
    for ours, theirs in zip(resumed, run("unbroken"), strict=True):
        assert_close(ours, theirs)


def files(folder):
    """Keras's own files open under shards. They get a whole table, or nothing."""
    model = attached(keras.saving.load_model(folder / "whole.keras"))
    assert model.weights[0].shape[0] % 16 == 0  # in place of its 81 rows
    for ours, theirs in zip(whole(model), np.load(folder / "whole.npz").values(), strict=True):
        assert_close(ours, theirs)
    model.set_weights(model.get_weights())
    assert_close(whole(model)[0], np.load(folder / "whole.npz")["arr_0"])
    (path := folder / f"{RANK}.weights.h5").write_bytes(b"earlier")
    with pytest.raises(NotImplementedError, match="Nothing was written"):
        model.export(folder / "exported", format="onnx")
    if PROCESSES == 1:
        return train(model, [4]).save(folder / "back.keras")
    with pytest.raises(NotImplementedError, match=r"kso\.Checkpoints"):
        model.save_weights(path)
    with pytest.raises(NotImplementedError, match=r"kso\.Checkpoints"):
        keras.saving.save_model(model, folder / f"{RANK}.keras")
    assert path.read_bytes() == b"earlier"


def model_parallel(folder):
    """A stock table that spans JAX's processes is saved if it is sharded by rows."""
    mesh = keras.distribution.DeviceMesh((1, PROCESSES * DEVICES), ["batch", "model"])

    def made(seed, *axes):
        (layouts := keras.distribution.LayoutMap(mesh))[".*embeddings"] = axes
        with keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
            (model := bag_model(4000, seed=seed)).compile(kso.Adagrad(), "mse")
            return kso.Checkpoints(model, folder / "stock")

    made(0, "model", None).save()
    (other := made(5, "model", None)).restore()
    assert_close(read_rows(other.model.weights[0]), array(start(1)((4000, 4))))
    with pytest.raises(NotImplementedError, match="one run of whole rows"):
        made(0, None, "model").save()


def refusals(folder):
    with pytest.raises(ValueError, match=r"kso\.attach"):
        train(model_of(bag(), keras.optimizers.Adam(clipnorm=1.0)))
    for options in ({"embeddings_regularizer": "l2"}, {"embeddings_constraint": "max_norm"}):
        with pytest.raises(ValueError, match="needs all the rows"):
            bag(**options).build()
    if BACKEND == "torch":
        with pytest.raises(ValueError, match="can draw a shard"):
            EmbeddingBag(2**27, 1, embeddings_initializer="orthogonal", sharded=True).build()
    (layer := bag()).build()
    with pytest.raises(NotImplementedError, match="LoRA"):
        layer.enable_lora(2)
    with pytest.raises(ValueError, match="isn't the whole table"):
        keras.layers.Lambda(lambda ids: ops.take(layer.embeddings, ids, 0))(X[0])
    with pytest.raises(ValueError, match="Set the distribution up first"):
        too_early(X[0])
    with pytest.raises(ValueError, match="a sharded table"):
        model_of(layer, "adam").quantize("int8")
    with pytest.raises(NotImplementedError, match="as `Adafactor` needs"):
        train(attached(model_of(bag(), "adafactor")))
    with pytest.raises(ValueError, match="only our optimizers"):
        kso.detach(attached(model_of(layer, "adam")))


def large(folder):
    """Nothing as large as the table is made or sent, and each shard draws numbers of its own."""
    size, width = 2_800_001, 8  # from 250 MB in all copies on, Keras on JAX starts it otherwise
    layer = EmbeddingBag(size, width, embeddings_initializer="glorot_uniform", sharded=True)
    keyed = DynamicEmbedding(size, width, combiner="sum", sharded=True)
    models = [attached(model_of(each, keras.optimizers.Adam())) for each in (layer, keyed)]
    first = read_rows(layer.embeddings, slice(0, 600))
    assert len(np.unique(first[:, 0])) > 590 and 0.9 < first.max() / (6 / size) ** 0.5 <= 1
    for model, x in zip(models, (X, KEYS), strict=True):
        train(model, [0])
        shards = PROCESSES * DEVICES
        for variable in (v for v in (*model.weights, *model.optimizer.variables) if v.ndim):
            value = variable.value if BACKEND == "torch" else variable.value.addressable_data(0)
            assert len(value) <= size // shards + 16
        if BACKEND == "jax":
            import hlo
            from on_jax.allocations import compiled_step

            layout = keras.distribution.distribution().get_data_layout((BATCH, 1)).backend_layout
            text = compiled_step(model, *jax.device_put((x[0], Y[0]), layout)).as_text()
            assert 0 < max(hlo.collective_sizes(text)) <= BATCH * 3 * 64
            assert not (made := hlo.large_results(text, size // shards // 2)), made
    if BACKEND == "torch":
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
            models[0].train_on_batch(np.tile([5, 6, 7], (100, 1)), np.ones(100))
        rows, gradients = (c.args[1] for c in spy.mock_calls if c.args[1].is_floating_point())
        assert gradients.shape == (3 + PROCESSES, width) and len(rows) <= 3 * PROCESSES
        assert len(spy.mock_calls) == 3  # the ids are in a header


def parting(folder):
    """In Keras's own step, one rank's loss leaves out a look-up that all have made."""

    class Parting(keras.Model):
        def call(self, ids):
            first, second = (table(ids) for table in self.tables)
            return first + (ops.stop_gradient(second) if RANK else second)

    (model := Parting()).tables = [bag(), bag(seed=2)]
    model(X[0]), model.compile(kso.SGD(), "mse")
    before = model.get_weights()
    with pytest.raises(RuntimeError, match="in the same order"):
        model.train_on_batch(X[0], Y[0])
    assert all(map(np.array_equal, before, model.get_weights()))


def faults(folder):
    """These come last, as a rank dies in them."""
    first, second = bag(), bag(seed=2)
    first.build(), second.build()
    with pytest.raises(RuntimeError, match="in the same order"):
        (first if RANK else second)(X[0])
    optimizer = kso.SGD()
    optimizer.build(first.weights + second.weights)
    losses = [ops.sum(each(X[0])) for each in (first, second)]
    with pytest.raises(RuntimeError, match="in the same order"):
        optimizer.scale_loss(losses[RANK > 0]).backward()
    checkpoints = kso.Checkpoints(model := relay_model(0.25), folder / "faults")
    for step in range(2):
        relay_step(model, step), checkpoints.save()
    relay_step(model, 2)
    full = mock.patch("os.fsync", side_effect=OSError("No space left") if RANK else None)
    with full, pytest.raises(OSError, match="No space left"):
        checkpoints.save()
    checkpoints.save()
    if not RANK:
        next((folder / "faults" / "kso-shard1").glob("*step3*")).write_bytes(b"cut short")
    with pytest.warns(UserWarning, match="step 3 is damaged"):
        assert kso.Checkpoints(relay_model(1.0), folder / "faults").restore() == 2
    assert checkpoints.save() == 3
    relay_step(model, 3)
    with mock.patch("os.fsync", lambda _: RANK and os._exit(0)), pytest.raises(RuntimeError):
        checkpoints.save()
    with pytest.raises(RuntimeError):
        relay_step(model, 4)
    os._exit(0)


if __name__ == "__main__":
    folder, names = Path(sys.argv[5]), sys.argv[6:]
    warnings.simplefilter("error", kso.DenseGradientWarning)
    warnings.filterwarnings("ignore", ".*gradient is dense", kso.DenseGradientWarning)
    expected = {run: run() for run in RUNS if run.__name__ in names}
    (too_early := bag()).build()
    if BACKEND == "torch":
        import torch.distributed as dist

        os.environ["GLOO_SOCKET_IFNAME"], patience = "lo", datetime.timedelta(seconds=300)
        store = f"file://{folder}/store{PORT}"
        dist.init_process_group("gloo", store, patience, PROCESSES, RANK)
    if BACKEND == "jax" or PROCESSES == 3:
        spread = keras.distribution.DataParallel(auto_shard_dataset=False)
        keras.distribution.set_distribution(spread)
    is_spread = True
    for name in names:
        print(name, flush=True)
        if (run := globals()[name]) not in expected:
            run(folder)
            continue
        for place, (ours, theirs) in enumerate(zip(run(), expected[run], strict=True)):
            np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5, False, f"array {place}")
    if BACKEND == "torch":
        dist.barrier(), dist.destroy_process_group()
