"""Runs every Python example in the README, the docs and the docstrings."""

import doctest
import importlib
import inspect
import pkgutil
import re

import keras
import pytest

import keras_sparse_opt as kso
from examples import examples_of, run_examples, run_scripts
from helpers import ROOT

pytestmark = pytest.mark.shared_out

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = [m.name for m in pkgutil.walk_packages(kso.__path__, "keras_sparse_opt.")]
MODULES = [name for name in MODULES if ".gpu." not in name]  # those need Triton


@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run(page, tmp_path, monkeypatch, policy, real_sizes):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@pytest.mark.heavy
def test_the_scripts_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for page in PAGES:
        run_scripts(page, tmp_path)


@pytest.mark.only("torch")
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


@pytest.mark.only("torch")
def test_the_files_that_the_docs_name_exist():
    files = [path.as_posix() for path in ROOT.glob("[!.]*/**/*.py")]
    for page in ("architecture.md", "private-apis.md"):
        names = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / page).read_text())
        assert len(names) > 20
        assert [name for name in names if not any(f.endswith(f"/{name}") for f in files)] == []
