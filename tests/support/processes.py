"""Runs Python in a process of its own."""

import os
import pathlib
import subprocess
import sys


def start_python(code, *arguments, **environment):
  return subprocess.Popen(
    [sys.executable, "-c", code, *map(str, arguments)],
    cwd=pathlib.Path(__file__).parents[2],
    env=os.environ | environment,
    stdout=subprocess.PIPE,
    stderr=subprocess.PIPE,
    text=True,
  )


def finish(process):
  """What a process printed to its output and to its errors. It must succeed."""
  output, errors = process.communicate(timeout=300)
  assert process.returncode == 0, errors
  return output, errors
