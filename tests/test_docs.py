"""Runs every Python example in the README, the docs and the docstrings."""

import doctest
import importlib
import inspect
import pkgutil
import re

import keras
import pytest

import keras_sparse_opt as kso
from helpers import BACKEND, DEVICE, ROOT, finish, start_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = [m.name for m in pkgutil.walk_packages(kso.__path__, "keras_sparse_opt.")]
MODULES = [name for name in MODULES if ".gpu." not in name]  # those need Triton

# A first line such as "# jax" limits an example to that backend. "# jax, a script" runs it in a
# process of its own. The other examples of a page share their names.
_EXAMPLE = re.compile(
    r"^```python\n((?:# (jax|torch|tensorflow)(, a script)?\b)?.*?)^```", re.M | re.S
)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_a_pages_examples_run(page, tmp_path, monkeypatch, policy):
    monkeypatch.chdir(tmp_path)
    names, examples = {"__name__": "example"}, _EXAMPLE.findall(page.read_text())
    assert examples
    for code, backend, is_script in examples:
        if backend not in ("", BACKEND):
            continue
        if is_script and DEVICE == "gpu":  # those start several devices of their own
            continue
        if is_script:
            (tmp_path / "train.py").write_text(code)
            launcher = [
                "-m",
                "torch.distributed.run",
                "--standalone",
                "--local-addr=127.0.0.1",
                "--nproc-per-node=2",
            ]
            output = finish(start_python(*launcher * (BACKEND == "torch"), "train.py"))
            assert re.search(r"embeddings +│ rows", output)
        else:
            exec(compile(code, page.name, "exec"), names)


def test_the_docstrings_examples_give_what_they_say():
    results = [
        doctest.testmod(importlib.import_module(name), extraglobs={"keras": keras, "kso": kso})
        for name in MODULES
    ]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 80


@pytest.mark.only("torch")
def test_the_docs_name_everything_public():
    text = (ROOT / "docs" / "optimizers.md").read_text()
    for name in kso.ops.__all__:
        parameters = inspect.signature(getattr(kso.ops, name)).parameters.values()
        plain = [p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters]
        assert f"{name}({', '.join(plain)})" in text
    everything = "".join(page.read_text() for page in PAGES)
    assert [name for name in kso.__all__ if not re.search(rf"\b{name}\b", everything)] == []


@pytest.mark.only("torch")
def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
