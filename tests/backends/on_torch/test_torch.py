"""Capture through autograd, custom loops and `torch.compile`."""

import gc
import sys

import keras
import numpy as np
import pytest
import torch
from torch.nn.functional import embedding
from torch.utils.checkpoint import checkpoint

import keras_sparse_opt as kso
from helpers import (
    Probe,
    array,
    assert_close,
    assert_same_weights,
    bag_data,
    bag_model,
    fit,
    lines,
    table,
)
from keras_sparse_opt_torch.capture import redirect
from twins import attached, is_pending, steps

IDS = keras.ops.array([[1, 3], [3, 0]]).long()


def lookup(t, ids=IDS, **options):
    return (embedding(ids.to(t.device), t, **options) ** 2).sum()


ROWS = {
    "embedding": lookup,
    "index_select": lambda t: (t.index_select(0, IDS[0].int()) ** 2).sum(),
    "indexing": lambda t: (t[IDS - 1] ** 2).sum(),
    "twice": lambda t: lookup(t) * lookup(t, IDS[0]),
    "one result used twice": lambda t: ((rows := embedding(IDS, t)) * rows.exp()).sum(),
    "no ids": lambda t: lookup(t, IDS[:0]),
    "checkpoint": lambda t: checkpoint(lookup, t, use_reentrant=False),
    "padding_idx": lambda t: lookup(t, padding_idx=3) + lookup(t, IDS[0, 0], padding_idx=-1),
    "padding alone": lambda t: lookup(t, IDS[0, 1:], padding_idx=3),
    "sparse by itself": lambda t: lookup(t, sparse=True),
}
DENSE = {
    "tied": lambda t: (embedding(IDS, t) @ t.T).sum(),
    "scale_grad_by_freq": lambda t: lookup(t, scale_grad_by_freq=True),
    "dim 1": lambda t: (t.index_select(1, IDS[1] % 2) ** 2).sum(),
    "elements": lambda t: (t[IDS, IDS % 2] ** 2).sum(),
    "columns": lambda t: (t[:, IDS % 2] ** 2).sum(),
    "a mask": lambda t: (t[t[:, 0] > 1.5] ** 2).sum(),
    "scaled first": lambda t: lookup(2 * t),
    "reentrant checkpoint": lambda t: checkpoint(lookup, t, use_reentrant=True) + lookup(t),
}


@pytest.fixture
def watched():
    variable, optimizer = table(np.random.default_rng(0).uniform(1, 2, (5, 2))), kso.SGD(1.0)
    optimizer.build([variable])
    return variable.value, optimizer


def true_gradient(loss, parameter):
    copy = parameter.detach().clone().requires_grad_()
    loss(copy).backward()
    return array(copy.grad.to_dense())


@pytest.mark.parametrize("name", [*ROWS, *DENSE])
def test_the_gradient_is_autograds_own(name, watched):
    (parameter, optimizer), loss = watched, {**ROWS, **DENSE}[name]
    optimizer.scale_loss(loss(parameter)).backward()
    assert parameter.grad.is_sparse == (name in ROWS)
    assert_close(parameter.grad.to_dense(), true_gradient(loss, parameter))
    assert not parameter._backward_hooks


def twice_through_one_graph(t, scale):
    loss = scale(lookup(t))
    loss.backward(retain_graph=True)
    loss.backward()


def two_losses(t, scale):
    for loss in [scale(lookup(t)), scale(lookup(t, IDS[0]))]:
        loss.backward()


def two_scaled_losses_in_one_pass(t, scale):
    shared = lookup(t)
    (scale(shared) + 3 * scale(shared + lookup(t, IDS[0]))).backward()


def a_whole_use_added_later(t, scale):
    (scale(lookup(t)) + t.sum()).backward()


def the_scaled_loss_dropped(t, scale):
    scale(loss := lookup(t))
    loss.backward()


def rescaled_afterwards(t, scale):
    scale(lookup(t)).backward()
    t.grad *= 0.25


