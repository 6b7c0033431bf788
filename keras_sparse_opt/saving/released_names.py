"""Keeps the modules that a release's pickles name. Pickle finds a class by its module."""

import sys

# Each module of today that stands in for some of a release.
_STAND_INS = {
    "": "attachment convert distribute eviction transfer transfer.warm gradients rule",
    ".training.report": "report",
    ".callbacks": "callbacks.evict",
    ".ops": "ops.adagrad ops.adam ops.dense ops.descent ops.rms ops.sign",
}
_OPTIMIZERS = """
    adadelta adagrad_da adamax add_sign ftrl keras_momentum lion loss_scale momentum multi nadam
    power_sign proximal_adagrad proximal_sgd rmsprop
"""


def register() -> None:
    names = {old: home for home, olds in _STAND_INS.items() for old in olds.split()}
    for old, home in (names | {f"optimizers.{old}": "" for old in _OPTIMIZERS.split()}).items():
        sys.modules[f"keras_sparse_opt.{old}"] = sys.modules[f"keras_sparse_opt{home}"]
