"""keras_sparse_opt on torch."""

from keras_sparse_opt.runtime.backend import Backend
from keras_sparse_opt_torch.bags import TorchBags
from keras_sparse_opt_torch.capture.hooks import TorchCapture
from keras_sparse_opt_torch.control import TorchControl
from keras_sparse_opt_torch.engines.cpu import TorchCpuEngine
from keras_sparse_opt_torch.engines.gpu.engine import TorchGpuEngine
from keras_sparse_opt_torch.engines.native import TorchEngine
from keras_sparse_opt_torch.guard import TorchGuard
from keras_sparse_opt_torch.replicas import TorchReplicas
from keras_sparse_opt_torch.rows import TorchRows
from keras_sparse_opt_torch.shards import TorchShards
from keras_sparse_opt_torch.steps import TorchSteps
from keras_sparse_opt_torch.storage import TorchStorage


def create() -> Backend:
    rows = TorchRows(TorchStorage())
    native = TorchEngine(rows)
    engines = [TorchGpuEngine(native), TorchCpuEngine(rows.storage), native]
    parts = TorchCapture(), rows, TorchControl(), TorchReplicas(rows)
    return Backend(*parts, engines, TorchGuard(), TorchSteps(), TorchBags(rows), TorchShards(rows))
