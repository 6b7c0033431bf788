"""The choice between engines, and what a step looks up on its way to them."""

import dataclasses

import keras
import numpy as np
import pytest

import keras_sparse_opt as kso
from helpers import assert_close, lines, rows, table
from keras_sparse_opt.core.causes import Cause
from keras_sparse_opt.runtime.backend import current_backend
from keras_sparse_opt.runtime.engine import Engine, Job


@dataclasses.dataclass
class Picky(Engine):
    """Takes the tables of five rows, and only notes them."""

    path = "fused"
    calls: list = dataclasses.field(default_factory=list)

    def prepare(self, updates, forced):
        return [Job(u) if u.variables[0].shape[0] == 5 else Cause("not five") for u in updates]

    def runner(self, jobs, forced):
        return lambda updates: self.calls.append([update.variables[0] for update in updates])


@pytest.mark.parametrize("path", ["auto", "native", "portable"], indirect=True)
def test_an_update_runs_on_the_first_engine_that_takes_it(path, monkeypatch):
    own, picky = current_backend(), Picky()
    monkeypatch.setattr(own, "engines", [picky, *own.engines[1:]])
    variables, optimizer = [table(), table(np.ones((3, 1))), table()], kso.SGD(1.0)
    optimizer.apply([rows([1], [1])] * 3, variables)
    assert_close(variables[1], [1, 0, 1])
    paths = [(line.path, line.reason) for line in lines(optimizer)]
    if path == "auto":
        assert paths == [("fused", ""), ("native", "not five"), ("fused", "")]
        assert [list(map(id, call)) for call in picky.calls] == [list(map(id, variables[::2]))]
    else:
        assert (paths, picky.calls) == ([(path, "")] * 3, [])


@pytest.mark.only("torch")
def test_the_reason_follows_the_caller_from_step_to_step():
    optimizer, variable, dense = kso.SGD(), table(), keras.ops.ones((5, 1))
    optimizer.apply([rows([1], [1])], [variable])
    assert lines(optimizer)[0].update == "rows"
    keras.optimizers.LossScaleOptimizer(optimizer).apply([dense], [variable])
    assert "kso.LossScaleOptimizer" in lines(optimizer)[0].reason
    optimizer.apply([dense])
    assert "scale_loss" in lines(optimizer)[0].reason


@pytest.mark.only("torch")
def test_one_optimizers_findings_are_not_anothers():
    variable, built, unbuilt = table(), kso.SGD(), kso.SGD()
    built.build([variable])
    unbuilt.scale_loss(variable.value.sum())
    built.apply([keras.ops.ones((5, 1))])
    assert "didn't start from `scale_loss`" in lines(built)[0].reason
