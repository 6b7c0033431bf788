"""`table_l2`: the L2 penalty of all the steps since a row's last charge, paid in one step."""

from collections.abc import Callable, Mapping, Sequence

from keras import ops

from keras_sparse_opt.core.tensors import Tensor
from keras_sparse_opt.rules.common import divide_or_zero
from keras_sparse_opt.rules.declaration import Rule

# Takes the weight and state, and a gradient, and gives the new weight and state.
StepFunction = Callable[[Sequence[Tensor], Tensor], Sequence[Tensor]]


def inertia_names(rule: Rule) -> list[str]:
    return [slot.inertia for slot in rule.slots if isinstance(slot.inertia, str)]


def first_share(rule: Rule, scalars: Mapping[str, Tensor]) -> Tensor:
    """The share of all the movement that a gradient causes which falls in its own step."""
    share = 1.0
    for inertia in (slot.inertia for slot in rule.slots if slot.inertia):
        share = share * (1 - (scalars[inertia] if isinstance(inertia, str) else inertia))
    return share


def step_with_charge(
    rule: Rule,
    step: StepFunction,
    values: Sequence[Tensor],
    gradient: Tensor,
    charge: Tensor,
    is_overdue: Tensor,
    share: Tensor,
) -> Sequence[Tensor]:
    """Adds `charge` to the gradient, except where that would fling the weight past zero.

    Two trial steps, with and without the charge, show how far it pulls under any rule. Where the
    weight would come to rest beyond zero, the same pull is taken from it directly and stops at
    zero. Its momentum shrinks with it, or that would carry it on. A charge that isn't overdue is
    for this step alone, and always acts as the whole-table penalty's would.
    """
    weight, *state = values
    side, room = ops.sign(weight), ops.abs(weight) * share
    # Where each trial would come to rest, on the weight's own side of zero and times `share`.
    free, charged = (
        (step(values, each)[0] - (1 - share) * weight) * side
        for each in (gradient, gradient + charge)
    )
    pull = free - charged
    flings = is_overdue & ((pull > room) | ((free >= 0) & (charged < 0)))
    kept = ops.where(flings, divide_or_zero(ops.maximum(room - pull, 0.0), room), 1.0)
    state = [
        value * kept if slot and slot.inertia is not None else value
        for slot, value in zip(rule.arguments, state, strict=True)
    ]
    return step([weight * kept, *state], ops.where(flings, gradient, gradient + charge))
