"""Pooled look-ups on JAX."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.experimental import sparse

from keras_sparse_opt.core import pooled
from keras_sparse_opt.core.gradients import Pooling, Rows
from keras_sparse_opt.core.tensors import Tensor, Variable, compute_dtype
from keras_sparse_opt.runtime.bags import Alarm, Bags, Entries, Reader
from keras_sparse_opt.runtime.engine import ReadKind
from keras_sparse_opt_jax.equations import keras_sparse_opt_spread
from keras_sparse_opt_jax.storage import is_exporting, is_traced


class JaxBags(Bags):
    def entries(self, tensor: Tensor) -> Entries | None:
        if not isinstance(tensor, sparse.JAXSparse):
            return None
        matrix = tensor.to_bcoo() if isinstance(tensor, sparse.BCSR) else tensor
        matrix = matrix.update_layout(n_batch=0, n_dense=0)
        is_real = jnp.all(matrix.indices < jnp.array(matrix.shape), axis=1)
        bags = jnp.where(is_real, matrix.indices[:, 0], 0).astype("int32") % matrix.shape[0]
        return Entries(matrix.data, bags, matrix.shape[0], matrix.indices, is_real)

    def after_check(self, value: Tensor, tensor: Tensor, alarm: Alarm) -> Tensor:
        if not is_traced(tensor):
            return super().after_check(value, tensor, alarm)
        # A branch would make the host wait for an accelerator, and a callback serves one device.
        if jax.default_backend() != "cpu" or jax.device_count() > 1 or is_exporting():
            return value

        def warn(is_due: np.ndarray) -> np.ndarray:
            if is_due:  # under `vmap` both branches run
                alarm.warn()
            return np.zeros((), "int32")

        is_due, zero = alarm.is_due(tensor), jnp.zeros((), "int32")
        call = functools.partial(jax.pure_callback, warn, zero, vmap_method="sequential")
        return value + jax.lax.cond(is_due, call, lambda _: zero, is_due)

    def on_gradient(self, value: Tensor, callback: Callable[[], None]) -> Tensor:
        def derivative(primals: Any, tangents: Any) -> Any:
            callback()
            return primals[0], tangents[0]

        identity = jax.custom_jvp(lambda same: same)
        identity.defjvp(derivative)
        return identity(value) if is_traced(value) else value

    def needs_plain_ops(self) -> bool:
        return is_exporting()

    def pool(
        self, table: Variable, rows: Rows, read: Reader, others: Sequence[Variable] = ()
    ) -> Tensor:
        """The table's gradient is the usual `scatter-add`, which XLA drops if we capture it."""
        assert rows.pooling
        if is_exporting():
            return self.plain_sums(table.value, rows, compute_dtype(table))
        size, _, _, is_single = rows.pooling

        # The backward pass may run in another trace, so it gets all its arrays as arguments.
        def result(
            kind: ReadKind, values: Any, matrix: Any, weights: Any, ids: Any, bags: Any
        ) -> Any:
            scope = None if others else keras.StatelessScope([(table, matrix)])
            with scope or contextlib.nullcontext():
                return read(
                    kind, Rows(ids, values, pooling=Pooling(size, bags, weights, is_single))
                )

        @jax.custom_vjp
        def with_gradients(sums: Any, *operands: Any) -> Any:
            return sums

        def forward(*arguments: Any) -> Any:
            weights = arguments[2]
            sums, *operands = jax.custom_derivatives.custom_vjp_primal_tree_values(arguments)
            is_wanted = weights is not None and weights.perturbed
            return with_gradients(sums, *operands), (operands, () if is_wanted else None)

        def backward(saved: Any, gradient: Any) -> Any:
            (matrix, weights, ids, bags), weights_want = saved
            if isinstance(gradient, jax.custom_derivatives.SymbolicZero):
                return (None,) * 5
            owners = pooled.bags_of(ids, Pooling(size, bags))
            terms = gradient if is_single else keras_sparse_opt_spread(gradient, owners)
            terms = terms if weights is None else terms * weights[:, None]
            zeros = jnp.zeros(matrix.shape, terms.dtype).at[ids]
            dense = zeros.add(terms, mode="drop", wrap_negative_indices=False).astype(matrix.dtype)
            dots = (
                None if weights_want is None else result("dot", gradient, matrix, None, ids, bags)
            )
            return None, dense, dots, None, None

        with_gradients.defvjp(forward, backward, symbolic_zeros=True)
        operands = table.value, rows.pooling.weights, rows.ids, rows.pooling.bags
        return with_gradients(result("sum", None, *jax.lax.stop_gradient(operands)), *operands)
