"""Gives a test an empty store of its own."""

import contextlib
import os
import pathlib
import tempfile
from unittest import mock


@contextlib.contextmanager
def empty_store():
  with (
    tempfile.TemporaryDirectory() as folder,
    mock.patch.dict(os.environ, IM2JAX_CACHE_DIR=folder),
  ):
    yield pathlib.Path(folder)