def through_autograd_grad(t, scale):
    (t.grad,) = torch.autograd.grad(scale(lookup(t)), [t])


def second_order(t, scale):
    (first,) = torch.autograd.grad(scale(lookup(t) ** 2), [t], create_graph=True)
    scale((first**2).sum()).backward()


def after_a_failed_pass(t, scale):
    rows = embedding(IDS, t)
    handle = rows.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        scale(rows.sum() + lookup(t)).backward(retain_graph=True)
    handle.remove()
    rows.sum().backward()


def a_hook_that_masks_rows(t, scale):
    def mask(gradient):
        gradient = gradient.clone()
        gradient[:2] = 0
        return gradient

    with t.register_hook(mask):
        scale(lookup(t)).backward()


def a_hook_added_after_the_loss(t, scale):
    loss = scale(lookup(t))
    with t.register_hook(lambda gradient: gradient.clamp(max=1)):
        loss.backward()


def a_hook_after_accumulation(t, scale):
    with t.register_post_accumulate_grad_hook(lambda t: t.grad.clamp_(max=1) is None or None):
        scale(lookup(t)).backward()


def a_hook_on_the_lookups_node(t, scale):
    rows = embedding(IDS, t)
    rows.grad_fn.register_hook(lambda into, out: (3 * into[0], *into[1:]))
    scale((rows**2).sum()).backward()


def a_hook_on_the_rows(t, scale):
    rows = embedding(IDS, t)
    rows.register_hook(lambda gradient: 3 * gradient)
    scale((rows**2).sum()).backward()
    assert t.grad.is_sparse == isinstance(t, torch.nn.Parameter)


def the_ids_refilled(t, scale):
    ids = torch.tensor([1, 2], device=t.device)
    scale(embedding(ids, t).sum()).backward()
    ids += 2
    scale(embedding(ids, t).sum()).backward()
    ids.zero_()


def the_incoming_gradient_refilled(t, scale):
    incoming = t.new_ones(2, 2)
    scale(embedding(IDS[0], t)).backward(incoming)
    t.grad *= 2
    assert (incoming == 1).all()
    incoming.zero_()


@pytest.mark.parametrize(
    "run",
    [
        twice_through_one_graph,
        two_losses,
        two_scaled_losses_in_one_pass,
        a_whole_use_added_later,
        the_scaled_loss_dropped,
        rescaled_afterwards,
        through_autograd_grad,
        second_order,
        after_a_failed_pass,
        a_hook_that_masks_rows,
        a_hook_added_after_the_loss,
        a_hook_after_accumulation,
        a_hook_on_the_lookups_node,
        a_hook_on_the_rows,
        the_ids_refilled,
        the_incoming_gradient_refilled,
    ],
)
def test_any_use_of_autograd_gives_the_same_step(run, watched):
    parameter, optimizer = watched
    plain = parameter.detach().clone().requires_grad_()
    run(plain, lambda loss: loss)
    run(parameter, optimizer.scale_loss)
    optimizer.apply([parameter.grad])
    assert_close(parameter, array(plain - plain.grad))
    gc.collect()
    assert not parameter._backward_hooks


def test_without_the_private_api_the_gradient_is_dense(watched, monkeypatch):
    monkeypatch.setattr(redirect, "pass_id", None)
    parameter, optimizer = watched
    optimizer.scale_loss(lookup(parameter)).backward()
    assert_close(parameter.grad, true_gradient(lookup, parameter))


@pytest.mark.parametrize("part", ["redirect.pass_id", "hooks._engine"])
def test_a_changed_private_api_is_named(part, monkeypatch):
    monkeypatch.setattr(f"keras_sparse_opt_torch.capture.{part}", None)
    model = bag_model(50_000)
    model.compile(kso.Adagrad(), "mse")
    with pytest.warns(kso.DenseGradientWarning, match="private API") as caught:
        fit(model, *bag_data(8))
    assert f"torch {torch.__version__}" in str(caught.pop(kso.DenseGradientWarning).message)


