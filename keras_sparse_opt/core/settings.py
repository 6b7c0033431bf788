"""What the environment may set."""

import os

_PATHS = ("auto", "fused", "native", "portable", "dense")


def forced_path() -> str:
    """A step reads this once, and passes it down."""
    path = os.environ.get("KERAS_SPARSE_OPT_PATH") or "auto"
    if path not in _PATHS:
        raise ValueError(
            f"KERAS_SPARSE_OPT_PATH must be unset or one of {_PATHS}. Received: {path!r}"
        )
    return path
