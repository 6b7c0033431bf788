"""The one autograd node of a sampled softmax, against torch's cross-entropy in float64."""

import keras
import pytest
import torch
from allocations import allocations
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad

import keras_sparse_opt as kso
from helpers import array, assert_close
from keras_sparse_opt_torch.softmax import sampled_losses


def operands(examples, negatives, seed=0, scale=1.0):
    torch.manual_seed(seed)
    shapes = (examples, 3), (examples + negatives, 3), (examples + negatives,)
    return [(scale * torch.randn(each, dtype=torch.float64)).requires_grad_() for each in shapes]


def cross_entropy(hidden, rows, offsets, left_out):
    """Each example is scored against all the rows, but for the other examples' labels."""
    count = len(hidden)
    is_hidden = torch.cat([~torch.eye(count, dtype=torch.bool), left_out], 1)
    scores = (hidden @ rows.T + offsets).masked_fill(is_hidden, -torch.inf)
    return torch.nn.functional.cross_entropy(scores, torch.arange(count), reduction="none")


@given(
    sizes=st.tuples(st.integers(1, 5), st.integers(1, 6)),
    seed=st.integers(0, 99),
    scale=st.sampled_from([1e-9, 1.0, 30.0]),
    share_left_out=st.sampled_from([0.0, 0.5, 1.0]),
)
def test_losses_and_gradients(sizes, seed, scale, share_left_out):
    inputs, left_out = operands(*sizes, seed, scale), torch.rand(sizes) < share_left_out
    weights = torch.randn(sizes[0], dtype=torch.float64)
    results = [
        (losses := function(*inputs, left_out), *torch.autograd.grad(losses, inputs, weights))
        for function in (sampled_losses, cross_entropy)
    ]
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("scale", [1e-17, 1.0], ids=["chances that tie", "others"])
def test_second_derivatives(scale):
    inputs, left_out = operands(3, 4, scale=scale), torch.eye(3, 4, dtype=torch.bool)

    def second(function):
        first = torch.autograd.grad(function(*inputs, left_out).sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum((each**2).sum() for each in first), inputs)

    torch.testing.assert_close(second(sampled_losses), second(cross_entropy))


def test_negatives_that_are_all_ruled_out_by_their_bias():
    hidden, rows, offsets = operands(2, 3)
    losses = sampled_losses(hidden, rows, offsets + torch.tensor([0, 0, *[-torch.inf] * 3]), None)
    assert not any(map(torch.any, (losses, *torch.autograd.grad(losses.sum(), [hidden, rows]))))


def losses_of(hidden, size=11, negatives=8):
    """The same table and the same draws at each call."""
    keras.utils.set_random_seed(0)
    head = kso.layers.SampledSoftmax(size, negatives, seed=1)
    return head(hidden, keras.ops.arange(len(hidden)), training=True)


def test_forward_derivatives_and_autocast_take_plain_ops():
    hidden = keras.random.normal((4, 3), seed=0).requires_grad_()
    (expected := losses_of(hidden)).sum().backward()
    with forward_ad.dual_level():
        dual = losses_of(forward_ad.make_dual(hidden, torch.ones_like(hidden)))
        assert_close(forward_ad.unpack_dual(dual).tangent, array(hidden.grad.sum(1)))
    with torch.autocast(hidden.device.type, torch.bfloat16):
        rounded = losses_of(hidden)
    assert_close(rounded, array(expected), 0.02)
    assert_close(torch.autograd.grad(rounded.sum(), hidden)[0], array(hidden.grad), 0.02)


@pytest.mark.cpu
def test_a_step_makes_the_matrix_of_scores_twice_at_most():
    hidden = torch.ones(256, 2, requires_grad=True)
    sizes = allocations(lambda: losses_of(hidden, 300, 512).sum().backward())
    assert 0 < sum(size >= 4 * 256 * 512 for size in sizes) <= 2
