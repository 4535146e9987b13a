"""Imports another commit's im2jax beside this one's, to time both in one run."""

import importlib
import pathlib
import re
import subprocess
import sys
import types

_NAME = "im2jax_baseline"


def load(commit: str, folder: pathlib.Path) -> types.ModuleType:
  def git(*arguments: str) -> str:
    root = pathlib.Path(__file__).parents[1]
    return subprocess.check_output(["git", *arguments], cwd=root, encoding="utf-8")

  for name in git("ls-tree", "-r", "--name-only", commit, "im2jax").splitlines():
    path = folder / name.replace("im2jax", _NAME, 1)
    path.parent.mkdir(parents=True, exist_ok=True)
    source = git("show", f"{commit}:{name}")
    path.write_text(re.sub(r"(?m)^from im2jax\b", f"from {_NAME}", source), "utf-8")
  sys.path.append(str(folder))
  return importlib.import_module(_NAME)
