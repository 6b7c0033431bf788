"""The parts of every layer: an *id map* gives rows, the *table* reads them, *pooling* sums them.

Whatever moves a model's rows outside a step also goes through the table, which lists every array
that is aligned with them.
"""
