"""TensorFlow's training ops, on `keras.Variable`s and on every backend.

Each function takes its op's arguments in the op's order, updates `var` and its state in place, and
returns `var`. The factors are scalars, `indices` is a vector of int32 or int64 into axis 0, `grad`
has one row for each index, and the state is shaped like `var`. With `use_locking=True`, concurrent
calls lose no update.

They differ from the ops where those go wrong: repeated indices are summed first, a bad argument
raises before anything is written, a zero rate or accumulator leaves the weights finite, and 16-bit
variables are computed in float32 and may have float32 state.

Example:

>>> var, accum = keras.Variable([1.0, 1.0]), keras.Variable([0.0, 0.0])
>>> _ = kso.ops.sparse_apply_adagrad(var, accum, 0.1, [3.0, 4.0], [1, 1])
>>> print(var.numpy().round(3), accum.numpy())
[1.  0.9] [ 0. 49.]
"""

from keras_sparse_opt.ops.adagrad import (
    sparse_apply_adagrad,
    sparse_apply_adagrad_da,
    sparse_apply_adagrad_v2,
    sparse_apply_ftrl,
    sparse_apply_ftrl_v2,
    sparse_apply_proximal_adagrad,
)
from keras_sparse_opt.ops.adam import apply_ada_max, apply_adam, apply_adam_with_amsgrad
from keras_sparse_opt.ops.dense import (
    apply_adadelta,
    apply_adagrad,
    apply_adagrad_da,
    apply_adagrad_v2,
    apply_centered_rms_prop,
    apply_ftrl,
    apply_ftrl_v2,
    apply_gradient_descent,
    apply_keras_momentum,
    apply_momentum,
    apply_proximal_adagrad,
    apply_proximal_gradient_descent,
    apply_rms_prop,
)
from keras_sparse_opt.ops.descent import (
    sparse_apply_keras_momentum,
    sparse_apply_momentum,
    sparse_apply_proximal_gradient_descent,
)
from keras_sparse_opt.ops.rms import (
    sparse_apply_adadelta,
    sparse_apply_centered_rms_prop,
    sparse_apply_rms_prop,
)
from keras_sparse_opt.ops.sign import apply_add_sign, apply_power_sign

__all__ = [
    "apply_ada_max",
    "apply_adadelta",
    "apply_adagrad",
    "apply_adagrad_da",
    "apply_adagrad_v2",
    "apply_adam",
    "apply_adam_with_amsgrad",
    "apply_add_sign",
    "apply_centered_rms_prop",
    "apply_ftrl",
    "apply_ftrl_v2",
    "apply_gradient_descent",
    "apply_keras_momentum",
    "apply_momentum",
    "apply_power_sign",
    "apply_proximal_adagrad",
    "apply_proximal_gradient_descent",
    "apply_rms_prop",
    "sparse_apply_adadelta",
    "sparse_apply_adagrad",
    "sparse_apply_adagrad_da",
    "sparse_apply_adagrad_v2",
    "sparse_apply_centered_rms_prop",
    "sparse_apply_ftrl",
    "sparse_apply_ftrl_v2",
    "sparse_apply_keras_momentum",
    "sparse_apply_momentum",
    "sparse_apply_proximal_adagrad",
    "sparse_apply_proximal_gradient_descent",
    "sparse_apply_rms_prop",
]