def test_a_hook_masks_rows_in_fit():
    probe = Probe(kso.Adam(0.1))
    probe.table.value.register_hook(lambda gradient: gradient * (keras.ops.arange(5) > 2)[:, None])
    assert_close(probe.step([1, 3, 3], [1, 1, 1]), [1, 1, 1, 0.9, 1])
    assert "a hook on it" in lines(probe.optimizer)[0].reason


def test_two_tables_do_not_share_a_gradients_memory():
    variables, optimizer = [table(np.zeros((5, 1))), table(np.zeros((5, 1)))], kso.SGD(1.0)
    optimizer.build(variables)
    first, second = (embedding(IDS[0], variable.value) for variable in variables)
    optimizer.scale_loss(((first + second) * keras.ops.ones((2, 1))).sum()).backward()
    for variable in variables:
        variable.value.grad /= 2
    optimizer.apply([variable.value.grad for variable in variables])
    for variable in variables:
        assert_close(variable, [0, -0.5, 0, -0.5, 0])


@pytest.mark.parametrize(
    ("clip", "option"),
    [
        (torch.nn.utils.clip_grad_norm_, "global_clipnorm"),
        (torch.nn.utils.clip_grad_value_, "clipvalue"),
    ],
    ids=["norm", "value"],
)
def test_the_way_out_of_torchs_own_clipping(clip, option, watched):
    parameter, optimizer = watched
    plain = parameter.detach().clone().requires_grad_()
    lookup(plain).backward()
    clip([plain], 3.0)
    setattr(optimizer, option, 3.0)
    optimizer.scale_loss(lookup(parameter)).backward()
    optimizer.apply([parameter.grad])
    assert_close(parameter, array(plain - plain.grad))
    assert lines(optimizer)[0].update == "rows"


def test_sparse_gradients_from_any_source(path):
    variable, optimizer = table(), kso.Adagrad(0.1, 0.0)
    repeats = torch.sparse_coo_tensor([[1, 1]], [[3.0], [4.0]], (5, 1), check_invariants=True)
    optimizer.apply([repeats], [variable])
    assert lines(optimizer)[0].update == "rows"
    optimizer.apply([torch.eye(5)[:, 2:3].to_sparse()])  # sparse in both axes
    assert_close(variable, [1, 0.9, 0.9, 1, 1])


def test_autograd_sees_the_kernels_write(watched, force):
    force("fused")
    parameter, optimizer = watched
    stale = (parameter * parameter).sum()
    optimizer.apply([kso.RowGradient([1], [[1.0, 1.0]])])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_strided_tensors(force):
    force("fused")
    variables, optimizer = [table(np.ones((3, 2))), table(np.ones((3, 2)))], kso.SGD(1.0)
    variables[0].value.data = torch.ones(2, 3).T
    gradient = kso.RowGradient(torch.arange(4)[::2], torch.tensor([[1.0, 3.0], [2.0, 4.0]]).T)
    optimizer.apply([gradient, gradient], variables)
    for variable in variables:
        assert_close(variable, [[0, -1], [1, 1], [-2, -3]])
    assert [line.path for line in lines(optimizer)] == ["native", "fused"]


def test_stateless_apply_leaves_its_inputs_alone(path):
    variables, optimizer = [table(), table(name="kernel")], kso.Adagrad(0.1, 0.0)
    optimizer.build(variables)
    state = [variable.value for variable in optimizer.variables]
    gradients = [kso.RowGradient([1], [[3.0]]), torch.ones(5, 1)]
    new, _ = optimizer.stateless_apply(state, gradients, [v.value for v in variables])
    assert_close(torch.cat(new), [1, 0.9, 1, 1, 1] + [0.9] * 5)
    assert_close(torch.cat([v.value for v in variables]), 1.0, 0)
    assert [array(value).max() for value in (state[0], *state[2:])] == [0, 0, 0]


def loop(model, optimizer, scale):
    x, y = bag_data()
    for start in range(0, 24, 4):
        loss = keras.losses.MeanSquaredError()(y[start : start + 4], model(x[start : start + 4]))
        model.zero_grad()
        scale(loss).backward()
        with torch.no_grad():
            optimizer.apply(
                [v.value.grad for v in model.trainable_weights], model.trainable_weights
            )


