"""The store of `strategy="tuned"`: its format, and what happens when it is damaged."""

import concurrent.futures
import functools
import json
import os
from unittest import mock
import warnings

from absl.testing import absltest, parameterized
import platformdirs

from im2jax._src.conv.planning import CATALOG
from im2jax._src.conv.schedules.tiles import Tiles
from im2jax._src.conv.schedules.xla import Xla
from im2jax._src.planning import formats
from im2jax._src.planning.tuning import store
from im2jax._src.planning.tuning.task import Outcome
from tests.support.stores import empty_store

KEY, OUTCOME = {"problem": [1, 2]}, Outcome(Tiles(4096), 1.5, None)
read = functools.partial(formats.read_schedule, CATALOG.kinds)


class StoreTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = self.enter_context(empty_store())
    self.enter_context(warnings.catch_warnings(action="error"))

  def test_gives_back_what_was_saved(self):
    self.assertIsNone(store.load(KEY, read))
    store.save(KEY, CATALOG.kinds, OUTCOME, {Xla(): "dropped"})
    self.assertEqual(store.load(KEY, read), OUTCOME)
    self.assertIsNone(store.load({"problem": [1, 3]}, read))

  def test_a_choice_that_cannot_be_read_is_not_used(self):
    store.save(KEY, CATALOG.kinds, OUTCOME, {})
    self.assertIsNone(store.load(KEY, lambda _: None))

  @parameterized.parameters("utf-8-sig", "utf-16")
  def test_reads_what_an_editor_saved(self, encoding):
    store.save(KEY, CATALOG.kinds, OUTCOME, {})
    path = store.path_of(KEY)
    path.write_text(path.read_text(), encoding, newline="\r\n")
    self.assertEqual(store.load(KEY, read), OUTCOME)

  @parameterized.parameters(
    b"", b'{"version": 1, "ke', b"\xff\x00\x01", b"[]", b"null", b"{}",
    (dict(version=2),), (dict(key={}),), (dict(milliseconds="fast"),), (dict(milliseconds=-1),),
    (dict(milliseconds=None),),
  )  # fmt: skip
  def test_a_damaged_entry_warns(self, damage):
    store.save(KEY, CATALOG.kinds, OUTCOME, {})
    path = store.path_of(KEY)
    if isinstance(damage, dict):
      damage = json.dumps(json.loads(path.read_text()) | damage).encode()
    path.write_bytes(damage)
    with self.assertWarnsRegex(UserWarning, f"{path.name} is unreadable"):
      self.assertIsNone(store.load(KEY, read))

  def test_a_folder_that_cannot_be_written_warns(self):
    (self.folder / "file").touch()
    os.environ["IM2JAX_CACHE_DIR"] = str(self.folder / "file" / "store")
    self.assertIsNone(store.load(KEY, read))
    with self.assertWarnsRegex(UserWarning, "cannot store.*IM2JAX_CACHE_DIR"):
      store.save(KEY, CATALOG.kinds, OUTCOME, {})

  def test_a_reader_never_sees_half_an_entry(self):
    store.save(KEY, CATALOG.kinds, OUTCOME, {})

    def write_and_read(i):
      store.save(KEY, CATALOG.kinds, OUTCOME, {Tiles(n): 1.0 for n in range(i)})
      return store.load(KEY, read)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
      self.assertEqual(set(pool.map(write_and_read, range(200))), {OUTCOME})
    self.assertEqual(list(self.folder.glob("*/*")), [store.path_of(KEY)])

  def test_the_default_folder_is_the_users_cache(self):
    with mock.patch.dict(os.environ, IM2JAX_CACHE_DIR=""):
      self.assertEqual(store.path_of(KEY).parents[1], platformdirs.user_cache_path("im2jax"))


if __name__ == "__main__":
  absltest.main()
