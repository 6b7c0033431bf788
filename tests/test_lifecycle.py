"""The four layers in one model, through any order of steps, evictions, growth and checkpoints.

The oracle keeps each row in a dict by its id, and takes Keras's dense Adam in float64.
"""

import collections
import copy

import keras
import numpy as np
import pytest
import scipy.special
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from keras import ops

import keras_sparse_opt as kso
from helpers import BACKEND, array, assert_close

SMALL = {"keys": 12, "bag": 6, "a": 4, "b": 5, "classes": 7}
LARGE = {"keys": 40, "bag": 9, "a": 6, "b": 5, "classes": 10}
IDS = [7, "hat", 2**63 + 5, -1, "007", 0, 2**32, "shoes"]
START, RATE, EPSILON, NEGATIVES, MIN_COUNT = 0.25, 0.05, 0.01, 3, 2


def new_model(sizes, is_compiled=True):
    start = {"embeddings_initializer": keras.initializers.Constant(START)}
    keys, bag, pair, labels = (keras.Input(s, dtype="int32") for s in [(2, 2), (2,), (2,), ()])
    features = {name: sizes[name] for name in "ab"}
    hidden = (
        kso.layers.DynamicEmbedding(sizes["keys"], 2, MIN_COUNT, "sum", name="keys", **start)(keys)
        + kso.layers.EmbeddingBag(sizes["bag"], 2, "sum", name="bag", **start)(bag)
        + ops.sum(kso.layers.EmbeddingCollection(features, 2, name="pair", **start)(pair), axis=1)
    )
    table = keras.layers.Embedding(sizes["classes"], 2, name="classes", **start)
    head = kso.layers.SampledSoftmax(sizes["classes"], NEGATIVES, table, seed=1, name="head")
    model = keras.Model([keys, bag, pair, labels], head(hidden, labels))
    if is_compiled:
        model.compile(keras.optimizers.Adam(RATE, epsilon=EPSILON), head.loss)
        kso.attach(model)
        model.optimizer.build(model.trainable_variables)
    return model


class Oracle:
    """A row's name is its table and its id. One that isn't in `rows` is as it started."""

    def __init__(self):
        self.sizes, self.updates, self.moments = SMALL, 0, {}
        self.rows, self.clock, self.counts, self.used = {}, 0, collections.Counter(), {}

    def row(self, name):
        return self.rows.get(name, np.zeros(1) if name[0] == "bias" else np.full(2, START))

    def step(self, keys, bag, pair, labels, negatives):
        self.clock, self.updates = self.clock + 1, self.updates + 1
        seen = [each for own in keys for each in own if each is not None]
        self.counts.update(seen)
        self.used |= {each: self.clock for each in seen if self.counts[each] >= MIN_COUNT}
        gradients, total = collections.defaultdict(float), 0
        for own, ids, (a, b), label in zip(keys, bag, pair, labels, strict=True):
            names = [("keys", k if k in self.used else "shared") for k in own if k is not None]
            plain = [*(("bag", each) for each in ids), ("a", a), ("b", b)]
            names += [(table, each) for table, each in plain if 0 <= each < self.sizes[table]]
            hidden, classes = sum(map(self.row, names), np.zeros(2)), [label, *negatives]
            scores = [hidden @ self.row(("classes", c)) + self.row(("bias", c))[0] for c in classes]
            total += scipy.special.logsumexp(scores) - scores[0]
            slopes = (scipy.special.softmax(scores) - np.eye(len(scores))[0]) / len(labels)
            for each, slope in zip(classes, slopes, strict=True):
                gradients["classes", each] += slope * hidden
                gradients["bias", each] += slope
                for name in names:
                    gradients[name] += slope * self.row(("classes", each))
        rate = RATE * (1 - 0.999**self.updates) ** 0.5 / (1 - 0.9**self.updates)
        for name in {*self.moments, *gradients}:
            (mean, square), gradient = self.moments.get(name, (0, 0)), gradients[name]
            mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
            self.moments[name] = mean, square
            self.rows[name] = self.row(name) - rate * mean / (square**0.5 + EPSILON)
        return total / len(labels)

    def evict(self, idle_steps):
        idle = [key for key, time in self.used.items() if self.clock - time >= idle_steps]
        for key in idle:
            del self.used[key], self.counts[key], self.rows["keys", key], self.moments["keys", key]
        return len(idle)

    def set_weights(self, earlier):
        for key in self.used.keys() - earlier.used.keys():
            del self.moments["keys", key]
        for name in ("rows", "clock", "counts", "used"):
            setattr(self, name, copy.deepcopy(getattr(earlier, name)))

    def check(self, model):
        keys, pair, head = map(model.get_layer, ("keys", "pair", "head"))
        found = {tuple(key): row for key, row in zip(*keys.items(), strict=True)}
        assert found.keys() == {tuple(kso.keys(each)) for each in self.used}
        for each in self.used:
            assert_close(found[tuple(kso.keys(each))], self.row(("keys", each)), 1e-4)
        assert_close(keys.embeddings.numpy()[-1], self.row(("keys", "shared")), 1e-4)
        layers = {"bag": model.get_layer("bag"), "classes": head.table, "bias": head.bias}
        tables = {name: array(layer.embeddings) for name, layer in layers.items()}
        for name, table in (tables | {name: pair.get_table(name) for name in "ab"}).items():
            assert_close(table, [self.row((name, each)) for each in range(len(table))], 1e-4)


