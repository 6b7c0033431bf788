"""Keras's private members are reached through one adapter, and the docs list them."""

import ast

import keras
import pytest

from helpers import ROOT

pytestmark = pytest.mark.only("torch")

ADAPTER = ROOT / "keras_sparse_opt" / "core" / "keras_internals.py"


def private_uses(file):
    """The private members of Keras's optimizers and variables that a source file names."""
    optimizer, variable = keras.optimizers.Adam(use_ema=True), keras.Variable(1.0)
    optimizer.build([variable])
    members = {*dir(optimizer), *dir(variable), "_optimizer_map", "_var_to_optimizer_idx"}
    private = {name for name in members if name[0] == "_" and name[1] != "_"}
    found = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("keras.src"):
            found.add("keras.src")
        elif isinstance(node, ast.Attribute | ast.Constant):
            found |= {getattr(node, "attr", None) or node.value} & private
    return found


def test_no_other_module_uses_one():
    files = [*(ROOT / "keras_sparse_opt").rglob("*.py"), *(ROOT / "backends").rglob("*.py")]
    assert {file: uses for file in files if (uses := private_uses(file))}.keys() == {ADAPTER}


def test_the_docs_list_each():
    text = (ROOT / "docs" / "private-apis.md").read_text()
    assert [name for name in private_uses(ADAPTER) if f"`{name}" not in text] == []
