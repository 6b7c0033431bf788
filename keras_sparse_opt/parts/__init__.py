"""The parts that a public optimizer holds, and the methods with which it hands work to them.

`Arguments` vets assignments, `Store` saves and loads, and a *stepper* takes the step: an `Updater`
for a rule, or a `Router` for a wrapper of other optimizers.
"""
