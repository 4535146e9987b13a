"""Executes the notebooks in this interpreter's environment, and fails on the first error."""

import argparse
import pathlib
import time

from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
import nbclient
import nbformat

FOLDER = pathlib.Path(__file__).resolve().parent


def execute(path: pathlib.Path, save_to: pathlib.Path | None) -> None:
  notebook = nbformat.read(path, as_version=4)
  # Colab starts its kernel with NumPy loaded.
  notebook.cells.insert(0, nbformat.v4.new_code_cell("import numpy"))
  # With no folders to search, "python3" is this interpreter, whatever kernels are registered.
  manager = AsyncKernelManager(
    kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[])
  )
  client = nbclient.NotebookClient(
    notebook, km=manager, timeout=600, resources={"metadata": {"path": str(path.parent)}}
  )
  try:
    client.execute(cleanup_kc=True)
  finally:
    del notebook.cells[0]
    if save_to is not None:
      nbformat.write(notebook, save_to / path.name)


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("notebooks", nargs="*", type=pathlib.Path, help="default: all of them")
  parser.add_argument("--save_to", type=pathlib.Path, help="a folder for the executed copies")
  args = parser.parse_args()
  paths = [path.resolve() for path in args.notebooks] or sorted(FOLDER.glob("*.ipynb"))
  if not paths:
    parser.error(f"there are no notebooks in {FOLDER}")
  if args.save_to is not None:
    if args.save_to.resolve() in {path.parent for path in paths}:
      parser.error("--save_to would overwrite the notebooks; give another folder")
    args.save_to.mkdir(parents=True, exist_ok=True)
  for path in paths:
    start = time.perf_counter()
    execute(path, args.save_to)
    print(f"{path.name}: passed in {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
  main()
