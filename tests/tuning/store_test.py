"""The store of `strategy="tuned"`: its format, and what happens when it is damaged."""

import concurrent.futures
import json
import os
from unittest import mock
import warnings

from absl.testing import absltest, parameterized
import platformdirs

from im2jax._src.convolution.candidates import candidates
from im2jax._src.convolution.schedules.tiles import Tiles
from im2jax._src.convolution.schedules.xla import Xla
from im2jax._src.plain_data import to_data
from im2jax._src.tuning import store
from im2jax._src.tuning.task import Outcome
from tests.support.cases import make_case
from tests.support.problems import problem_of
from tests.support.stores import empty_store

KEY, OUTCOME = {"problem": [1, 2]}, Outcome(Tiles(4096), 1.5, None)
CANDIDATES = [Xla(), Tiles(4096)]

# As the first release with a store wrote it. Every later one must read it.
VERSION_1_NAME = "tuned-v1/499a01a131731e4889222f5e38ca71d5.json"
VERSION_1 = """{
 "version": 1,
 "key": {
  "convolution": {
   "geometry": {
    "axes": [{"size": 64, "window": 4, "low": 2, "high": 2, "input_dilation": 2}],
    "batch": 2, "channels": 32, "features": 16, "groups": 1, "groups_split_batch": false,
    "layout": [[0, 2, 1], [2, 1, 0], [0, 2, 1]]
   },
   "numerics": {"operand": "float32", "column": "float32", "accumulator": "float32",
                "result": "float32", "precision": "DEFAULT"},
   "target": {"platform": "cpu"},
   "max_column_bytes": 1073741824
  },
  "device": "AMD EPYC (x86_64_v4)", "cores": 2, "jaxlib": "0.10.2"
 },
 "choice": {"name": "phases", "parts": [{"name": "xla"}, {"name": "xla"}]},
 "milliseconds": 0.02, "xla_milliseconds": 0.05, "trials": {}
}"""


class StoreTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = self.enter_context(empty_store())
    self.enter_context(warnings.catch_warnings(action="error"))

  def test_gives_back_what_was_saved(self):
    self.assertIsNone(store.load(KEY, CANDIDATES))
    store.save(KEY, OUTCOME, {Xla(): "dropped"})
    self.assertEqual(store.load(KEY, CANDIDATES), OUTCOME)
    self.assertIsNone(store.load({"problem": [1, 3]}, CANDIDATES))

  def test_reads_version_1(self):
    (self.folder / VERSION_1_NAME).parent.mkdir()
    (self.folder / VERSION_1_NAME).write_text(VERSION_1)
    problem = problem_of(make_case((64,), 4, channels=32, features=16, holes=2, padding=2))
    key = dict(
      convolution=to_data(problem), device="AMD EPYC (x86_64_v4)", cores=2, jaxlib="0.10.2"
    )
    outcome = store.load(key, list(candidates(problem)))
    self.assertEqual(outcome.winner.parts, (Xla(), Xla()))
    self.assertEqual((outcome.milliseconds, outcome.baseline_milliseconds), (0.02, 0.05))

  def test_a_choice_that_is_no_candidate_today_is_not_used(self):
    store.save(KEY, OUTCOME, {})
    self.assertIsNone(store.load(KEY, [Xla(), Tiles(2048)]))

  @parameterized.parameters("utf-8-sig", "utf-16")
  def test_reads_what_an_editor_saved(self, encoding):
    store.save(KEY, OUTCOME, {})
    path = store.path_of(KEY)
    path.write_text(path.read_text(), encoding, newline="\r\n")
    self.assertEqual(store.load(KEY, CANDIDATES), OUTCOME)

  @parameterized.parameters(
    b"", b'{"version": 1, "ke', b"\xff\x00\x01", b"[]", b"null", b"{}",
    (dict(version=2),), (dict(key={}),), (dict(milliseconds="fast"),), (dict(milliseconds=-1),),
    (dict(milliseconds=None),),
  )  # fmt: skip
  def test_a_damaged_entry_warns(self, damage):
    store.save(KEY, OUTCOME, {})
    path = store.path_of(KEY)
    if isinstance(damage, dict):
      damage = json.dumps(json.loads(path.read_text()) | damage).encode()
    path.write_bytes(damage)
    with self.assertWarnsRegex(UserWarning, f"{path.name} is unreadable"):
      self.assertIsNone(store.load(KEY, CANDIDATES))

  def test_a_folder_that_cannot_be_written_warns(self):
    (self.folder / "file").touch()
    os.environ["IM2JAX_CACHE_DIR"] = str(self.folder / "file" / "store")
    self.assertIsNone(store.load(KEY, CANDIDATES))
    with self.assertWarnsRegex(UserWarning, "cannot store.*IM2JAX_CACHE_DIR"):
      store.save(KEY, OUTCOME, {})

  def test_a_reader_never_sees_half_an_entry(self):
    store.save(KEY, OUTCOME, {})

    def write_and_read(i):
      store.save(KEY, OUTCOME, {Tiles(n): 1.0 for n in range(i)})
      return store.load(KEY, CANDIDATES)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
      self.assertEqual(set(pool.map(write_and_read, range(200))), {OUTCOME})
    self.assertEqual(list(self.folder.glob("*/*")), [store.path_of(KEY)])

  def test_the_default_folder_is_the_users_cache(self):
    with mock.patch.dict(os.environ, IM2JAX_CACHE_DIR=""):
      self.assertEqual(store.path_of(KEY).parents[1], platformdirs.user_cache_path("im2jax"))


if __name__ == "__main__":
  absltest.main()
