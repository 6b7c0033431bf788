"""keras_sparse_opt on JAX."""

from keras_sparse_opt.runtime.backend import Backend
from keras_sparse_opt_jax.bags import JaxBags
from keras_sparse_opt_jax.capture import JaxCapture
from keras_sparse_opt_jax.control import JaxControl
from keras_sparse_opt_jax.engines import JaxCpuEngine, JaxEngine
from keras_sparse_opt_jax.guard import JaxGuard
from keras_sparse_opt_jax.placement import JaxShards
from keras_sparse_opt_jax.replicas import JaxReplicas
from keras_sparse_opt_jax.rows import JaxRows
from keras_sparse_opt_jax.steps import JaxSteps
from keras_sparse_opt_jax.storage import JaxStorage


def create() -> Backend:
    rows = JaxRows(JaxStorage())
    native = JaxEngine(rows)
    engines, guard = [JaxCpuEngine(native), native], JaxGuard()
    parts = JaxCapture(), rows, JaxControl(), JaxReplicas()
    return Backend(*parts, engines, guard, JaxSteps(), JaxBags(rows), JaxShards())
