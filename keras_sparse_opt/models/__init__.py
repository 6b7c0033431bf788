"""The functions of a whole model or optimizer: `attach`, `from_keras`, `evict` and `warm_start`."""
