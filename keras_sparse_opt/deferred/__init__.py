"""Deferred steps: a table's idle rows put their steps off, and catch up before anyone sees them.

Inside a training step, a look-up catches up the rows that it returns and writes nothing, and the
update catches up the rows that it writes. Any other access, at any time, meets the backend's guard,
which first catches up the whole table. So a use that we haven't thought of is slow, and not wrong.
"""

from keras_sparse_opt.deferred.lookups import watch_look_ups
from keras_sparse_opt.deferred.steps import DeferredSteps
from keras_sparse_opt.deferred.table import DeferredTable, deferred_table_of, deferred_tables_of

__all__ = [
    "DeferredSteps",
    "DeferredTable",
    "deferred_table_of",
    "deferred_tables_of",
    "watch_look_ups",
]
