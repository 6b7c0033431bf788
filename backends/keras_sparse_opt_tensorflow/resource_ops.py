"""Runs the five core rules by TensorFlow's own ops, where those compute the same thing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_sparse_opt.core import checks
from keras_sparse_opt.core.gradients import Rows
from keras_sparse_opt.core.tensors import dtype_of
from keras_sparse_opt.rules import adagrad, descent, rms, sign
from keras_sparse_opt.rules.formula import Formula
from keras_sparse_opt.runtime.engine import Update
from keras_sparse_opt.runtime.tensor_engines import NativeEngine
from keras_sparse_opt_tensorflow.internals import has_kernel, is_in_xla
from keras_sparse_opt_tensorflow.rows import gather, wide
from keras_sparse_opt_tensorflow.storage import device_type, stop_copying, tf_variable


class _Op(NamedTuple):
    """`inputs` maps the op's names to the rule's. `agrees` tests the rule's scalars and flags."""

    name: str
    state: tuple[str, ...]
    inputs: dict[str, str]
    agrees: Callable[[Mapping[str, Any]], bool] = lambda inputs: True
    # The op raises at a zero rate and gives NaN for a zero accumulator, so check for them first.
    needs_positive: bool = False


_OPS: dict[Callable[..., Any], _Op] = {
    descent.keras_momentum: _Op(
        "KerasMomentum", ("accum",), {"momentum": "momentum", "use_nesterov": "nesterov"}
    ),
    adagrad.adagrad: _Op(
        "Adagrad",
        ("accum",),
        {"update_slots": "update_slots"},
        lambda inputs: checks.is_zero(inputs["epsilon"]),
        needs_positive=True,
    ),
    adagrad.proximal_adagrad: _Op(
        "ProximalAdagrad",
        ("accum",),
        {"l1": "l1", "l2": "l2"},
        lambda inputs: inputs["shrinkage"] == "adaptive",
        needs_positive=True,
    ),
    rms.adadelta: _Op(
        "Adadelta",
        ("accum", "accum_update"),
        {"rho": "rho", "epsilon": "epsilon"},
        lambda inputs: isinstance(inputs["epsilon"], float) and inputs["epsilon"] > 1e-30,
    ),
    sign.add_sign: _Op("AddSign", ("m",), {n: n for n in ("alpha", "sign_decay", "beta")}),
}


class TensorFlowEngine(NativeEngine):
    def step_all(self, updates: Sequence[Update]) -> None:
        for update in updates:
            _run(update, self.step)


def _run(update: Update, generic: Callable[[Update], None]) -> None:
    formula, gradient, variables = update.formula, update.gradient, update.variables
    if not (isinstance(formula, Formula) and formula.is_plain):
        return generic(update)
    op = _OPS.get(formula.rule.update)
    inputs = {**update.scalars, **dict(formula.flags)}
    is_sparse = isinstance(gradient, Rows)
    if op is None or is_in_xla() or not op.agrees(inputs):
        return generic(update)
    name = f"Resource{'Sparse' * is_sparse}Apply{op.name}"
    dtype = tf.as_dtype(formula.dtype)
    if (
        not hasattr(tf.raw_ops, name)
        or not has_kernel(name, device_type(variables[0]), dtype)
        or any(dtype_of(variable) != formula.dtype for variable in variables)
        or (not isinstance(gradient, Rows) and (gradient.mask is not None or op.needs_positive))
    ):
        return generic(update)

    arguments = {
        own: inputs[theirs] if isinstance(inputs[theirs], bool) else _tensor(inputs[theirs], dtype)
        for own, theirs in {"lr": "learning_rate", **op.inputs}.items()
    }
    handles = [tf_variable(variable).handle for variable in variables]
    arguments.update(zip(("var", *op.state), handles, strict=True), grad=gradient.values)
    if isinstance(gradient, Rows):
        arguments["indices"] = wide(gradient.ids, variables[0])

    def apply() -> None:
        getattr(tf.raw_ops, name)(**arguments)
        for variable in variables if is_sparse else ():
            stop_copying(variable)

    if not (op.needs_positive and isinstance(gradient, Rows)):
        return apply()
    is_safe = (arguments["lr"] > 0) & (tf.reduce_min(gather(variables[1], gradient)) > 0)
    tf.cond(is_safe, apply, lambda: generic(update))


def _tensor(value: Any, dtype: tf.DType) -> tf.Tensor:
    return tf.convert_to_tensor(value, dtype)
