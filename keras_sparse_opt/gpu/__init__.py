"""The GPU kernel, in Triton.

`emit` renders a program as the step of a tile of rows, `skeleton` finds the rows and sums their
gradients, and `kernel` joins the two. All of them need Triton, which is no dependency of ours, so a
backend imports them only once it has a table on a GPU.
"""
