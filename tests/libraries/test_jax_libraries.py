"""NNX and Orbax, which reach a model's variables in their own ways."""

import keras
import pytest

from helpers import assert_same_weights, finish, start_python
from twins import attached, is_pending, steps, twins

pytestmark = pytest.mark.only("jax")


def test_an_orbax_checkpoint_resumes_as_in_stock_keras(tmp_path):
    import orbax.checkpoint as orbax

    def flat(model):
        return keras.tree.flatten(model.get_state_tree("numpy_array"))

    ours, theirs = pair = twins()
    steps(pair, 4)
    assert is_pending(ours)
    orbax.PyTreeCheckpointer().save(tmp_path / "state", flat(ours))
    steps([new := attached()], 2, 7)
    values = orbax.PyTreeCheckpointer().restore(tmp_path / "state")
    new.set_state_tree(keras.tree.pack_sequence_as(new.get_state_tree(), values))
    steps([new, theirs], 4, 4)
    assert_same_weights(new, theirs)


def test_with_nnx_it_is_right_and_gives_the_true_reason():
    script = """if True:
        from helpers import assert_same_weights, fit, lines
        from twins import X, Y, twins
        ours, theirs = twins()
        assert_same_weights(fit(ours, X, Y), fit(theirs, X, Y))
        print(lines(ours.optimizer)[0])
    """
    output = finish(start_python("-c", script, KERAS_NNX_ENABLED="true"))
    assert "with NNX enabled" in output and "idle_rows='stepped'" in output
