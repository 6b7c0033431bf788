"""Keeps the modules that a release's pickles name. Pickle finds a class by its module."""

import sys

from keras_sparse_opt.core import gradients
from keras_sparse_opt.rules import declaration
from keras_sparse_opt.training import report


def register() -> None:
    for name, module in {"gradients": gradients, "rule": declaration, "report": report}.items():
        sys.modules[f"keras_sparse_opt.{name}"] = module
