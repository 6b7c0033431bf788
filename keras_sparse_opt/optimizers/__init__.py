"""The public classes. Each names its arguments and state; the rest is shared.

What they share is a chain of classes, one job each: `arguments`, `saved_state`, `row_optimizer`,
and then `planning` and `base` for a rule's optimizer, or `wrapping` for a wrapper.
"""
