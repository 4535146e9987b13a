"""Keeps each tuned choice in a JSON file of its own, so that writers need no lock."""

import ast
from collections.abc import Callable, Iterator, Mapping
import hashlib
import json
import math
import os
import pathlib
import re
from typing import Any
import uuid
import warnings

import platformdirs

from im2jax._src.planning import formats
from im2jax._src.planning.plan import Schedule
from im2jax._src.planning.tuning.task import Outcome

VERSION = 1

# The first two do not exist in this release, and oneDNN may be stored for a depthwise layer.
_WITHDRAWN = ("banded sums", "real parts", "onednn")
_IRREGULAR_NAMES = {"gathered taps": "gathered", "narrow": "bfloat16", "one dnn": "onednn"}


def path_of(key: Mapping[str, Any], section: str = f"tuned-v{VERSION}") -> pathlib.Path:
  folder = os.environ.get("IM2JAX_CACHE_DIR") or platformdirs.user_cache_dir("im2jax")
  digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
  return pathlib.Path(os.path.expanduser(folder), section, f"{digest[:32]}.json")


def load(
  key: Mapping[str, Any], read: Callable[[Any], Schedule | None], unless: str | None = None
) -> Outcome | None:
  """The outcome stored under `key`, or None.

  `read` turns a stored choice into a schedule, or into None if that is not legal. An entry that has
  the field named by `unless` is ignored.
  """
  path = path_of(key)
  try:
    entry = json.loads(path.read_bytes())
    if (entry["version"], entry["key"]) != (VERSION, key):
      raise ValueError("it has another version or key than its name says")
    choices = ((read(choice), _time(time)) for choice, time in _migrated_choices(entry))
    schedule, milliseconds = next((pair for pair in choices if pair[0]), (None, None))
    baseline = entry["xla_milliseconds"]
    times = milliseconds, None if baseline is None else _time(baseline)
  except (FileNotFoundError, NotADirectoryError):
    return None
  except (OSError, ValueError, LookupError, TypeError, SyntaxError, RecursionError) as error:
    warnings.warn(f"im2jax: {path} is unreadable, and is ignored: {error!r}", stacklevel=1)
    return None
  if unless in entry:
    return None
  return Outcome(schedule, *times) if schedule else None


def save(
  key: Mapping[str, Any],
  kinds: formats.Kinds,
  outcome: Outcome,
  trials: Mapping[Schedule, float | str],
) -> None:
  """Stores an outcome. `trials` has each candidate's milliseconds, or why it was dropped."""
  entry = {
    "version": VERSION,
    "planner": "cost model",
    "counts_threads": True,
    "counts_layers": True,
    "key": key,
    "choice": formats.written_schedule(kinds, outcome.winner),
    "milliseconds": outcome.milliseconds,
    "xla_milliseconds": outcome.baseline_milliseconds,
    "trials": {repr(candidate): result for candidate, result in trials.items()},
  }
  path = path_of(key)
  try:
    write(path, entry)
  except OSError as error:
    warnings.warn(
      f"im2jax: cannot store measurements in {path.parent} ({error.strerror}), so the next process "
      "will repeat them. Set IM2JAX_CACHE_DIR to a folder that you can write to.",
      stacklevel=1,
    )


def write(path: pathlib.Path, entry: Mapping[str, Any]) -> None:
  """Writes an entry atomically, so that no reader sees half of it."""
  draft = path.with_suffix(f".{uuid.uuid4().hex}.draft")
  path.parent.mkdir(parents=True, exist_ok=True)
  try:
    draft.write_text(json.dumps(entry, indent=1) + "\n", "utf-8")
    draft.replace(path)
  finally:
    draft.unlink(missing_ok=True)


def _time(value: Any) -> float:
  if not 0 < value < math.inf:
    raise ValueError(f"{value} is not a time")
  return value


def _migrated_choices(entry: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
  """An entry's choice and its milliseconds, and then any that may stand in for it, best first."""
  yield entry["choice"], entry["milliseconds"]
  if _is_withdrawn(entry["choice"]):
    timed = [(ms, text) for text, ms in entry["trials"].items() if not isinstance(ms, str)]
    for milliseconds, text in sorted(timed):
      yield _as_data(ast.parse(text, mode="eval").body), milliseconds


def _is_withdrawn(choice: Any) -> bool:
  return isinstance(choice, dict) and (
    choice.get("name") in _WITHDRAWN or any(map(_is_withdrawn, choice.get("parts", ())))
  )


def _as_data(node: Any) -> Any:
  """Converts a schedule's parsed `repr`, its key in `trials`, to the form of a stored choice."""
  if isinstance(node, ast.Call):
    settings = {keyword.arg: _as_data(keyword.value) for keyword in node.keywords}
    words = re.sub(r"(?<=.)(?=[A-Z])", " ", ast.unparse(node.func)).lower()
    return {"name": _IRREGULAR_NAMES.get(words, words), **settings}
  if isinstance(node, ast.Tuple):
    return [_as_data(item) for item in node.elts]
  return ast.literal_eval(node)
