"""Where in a user's program an equation comes from."""

from collections.abc import Sequence
import os
import pathlib
import site
import sysconfig
from typing import Any

import jax
from jax.extend import core, source_info_util

_PACKAGE = str(pathlib.Path(__file__).parents[2])
_LIBRARY_FOLDERS = tuple(
  os.path.join(folder, "")
  for folder in (_PACKAGE, *jax.__path__, sysconfig.get_path("stdlib"), *site.getsitepackages())
)


def source_of(eqn: core.JaxprEqn, callers: Sequence[core.JaxprEqn] = ()) -> str:
  """The innermost `file:line` of an equation outside installed libraries, if there is one."""
  # An equation's traceback ends where its trace began; those of its callers go on from there.
  infos = [*(e.source_info for e in (eqn, *callers)), source_info_util.current()]
  tracebacks: list[Any] = [info.traceback for info in infos]
  frames = [frame for traceback in tracebacks if traceback for frame in traceback.frames]
  for skipped in (_LIBRARY_FOLDERS + ("<frozen",), _LIBRARY_FOLDERS[:2]):
    for frame in frames:
      if not frame.file_name.startswith(skipped):
        return f"{frame.file_name}:{frame.line_num}"
  return "an unknown line"


def name_of(eqn: core.JaxprEqn, callers: Sequence[core.JaxprEqn] = ()) -> str:
  """The name scopes around an equation, without the names of transforms such as `jvp`."""
  entries = (entry for e in (*reversed(callers), eqn) for entry in e.source_info.name_stack.stack)
  return "/".join(entry.name for entry in entries if type(entry).__name__ == "Scope")
