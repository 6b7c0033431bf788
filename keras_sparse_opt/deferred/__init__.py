"""Deferred steps: a table's idle rows put their steps off, and catch up before anyone sees them.

Inside a training step, a look-up catches up the rows that it returns and writes nothing, and the
update catches up the rows that it writes. Any other access, at any time, meets the backend's guard,
which first catches up the whole table. So a use that we haven't thought of is slow, and not wrong.
"""
