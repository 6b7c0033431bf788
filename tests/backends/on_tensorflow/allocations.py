import tensorflow as tf

import hlo


def makes_a_table(model, x, y, size=None):
    size, data = size or model.weights[0].shape[0], tf.nest.map_structure(tf.constant, (x, y))
    model._symbolic_build(data_batch=data)
    model.make_train_function()  # which builds an attached model's optimizer
    step = tf.function(model.train_step, jit_compile=model.jit_compile, autograph=False)
    if model.run_eagerly:
        step = model.train_step
    if model.jit_compile:
        text = step.experimental_get_compiler_ir(data)(stage="optimized_hlo")
        return bool(hlo.large_results(text, size))
    for _ in range(2):
        step(data)
    # The count is the whole process's, so only what recurs is the step's.
    return all(peak_bytes(lambda: [step(data) for _ in range(2)]) >= size for _ in range(2))


def peak_bytes(function):
    tf.config.experimental.reset_memory_stats("CPU:0")
    # Not "current", which falls if an earlier model is freed just now.
    start = tf.config.experimental.get_memory_info("CPU:0")["peak"]
    function()
    return tf.config.experimental.get_memory_info("CPU:0")["peak"] - start
