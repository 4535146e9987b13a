"""Runs the Python blocks of a Markdown page."""

import doctest
import re
import textwrap
import unittest

from tests.support.frameworks import import_nnx

_BLOCK = re.compile(r"^[ \t]*```python[ \t]*\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)


def run_doctest(text: str, namespace: dict, filename: str, line: int) -> None:
  test = doctest.DocTestParser().get_doctest(text, {}, filename, filename, line)
  test.globs = namespace  # The parser would keep a copy.
  runner = doctest.DocTestRunner(
    verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
  )
  report = []
  if runner.run(test, out=report.append, clear_globs=False).failed:
    raise AssertionError("".join(report))


def run_page(text: str, filename: str, with_torch: bool = False) -> dict:
  """Runs them in order, in one namespace. Only the conformance tests have PyTorch."""
  namespace = {"__name__": "__main__"}
  for match in _BLOCK.finditer(text):
    code, line = textwrap.dedent(match[1]), text.count("\n", 0, match.start(1))
    if "import torch" in code and not with_torch:
      continue
    if "nnx" in code or "qwix" in code:
      try:
        import_nnx()
      except unittest.SkipTest:
        continue
    if re.search(r"^>>> ", code, re.MULTILINE):
      run_doctest(code, namespace, filename, line)
    else:
      exec(compile("\n" * line + code, filename, "exec"), namespace)
  return namespace
