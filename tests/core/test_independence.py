"""The core stands without any framework."""

import ast

import pytest

from helpers import ROOT, finish, start_python


@pytest.mark.only("torch")
def test_the_core_imports_no_framework():
    for file in (ROOT / "keras_sparse_opt").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (
                    [node.module]
                    if isinstance(node, ast.ImportFrom)
                    else [a.name for a in node.names]
                )
                assert not {name.split(".")[0] for name in names} & {"tensorflow", "jax", "torch"}


@pytest.mark.only("torch")
def test_a_backend_with_no_package_of_ours_takes_the_portable_path():
    script = """if True:
        import keras, keras_sparse_opt as kso
        table, optimizer = keras.Variable([1.0, 1.0], name="embeddings"), kso.Adagrad(0.5, 0.0)
        optimizer.apply([kso.RowGradient([1, 1], [3.0, 4.0])], [table])
        print(table.numpy(), optimizer.summary(lambda text: None)[0].path)
    """
    assert "[1.  0.5] portable" in finish(start_python("-c", script, KERAS_BACKEND="numpy"))
