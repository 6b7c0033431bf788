"""On torch a pooled gradient waits inside a sparse tensor, which must behave like any other."""

import copy
import pickle

import keras
import pytest
import torch
from keras import ops

import keras_sparse_opt as kso
from helpers import KERAS_VERSION, array, assert_close
from keras_sparse_opt_torch.capture import pooled_gradient

IDS, FACTORS = ops.array([[1, 1, 3], [2, 9, 1]]).long(), ops.array([[1.0], [10.0]])
GRADIENT = ops.array([[0.0], [12], [10], [1]])

# With no id left out, the host's look-up is torch's own op, and has another autograd node.
either_node = pytest.mark.parametrize(
    ("ids", "gradient"),
    [(IDS, GRADIENT), (IDS % 9, GRADIENT + ops.array([[10.0], [0], [0], [0]]))],
    ids=["an id outside", "all inside"],
)


@pytest.fixture
def bag():
    layer, optimizer = kso.layers.EmbeddingBag(4, 1, "sum", weights=torch.zeros(4, 1)), kso.SGD(1.0)
    optimizer.build(layer.weights)
    return layer, layer.embeddings.value, optimizer


def loss_of(layer, ids):
    return (layer(ids) * FACTORS).sum()


USES = {
    "nothing": (lambda table: None, 1),
    "scaled in place": (lambda table: table.grad.mul_(3), 3),
    "its values scaled": (lambda table: table.grad._values().mul_(3), 3),
    "in a list": (lambda table: torch._foreach_mul_([table.grad], 3), 3),
    "zeroed": (lambda table: table.grad.zero_(), 0),
    "copied": (lambda table: setattr(table, "grad", copy.deepcopy(table.grad)), 1),
    "pickled": (lambda table: setattr(table, "grad", pickle.loads(pickle.dumps(table.grad))), 1),
}


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("use", USES)
@either_node
def test_any_use_sees_the_rows_and_is_seen_by_the_step(bag, use, ids, gradient):
    layer, table, optimizer = bag
    ids = ids.clone()
    optimizer.scale_loss(loss_of(layer, ids)).backward()
    ids.zero_()
    assert pooled_gradient.rows_of(table.grad, table.shape).pooling
    USES[use][0](table)
    optimizer.apply([table.grad])
    assert_close(table, -USES[use][1] * array(gradient))
    assert table.grad.is_sparse and type(table.grad) is torch.Tensor
    assert_close(table.grad.to_dense(), -array(table))


@pytest.mark.parametrize("watched", ["both", "first", "second"])
@either_node
def test_two_backward_passes_add_up(bag, watched, ids, gradient):
    layer, table, optimizer = bag
    for turn in ("first", "second"):
        loss = loss_of(layer, ids)
        (optimizer.scale_loss(loss) if watched in (turn, "both") else loss).backward()
    optimizer.apply([table.grad])
    assert_close(table, -2 * array(gradient))
    table.grad = None
    assert not table._backward_hooks and not table._post_accumulate_grad_hooks


@either_node
def test_autograd_grad_and_a_graph_that_is_kept(bag, ids, gradient):
    layer, table, optimizer = bag
    loss = loss_of(layer, ids)
    (pooled,) = torch.autograd.grad(optimizer.scale_loss(loss), [table], retain_graph=True)
    assert table.grad is None and pooled_gradient.rows_of(pooled, table.shape)
    assert_close(torch.autograd.grad(loss, [table])[0], array(gradient))
    assert_close(pooled.to_dense(), array(gradient))
    with pytest.raises(NotImplementedError, match=r"create_graph|derivative"):
        (first,) = torch.autograd.grad(loss_of(layer, ids) ** 2, [table], create_graph=True)
        first.sum().backward()


@either_node
def test_ids_that_change_before_the_backward_pass_are_refused(bag, ids, gradient):
    layer, _, optimizer = bag
    loss = loss_of(layer, ids := ids.clone())
    ids.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        optimizer.scale_loss(loss).backward()


def test_a_users_own_embedding_bag_is_not_taken_for_ours(bag):
    _, table, optimizer = bag
    means = torch.nn.functional.embedding_bag(IDS % 9, table, mode="mean")
    optimizer.scale_loss((3 * means * FACTORS).sum()).backward()
    optimizer.apply([table.grad])
    assert_close(table, [-10, -12, -10, -1])


@pytest.mark.parametrize("where", ["rows", "rows, in place", "node"])
def test_a_hook_between_a_mean_and_its_look_up(where, always_pooled):
    variable, optimizer = keras.Variable("zeros", (4, 1), name="embeddings"), kso.SGD(1.0)
    optimizer.build([variable])
    rows, factors = keras.ops.take(variable, IDS[:1], axis=0), ops.array([[3.0], [6], [30]])
    mean = rows.mean(dim=1)
    if where == "node":
        mean.grad_fn.register_hook(lambda results, _: (results[0] * factors,))
    else:
        rows.register_hook(lambda g: g.mul_(factors) if "place" in where else g * factors)
    optimizer.scale_loss(mean.sum()).backward()
    optimizer.apply([variable.value.grad])
    assert_close(variable, [0, -3, 0, -10])


@pytest.mark.filterwarnings("ignore")
def test_a_trace_holds_for_other_ids(bag):
    layer, table, _ = bag
    table.data.copy_(GRADIENT)
    assert_close(torch.jit.trace(layer, IDS % 4, check_trace=False)(IDS), [25, 22])


@pytest.mark.skipif(KERAS_VERSION < (3, 16), reason="Keras can't fill a tensor on the meta device")
def test_no_pass_waits_for_an_accelerator():
    """A meta tensor has no values, so reading one on the host raises."""
    with keras.device("meta"):
        layer = kso.layers.EmbeddingBag(100_000, 8, embeddings_initializer="ones", mask_zero=True)
        layer.build()
        optimizer = kso.LazyAdam(clipnorm=1.0)
        optimizer.build(layer.weights)
        weights = torch.ones(2, 3, device="meta")
        optimizer.scale_loss(layer(IDS.to("meta"), weights).sum()).backward()
        optimizer.apply([layer.embeddings.value.grad])
    assert optimizer.summary(str)[0][1:3] == ("rows", "native")


@pytest.mark.parametrize("path", ["native", "fused"], indirect=True)
def test_a_table_that_changes_before_the_backward_pass_raises(path):
    layer, optimizer = kso.layers.EmbeddingBag(7, 4, "sum", mask_zero=True), kso.SGD()
    weights = torch.ones(2, 3, requires_grad=True)
    total = layer(torch.tensor([[1, 2, 0], [3, 3, 4]]), weights).sum()
    total.backward(retain_graph=True)
    optimizer.apply([layer.embeddings.value.grad], [layer.embeddings])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_forward_mode_under_torch_func():
    layer, ids = kso.layers.EmbeddingBag(7, 4, "sum"), torch.tensor([[1, 2, -1], [3, 3, 4]])
    weights = torch.rand(2, 3)
    sums, tangent = torch.func.jvp(lambda own: layer(ids, own), (weights,), (2 * weights,))
    torch.testing.assert_close(tangent, 2 * sums)