def pairs(elements):
    return st.lists(st.lists(elements, min_size=2, max_size=2), min_size=2, max_size=2)


@pytest.mark.parametrize("path", ["fused", "native"][: 1 + (BACKEND == "torch")], indirect=True)
def test_it_equals_a_dict_in_any_order(path, tmp_path_factory, short_history):
    models = {sizes["keys"]: new_model(sizes) for sizes in (SMALL, LARGE)}
    servers = {sizes["keys"]: new_model(sizes, False) for sizes in (SMALL, LARGE)}
    starts = {
        size: kso.Checkpoints(m, tmp_path_factory.mktemp("start")) for size, m in models.items()
    }
    seed = keras.random.SeedGenerator(0)
    for start in starts.values():
        start.save()

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.oracle = Oracle()
            self.begin()

        def begin(self):
            size, folder = self.oracle.sizes["keys"], tmp_path_factory.mktemp("run")
            self.model, self.saved, self.best = models[size], None, None
            self.writer, self.reader = (kso.Checkpoints(m[size], folder) for m in (models, servers))
            starts[size].restore()

        @rule(
            keys=pairs(st.sampled_from([*IDS, None])),
            ids=st.tuples(pairs(st.integers(-1, 8)), pairs(st.integers(0, 5))),
            labels=st.lists(st.integers(0, 6), min_size=2, max_size=2),
            count=st.integers(1, 3),
            as_text=st.booleans(),
        )
        def step(self, keys, ids, labels, count, as_text):
            given = [[str(k) if as_text and k is not None else k for k in own] for own in keys]
            x = [kso.keys(given), *(np.array(each, "int32") for each in (*ids, labels))]
            for _ in range(count):
                seed.state.assign(self.model.get_layer("head").seed_generator.state.numpy())
                size = self.oracle.sizes["classes"]
                negatives = array(keras.random.randint((NEGATIVES,), 0, size, "int32", seed))
                expected = self.oracle.step(keys, *ids, labels, negatives.astype(int).tolist())
                self.model.reset_metrics()
                assert_close(float(self.model.train_on_batch(x, x[-1])), expected, 1e-4)

        @precondition(lambda self: self.oracle.used)
        @rule(idle_steps=st.integers(0, 3))
        def evict(self, idle_steps):
            freed, self.best = self.oracle.evict(idle_steps), None
            assert kso.evict(self.model, idle_steps) == freed

        @precondition(lambda self: self.oracle.sizes == SMALL and self.oracle.updates > 3)
        @rule()
        def grow(self):
            source, self.oracle.sizes = self.model, LARGE
            self.begin()
            kso.warm_start(self.model, source)

        @precondition(lambda self: self.oracle.updates)
        @rule()
        def save_and_serve(self):
            self.saved = copy.deepcopy(self.oracle)
            assert self.writer.save() == self.reader.restore() == self.oracle.updates
            self.oracle.check(self.reader.model)

        @precondition(lambda self: self.saved and self.saved.updates < self.oracle.updates)
        @rule()
        def restore(self):
            self.oracle, self.best = copy.deepcopy(self.saved), None
            assert self.writer.restore() == self.oracle.updates

        @rule()
        def get_or_set_weights(self):
            if self.best:
                self.model.set_weights(self.best[0]), self.oracle.set_weights(self.best[1])
            self.best = self.model.get_weights(), copy.deepcopy(self.oracle)

        def teardown(self):
            self.oracle.check(self.model)

    machine, ids = Machine(), ([[0, 8], [-1, 5]], [[5, 0], [1, 1]])  # one order that has them all
    for first, action in enumerate(
        ["get_or_set_weights"] * 2 + ["grow", "save_and_serve", "restore"]
    ):
        machine.step([IDS[first:][:2], IDS[first:][2:4]], ids, [first, 0], 2, first % 2)
        if action == "save_and_serve":
            machine.evict(1)
        getattr(machine, action)()
    machine.teardown()
    quick = settings(max_examples=6 if BACKEND == "torch" else 3, stateful_step_count=25)
    run_state_machine_as_test(Machine, settings=quick)
