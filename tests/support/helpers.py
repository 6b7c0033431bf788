"""Ways to take steps on any backend."""

import contextlib
import gc
import os
import socket
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
from keras import ops

import keras_sparse_opt as kso
from keras_sparse_opt.runtime.backend import current_backend

# Tracing makes millions of objects, which the collector would otherwise keep walking.
gc.set_threshold(100_000, 20, 20)

# The tests' tables are tiny, and must defer all the same. The fixture `real_sizes` undoes this.
SMALLEST_DEFERRED = current_backend().steps.smallest_table
current_backend().steps.smallest_table = 0

BACKEND = keras.backend.backend()
DEVICE = os.environ.get("TEST_DEVICE", "cpu")
# The path of a variable that is too small to repay a call of the CPU kernel.
SMALL_PATH = "fused" if BACKEND == "torch" and DEVICE != "cpu" else "native"
KERAS_VERSION = tuple(int(part) for part in keras.__version__.split(".")[:2])
ROOT = Path(__file__).parents[2]


def array(value):
    """A float64 copy of a variable or tensor."""
    return np.array(ops.convert_to_numpy(getattr(value, "value", value))).astype("float64")


def assert_close(actual, expected, tolerance=2e-5):
    actual = actual if isinstance(actual, np.ndarray | float) else array(actual)
    expected = np.reshape(expected, np.shape(actual)) if np.ndim(expected) else expected
    np.testing.assert_allclose(actual, expected, tolerance, tolerance, equal_nan=False)


def assert_rounded_alike(actual, expected):
    """For 16-bit values from two programs, whose last bit in float32 may tip the rounding."""
    assert_close(actual, expected, 2**-7)
    assert np.mean(actual != expected) < 0.01


def table(values=None, dtype="float32", name="embeddings"):
    values = np.ones((5, 1)) if values is None else np.asarray(values, "float64")
    return keras.Variable(values, dtype=dtype, name=name)


def rows(ids, values):
    """A `RowGradient` for a table of width 1."""
    return kso.RowGradient(
        ops.array(np.array(ids, "int32")), np.array(values, "float32").reshape(-1, 1)
    )


def compiled(function, variables, xla=False):
    """`function(*tensors)`, which updates `variables`, as the backend's compiler runs it."""
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.function(function, jit_compile=xla, autograph=False)
    if BACKEND != "jax":
        return function
    import jax

    @jax.jit
    def pure(values, arguments):
        with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
            function(*arguments)
        return [scope.get_current_value(variable) for variable in variables]

    def run(*arguments):
        for variable, value in zip(
            variables, pure([v.value for v in variables], arguments), strict=True
        ):
            variable.assign(value)

    return run


def quick_compiler(is_used=True):
    """A scope in which `torch.compile` traces as usual, but makes no machine code."""
    if BACKEND != "torch" or not is_used:
        return contextlib.nullcontext()
    import torch

    torch.compiler.reset()
    return torch.compiler.set_stance(force_backend="aot_eager")


def stepper(optimizer, variables, xla=False):
    """A compiled `optimizer.apply(gradients)`."""
    if not optimizer.built:
        optimizer.build(variables)
    if BACKEND != "jax":
        return compiled(optimizer.apply, [], xla)
    everything = [*variables, *optimizer.variables]

    def apply(gradients):
        state, weights = ([v.value for v in group] for group in (optimizer.variables, variables))
        new = optimizer.stateless_apply(state, gradients, weights)
        for variable, value in zip(everything, [*new[0], *new[1]], strict=True):
            variable.assign(value)

    return compiled(apply, everything)


def lines(optimizer):
    return optimizer.summary(print_fn=lambda text: None)


def plans(optimizer):
    return [state.plan for state in optimizer._updater.states.values()]


def line_of_table(model):
    return next(line for line in lines(model.optimizer) if line.name.endswith("embeddings"))


def snapshot(*variables):
    return [array(variable) for variable in variables]


def assert_same(before, variables):
    for old, variable in zip(before, variables, strict=True):
        np.testing.assert_array_equal(array(variable), old)


def total(y_true, y_pred):
    """With this loss, the model's output is its own loss."""
    return ops.sum(y_pred)


