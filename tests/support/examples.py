"""Runs the Python examples of a page of the docs."""

import re

import keras

from helpers import BACKEND, DEVICE, finish, start_python

# A first line such as "# jax" limits an example to that backend. "# jax, a script" runs it in a
# process of its own. The other examples of a page share their names.
EXAMPLE = re.compile(
    r"^```python\n((?:# (jax|torch|tensorflow)(, a script)?\b)?.*?)^```", re.M | re.S
)
_TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


def examples_of(page, scripts=False):
    """Those for this backend: either the scripts, or the others."""
    found = EXAMPLE.findall(page.read_text()) if page.exists() else []
    if scripts and DEVICE == "gpu":  # those start several devices of their own
        return []
    return [
        code
        for code, own, is_script in found
        if own in ("", BACKEND) and bool(is_script) == scripts
    ]


def run_examples(page):
    keras.utils.set_random_seed(0)
    names = {"__name__": "example"}
    for code in examples_of(page):
        exec(compile(code, page.name, "exec"), names)


def run_scripts(page, folder):
    for code in examples_of(page, scripts=True):
        (file := folder / "train.py").write_text(code)
        output = finish(start_python(*_TORCHRUN * (BACKEND == "torch"), file))
        assert re.search(r"embeddings +│ rows", output)
