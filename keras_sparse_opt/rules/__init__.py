"""The maths: one pure function a rule, in arithmetic and `keras.ops`.

Each takes the weight, its state and the gradient, then scalars by name, and returns the new weight
and state. `declaration` has `Rule` and `State`, and `formula` joins a rule with the options that
act on each element. The same formula runs on whole tensors, on gathered rows and in a kernel.
"""
