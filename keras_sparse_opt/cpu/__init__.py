"""The fused CPU kernel: group repeats, sum, apply the formula and write, in one pass.

`engine` is its face to the runtime. `emit` renders a program as a function that steps one row,
`skeleton` is the loop around that function, and `launch` and `threads` spread the loop over
threads. numba is imported at first use.
"""
