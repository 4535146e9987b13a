"""Replaces a stored choice whose schedule has been withdrawn by the next fastest that was timed."""

import ast
from collections.abc import Iterator, Mapping
import re
from typing import Any

# The first two do not exist in this release, and oneDNN may be stored for a depthwise layer.
_WITHDRAWN = ("banded sums", "real parts", "onednn")
_IRREGULAR_NAMES = {"gathered taps": "gathered", "narrow": "bfloat16", "one dnn": "onednn"}


def choices(entry: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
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