class Probe:
    """A model whose look-ups get chosen gradients through a real `fit`."""

    def __init__(self, optimizer, initial=1.0, size=5, width=1, layer=(), **compile_options):
        self.layer = keras.layers.Embedding(
            size, width, keras.initializers.Constant(initial), **dict(layer)
        )
        ids, factors = keras.Input((None,), dtype="int32"), keras.Input((None, 1))
        self.model = keras.Model([ids, factors], ops.sum(self.layer(ids) * factors, axis=(1, 2)))
        self.model.compile(optimizer, total, **compile_options)
        self.optimizer, self.table = optimizer, self.layer.embeddings

    def step(self, ids, gradients):
        inputs = [np.array([ids], "int32"), np.array([gradients], "float32").reshape(1, -1, 1)]
        fit(self.model, inputs, np.zeros(1), 1)
        return array(self.table).ravel()

    def state(self, name):
        return array(self.optimizer.state_of(self.table)[name]).ravel()


def bag_model(size=20, width=4, seed=0, pooled=False, **layer):
    """The benchmark's model in small."""

    def initializer(offset):
        return keras.initializers.RandomUniform(-1, 1, seed + offset)

    def collection(size, width, **options):
        return kso.layers.EmbeddingCollection([size // 2] * 3, width, shared=[(0, 2)], **options)

    kinds = {False: keras.layers.Embedding, True: kso.layers.EmbeddingBag, "stacked": collection}
    return keras.Sequential(
        [
            keras.Input((3,), dtype="int32"),
            kinds[pooled](
                size, width, embeddings_initializer=initializer(1), name="items", **layer
            ),
            *([] if pooled is True else [keras.layers.GlobalAveragePooling1D()]),
            keras.layers.Dense(1, kernel_initializer=initializer(2), name="head"),
        ],
        name="bags",
    )


def bag_data(count=24, size=20, seed=0):
    random = np.random.default_rng(seed)
    ids = random.integers(size - 2, size=(count, 3)).astype("int32")  # the last two rows idle
    return ids, random.normal(size=(count, 1)).astype("float32")


def fit(model, x, y, batch_size=4, **options):
    parts = tuple(x) if isinstance(x, list) else x
    if BACKEND == "tensorflow" and all(type(a) is np.ndarray for a in keras.tree.flatten(parts)):
        import tensorflow as tf

        # The same batches, as Keras's own pipeline takes ten times as long to set up.
        data = tf.data.Dataset.from_tensor_slices((parts, y))
        x, y, batch_size = data.batch(batch_size, len(y) % batch_size == 0), None, None
    if getattr(model.optimizer, "is_oracle", False):
        model.run_eagerly = True  # a few steps take less time than a trace
    model.fit(x, y, batch_size=batch_size, shuffle=False, verbose=0, **options)
    return model


def assert_same_weights(model, other, tolerance=2e-5):
    for ours, theirs in zip(model.weights, other.weights, strict=True):
        assert_close(ours, array(theirs), tolerance)


def densely(optimizer):
    """A stock optimizer, as an oracle: on TensorFlow it is right on dense gradients alone."""
    if BACKEND == "tensorflow":
        import tensorflow as tf

        apply, optimizer.is_oracle = optimizer.apply, True
        optimizer.apply = lambda grads, trainable_variables=None: apply(
            [None if g is None else tf.convert_to_tensor(g) for g in grads], trainable_variables
        )
    return optimizer


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [str(each.getsockname()[1]) for each in sockets]
    for each in sockets:
        each.close()
    return ports


def start_python(*arguments, **environment):
    folders = [str(ROOT / folder) for folder in ("", "backends", "tests/support", "tests/backends")]
    paths = os.pathsep.join([*folders, *filter(None, [os.environ.get("PYTHONPATH")])])
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "KERAS_BACKEND": BACKEND, "PYTHONPATH": paths, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*processes, timeout=900):
    """Waits for the processes to succeed, and returns what the first printed."""
    try:
        outputs = [process.communicate(timeout=timeout)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    for process, output in zip(processes, outputs, strict=True):
        assert process.returncode == 0, output[-6000:]
    return outputs[0]
