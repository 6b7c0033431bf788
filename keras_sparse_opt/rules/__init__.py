"""The maths: one pure function a rule, in arithmetic and `keras.ops`.

Each takes the weight, its state and the gradient, then scalars by name, and returns the new weight
and state. The same function runs on whole tensors, on gathered rows and in the CPU kernel.
"""
