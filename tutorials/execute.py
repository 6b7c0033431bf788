"""Executes the notebooks: all on JAX, and the first on every backend.

With `--store`, it keeps their output from JAX instead. Names on the command line choose notebooks.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).parent


def execute(path: Path, backend: str) -> nbformat.NotebookNode:
    # The kernel's command is a bare `python`, which must be this one.
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": search, "KERAS_BACKEND": backend}
    notebook, start = nbformat.read(path, 4), time.monotonic()
    client = NotebookClient(notebook, record_timing=False, resources={"metadata": {"path": FOLDER}})
    client.execute(env=environment)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    if not any("image/png" in output.get("data", ()) for output in outputs):
        sys.exit(f"Expected a plot in {path.name}. Received: none.")
    print(f"{path.name} on {backend}: {time.monotonic() - start:.0f} s", flush=True)
    return notebook


def store(notebook: nbformat.NotebookNode, path: Path) -> None:
    for cell in notebook.cells:
        if cell.cell_type == "code":  # the frameworks' logs name this machine's files
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(FOLDER.glob("*.ipynb")))
    parser.add_argument("--store", action="store_true")
    parser.add_argument("--backend", default="jax")
    arguments = parser.parse_args()
    for path in arguments.notebooks:
        notebook = execute(path, arguments.backend)
        if arguments.store:
            store(notebook, path)
        elif path.name.startswith("01"):
            for backend in sorted({"jax", "tensorflow", "torch"} - {arguments.backend}):
                execute(path, backend)
