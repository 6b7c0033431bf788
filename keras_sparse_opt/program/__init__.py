"""A formula as a typed program, which a kernel's renderer reads.

`trace` runs the formula on symbols, `builder` decides each operation's type, and `nodes` is the
result. A renderer needs `nodes` alone.
"""
