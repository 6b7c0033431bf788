"""Makes `tf.function`s trace again, so that they see a changed Python value.

Private API: a function's `_function_cache`. TensorFlow keeps no list of functions, so the garbage
collector's serves.
"""

import gc
from collections.abc import Sequence

import tensorflow as tf

from keras_sparse_opt.core.tensors import Variable
from keras_sparse_opt_tensorflow.storage import tf_variable


def forget_traces_of(variables: Sequence[Variable]) -> None:
    """Empties the cache of each function that uses a variable, itself or through another."""
    copies = [copy for own in map(tf_variable, variables) for copy in getattr(own, "values", [own])]
    handles = {id(copy.handle) for copy in copies}
    function_type = type(tf.function(lambda: None))
    for function in [each for each in gc.get_objects() if type(each) is function_type]:
        if (cache := getattr(function, "_function_cache", None)) is None:
            raise NotImplementedError(
                f"Expected to trace the step again. Received: TensorFlow {tf.__version__}, whose "
                "private API for that has changed. Pass the argument as a `keras.Variable`, or "
                "make a new optimizer."
            )
        if any(id(used) in handles for trace in cache.values() for used in trace.captured_inputs):
            cache.clear()
