"""Works out which weight of one model stands for which weight of another."""

import collections
import re
from collections.abc import Sequence

from keras_sparse_opt.core.tensors import Variable, path_of


def counterparts(new: Sequence[Variable], old: Sequence[Variable]) -> list[Variable]:
    """For each new weight, the old one: by its layer's name and its own, or else by their order.

    Keras numbers the names that it makes up, so "dense_3" may stand for "dense".
    """
    olds = set(map(id, old))
    pairs = {id(weight): weight for weight in new if id(weight) in olds}  # of layers in both
    ours, theirs = (_by_stem([w for w in side if id(w) not in pairs]) for side in (new, old))
    for stem, group in ours.items():
        others = theirs.get(stem, [])
        if sorted(map(_name, group)) == sorted(map(_name, others)):
            group, others = sorted(group, key=_name), sorted(others, key=_name)
        if len(group) == len(others):
            pairs.update(zip(map(id, group), others, strict=True))

    taken = set(map(id, pairs.values()))
    left = [w for w in new if id(w) not in pairs], [w for w in old if id(w) not in taken]
    if [_stem(w.name) for w in left[0]] != [_stem(w.name) for w in left[1]]:
        in_model, in_source = ([path_of(weight) for weight in side] for side in left)
        raise ValueError(
            f"Expected the same layers in both models. Received: no match for {in_model} in the "
            f"model, and for {in_source} in the source. Nothing was written."
        )
    pairs.update(zip(map(id, left[0]), left[1], strict=True))
    return [pairs[id(weight)] for weight in new]


def _name(weight: Variable) -> str:
    return "/".join(path_of(weight).split("/")[-2:])


def _stem(name: str) -> str:
    return re.sub(r"_\d+(?=/|$)", "", name)


def _by_stem(weights: Sequence[Variable]) -> dict[str, list[Variable]]:
    groups = collections.defaultdict(list)
    for weight in weights:
        groups[_stem(_name(weight))].append(weight)
    return groups