def test_custom_loops():
    model, reference, optimizer = bag_model(50_000), bag_model(50_000), kso.LazyAdam(0.1)
    reference.compile(kso.LazyAdam(0.1), "mse")
    loop(model, optimizer, optimizer.scale_loss)
    assert_same_weights(model, fit(reference, *bag_data()))
    assert lines(optimizer)[0].update == "rows"
    with pytest.warns(kso.DenseGradientWarning, match=r"scale_loss\(loss\)\.backward"):
        loop(model, optimizer, lambda loss: loss)
    assert_same_weights(model, fit(reference, *bag_data()))


def test_a_custom_train_step():
    class Custom(keras.Sequential):
        def train_step(self, data):
            self.zero_grad()
            loss = self.compute_loss(y=data[1], y_pred=self(data[0], training=True))
            self.optimizer.scale_loss(loss).backward()
            self.optimizer.apply([v.value.grad for v in self.trainable_weights])
            return {"loss": loss}

    model, reference = Custom([keras.Input((3,), dtype="int32"), *bag_model().layers]), bag_model()
    for each in (model, reference):
        each.compile(kso.LazyAdam(0.1), "mse")
    assert_same_weights(fit(model, *bag_data()), fit(reference, *bag_data()))
    assert lines(model.optimizer)[0].update == "rows"


@pytest.mark.parametrize("keeps_lookup_out", [False, True])
@pytest.mark.heavy
def test_torch_compile(keeps_lookup_out):
    torch.compiler.reset()
    model, reference = bag_model(50_000), bag_model(50_000)
    model.compile(kso.LazyAdam(0.1), "mse", jit_compile=True)
    reference.compile(kso.LazyAdam(0.1), "mse")
    # The same tracing and autograd as the default compiler, without a minute of C++.
    with torch.compiler.set_stance(force_backend="aot_eager"):
        if keeps_lookup_out:
            model.layers[0].call = torch.compiler.disable(model.layers[0].call)
            fit(model, *bag_data())
        else:
            with pytest.warns(kso.DenseGradientWarning, match="torch.compiler.disable"):
                fit(model, *bag_data())
    assert_same_weights(model, fit(reference, *bag_data()))
    assert lines(model.optimizer)[0].update == ("rows" if keeps_lookup_out else "dense")


@pytest.mark.skipif(sys.platform != "linux", reason="FBGEMM is built for Linux alone")
@pytest.mark.cpu
def test_rowwise_adagrad_equals_fbgemm(path):
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    random = np.random.default_rng(0)
    weights = random.uniform(-1, 1, (50, 12)).astype("float32")
    theirs = training.SplitTableBatchedEmbeddingBagsCodegen(
        [(50, 12, training.EmbeddingLocation.HOST, training.ComputeDevice.CPU)],
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.1,
        eps=0.0,  # its epsilon is outside the root
    )
    theirs.split_embedding_weights()[0].copy_(torch.from_numpy(weights))
    variable, optimizer = table(weights), kso.RowwiseAdagrad(0.1, 0.0, 0.0)
    for _ in range(3):
        ids = torch.from_numpy(random.integers(40, size=60))
        values = torch.from_numpy(random.normal(size=(60, 12)).astype("float32"))
        theirs(ids, torch.arange(61)).backward(values)
        optimizer.apply([kso.RowGradient(ids, values)], [variable])
    assert_close(variable, array(theirs.split_embedding_weights()[0]))
    state = theirs.split_optimizer_states()[0][0]
    assert_close(optimizer.state_of(variable)["accumulator"], array(state))


def test_a_table_defers_again_once_its_view_is_gone():
    model = attached()
    view = model.state_dict()
    steps([model], 2)
    assert lines(model.optimizer)[0].idle_rows == "stepped"
    del view
    steps([model], 2)
    assert lines(model.optimizer)[0].idle_rows == "deferred" and is_pending(model)
