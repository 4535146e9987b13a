"""Where in a user's program an equation comes from.

`infos` are the equation's source information, followed by that of its callers.
"""

import contextlib
import functools
import inspect
import operator
import os
import pathlib
import site
import sysconfig
from typing import Any
import warnings

import jax
from jax.extend import source_info_util

_PACKAGE = str(pathlib.Path(__file__).parents[2])
_LIBRARY_FOLDERS = tuple(
  os.path.join(folder, "")
  for folder in (_PACKAGE, *jax.__path__, sysconfig.get_path("stdlib"), *site.getsitepackages())
)


def is_library(file: str) -> bool:
  return file.startswith(_LIBRARY_FOLDERS)


def source_of(*infos: Any) -> str:
  """The innermost `file:line` of an equation outside installed libraries, if there is one."""
  # An equation's traceback ends where its trace began; those of its callers go on from there.
  tracebacks: list[Any] = [info.traceback for info in infos]
  frames = [frame for traceback in tracebacks if traceback for frame in traceback.frames]
  for skipped in (_LIBRARY_FOLDERS + ("<frozen",), _LIBRARY_FOLDERS[:2]):
    for frame in frames:
      if not frame.file_name.startswith(skipped):
        return f"{frame.file_name}:{frame.line_num}"
  return "an unknown line"


def joined(*infos: Any) -> Any:
  """One source information, for an equation that is taken out of the calls around it."""
  files = ([frame.file_name for frame in getattr(i.traceback, "frames", ())] for i in infos)
  own = next(
    (i for i, names in zip(infos, files, strict=True) if not all(map(is_library, names))), infos[0]
  )
  return own.replace(name_stack=functools.reduce(operator.add, (i.name_stack for i in infos[::-1])))


def at_line_of(eqn: Any) -> contextlib.AbstractContextManager[Any]:
  """Gives what is traced in this block the line of `eqn`, if that is not None."""
  return source_info_util.user_context(eqn and eqn.source_info.traceback)


def name_of(*infos: Any) -> str:
  """The name scopes around an equation, without the names of transforms such as `jvp`."""
  entries = (entry for info in reversed(infos) for entry in info.name_stack.stack)
  return "/".join(entry.name for entry in entries if type(entry).__name__ == "Scope")


def is_under(transform: str, *infos: Any) -> bool:
  """Whether an equation was traced under a transform such as `"vmap"`."""
  entries = (entry for info in infos for entry in info.name_stack.stack)
  return any(entry.name == transform and type(entry).__name__ != "Scope" for entry in entries)


def warn(message: str, category: type[Warning]) -> None:
  """Warns, in the name of the innermost caller that is neither JAX nor im2jax."""
  files = (frame.filename for frame in inspect.stack(0))
  skipped = (*_LIBRARY_FOLDERS[:2], contextlib.__file__)
  level = next((i for i, name in enumerate(files) if not name.startswith(skipped)), 0)
  warnings.warn(message, category, stacklevel=level + 1)
