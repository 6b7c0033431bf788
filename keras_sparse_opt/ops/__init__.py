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

from keras_sparse_opt.ops import families

sparse_apply_momentum, apply_momentum = families.MOMENTUM.pair(
    "momentum", "accum lr grad indices momentum use_locking use_nesterov"
)
sparse_apply_keras_momentum, apply_keras_momentum = families.KERAS_MOMENTUM.pair(
    "keras_momentum", "accum lr grad indices momentum use_locking use_nesterov"
)
sparse_apply_adagrad, apply_adagrad = families.ADAGRAD.pair(
    "adagrad", "accum lr grad indices use_locking update_slots"
)
sparse_apply_adagrad_v2, apply_adagrad_v2 = families.ADAGRAD.pair(
    "adagrad_v2", "accum lr epsilon grad indices use_locking update_slots"
)
sparse_apply_proximal_adagrad, apply_proximal_adagrad = families.PROXIMAL_ADAGRAD.pair(
    "proximal_adagrad", "accum lr l1 l2 grad indices use_locking"
)
sparse_apply_adagrad_da, apply_adagrad_da = families.ADAGRAD_DA.pair(
    "adagrad_da",
    "gradient_accumulator gradient_squared_accumulator grad indices lr l1 l2 global_step "
    "use_locking",
)
sparse_apply_ftrl, apply_ftrl = families.FTRL.pair(
    "ftrl", "accum linear grad indices lr l1 l2 lr_power use_locking multiply_linear_by_lr"
)
sparse_apply_ftrl_v2, apply_ftrl_v2 = families.FTRL.pair(
    "ftrl_v2",
    "accum linear grad indices lr l1 l2 l2_shrinkage lr_power use_locking multiply_linear_by_lr",
)
sparse_apply_adadelta, apply_adadelta = families.ADADELTA.pair(
    "adadelta", "accum accum_update lr rho epsilon grad indices use_locking"
)
sparse_apply_rms_prop, apply_rms_prop = families.RMSPROP.pair(
    "rms_prop", "ms mom lr rho momentum epsilon grad indices use_locking"
)
sparse_apply_centered_rms_prop, apply_centered_rms_prop = families.RMSPROP.pair(
    "centered_rms_prop", "mg ms mom lr rho momentum epsilon grad indices use_locking"
)
sparse_apply_proximal_gradient_descent = families.PROXIMAL_DESCENT.op(
    "sparse_apply_proximal_gradient_descent", "alpha l1 l2 grad indices use_locking"
)
apply_proximal_gradient_descent = families.PROXIMAL_DESCENT.op(
    "apply_proximal_gradient_descent", "alpha l1 l2 delta use_locking"
)
apply_gradient_descent = families.DESCENT.op("apply_gradient_descent", "alpha delta use_locking")
apply_adam = families.ADAM.op(
    "apply_adam", "m v beta1_power beta2_power lr beta1 beta2 epsilon grad use_locking use_nesterov"
)
apply_adam_with_amsgrad = families.ADAM.op(
    "apply_adam_with_amsgrad",
    "m v vhat beta1_power beta2_power lr beta1 beta2 epsilon grad use_locking",
)
apply_ada_max = families.ADAMAX.op(
    "apply_ada_max", "m v beta1_power lr beta1 beta2 epsilon grad use_locking"
)
apply_add_sign = families.ADD_SIGN.op(
    "apply_add_sign", "m lr alpha sign_decay beta grad use_locking"
)
apply_power_sign = families.POWER_SIGN.op(
    "apply_power_sign", "m lr logbase sign_decay beta grad use_locking"
)

__all__ = sorted(name for name in dir() if "apply_" in name)
