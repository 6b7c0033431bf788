"""keras_sparse_opt on TensorFlow."""

from keras_sparse_opt.runtime.backend import Backend
from keras_sparse_opt.runtime.tensor_engines import NativeEngine
from keras_sparse_opt_tensorflow.bags import TensorFlowBags
from keras_sparse_opt_tensorflow.bridge import TensorFlowCpuEngine
from keras_sparse_opt_tensorflow.capture import TensorFlowCapture
from keras_sparse_opt_tensorflow.control import TensorFlowControl
from keras_sparse_opt_tensorflow.guard import TensorFlowGuard
from keras_sparse_opt_tensorflow.replicas import TensorFlowReplicas, TensorFlowShards
from keras_sparse_opt_tensorflow.rows import TensorFlowRows
from keras_sparse_opt_tensorflow.steps import TensorFlowSteps
from keras_sparse_opt_tensorflow.storage import TensorFlowStorage


def create() -> Backend:
    rows = TensorFlowRows(TensorFlowStorage())
    engines = [TensorFlowCpuEngine(), NativeEngine(rows)]
    parts = TensorFlowCapture(), rows, TensorFlowControl(), TensorFlowReplicas(rows)
    others = TensorFlowGuard(), TensorFlowSteps(), TensorFlowBags(rows), TensorFlowShards()
    return Backend(*parts, engines, *others)
