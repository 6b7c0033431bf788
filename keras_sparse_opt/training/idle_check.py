"""Tries a user's `Idle` against the rule's own `update`, since a wrong one would go unnoticed."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from keras import ops

from keras_sparse_opt.core.tensors import Tensor, Variable
from keras_sparse_opt.rules import coasting
from keras_sparse_opt.rules.declaration import Idle
from keras_sparse_opt.rules.formula import Context, Formula, evaluate
from keras_sparse_opt.runtime.interface import Storage
from keras_sparse_opt.training.options import Options
from keras_sparse_opt.training.scalars import step_scalars

_STEPS = 4
_TELLING = {"learning_rate": 0.125, "weight_decay": 0.5}  # the real ones may be near zero


def agrees(
    storage: Storage, options: Options, shared_state: Mapping[str, Variable], formula: Formula
) -> bool:
    """Whether, after one real step, the two give the same for a few zero gradients."""
    rule = formula.rule
    assert isinstance(rule.idle, Idle)
    plain = dataclasses.replace(formula, row_wise=False, rounding=None, charges=False)
    own = coasting.Coasting(1, rule.idle, formula.decays, averages=False)

    def argument(name: str, default: Any) -> Any:
        return _TELLING[name] if name in _TELLING else options.argument(name, default)

    def vector(*numbers: float) -> Tensor:
        return storage.tensor(np.resize(numbers, 3), formula.dtype)

    def same(function: Any) -> Any:
        return function

    names, telling = [*plain.scalar_names, *own.scalar_names], options._replace(argument=argument)
    scalars = step_scalars(telling, storage, rule, shared_state, names, formula.dtype)
    context = Context(same, same, tuple, same)
    first = [vector(1.0, -2.0, 0.5), *(vector(slot.initial) for slot in rule.slots)]
    stepped = start = evaluate(plain, context, first, vector(0.5, 0.25, -1.0), scalars)
    past = {name: vector(value) for name, value in own.start.items()}
    for _ in range(_STEPS):
        stepped = evaluate(plain, context, stepped, vector(0.0), scalars)
        past = coasting.advance(own, same, past, scalars)
    kept = iter(start)
    values = [next(kept), *(next(kept) if slot else None for slot in rule.arguments)]
    caught_up, _ = coasting.catch_up(own, same, past, values, None)
    claimed = [value for value in caught_up if value is not None]
    changes = [
        [ops.convert_to_numpy(after - before) for before, after in zip(start, end, strict=True)]
        for end in (claimed, stepped)
    ]
    return np.allclose(changes[0], changes[1], rtol=1e-3, atol=1e-6)
