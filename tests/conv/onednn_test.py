"""`onednn=True`: right numbers where it runs, and other schedules wherever it could do harm."""

import dataclasses
import functools
import json
import pathlib
import subprocess
import tempfile
from unittest import mock
import warnings

from absl.testing import absltest, parameterized
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import im2jax
from im2jax._src import target
from im2jax._src.conv import onednn_check
from im2jax._src.conv.schedules.onednn import OneDnn, misfit
from im2jax._src.options import Options
from tests.support.cases import make_case, random_case
from tests.support.problems import assert_schedules_match, gradient_cases, problem_of
from tests.support.processes import finish, start_python
from tests.support.stores import empty_store

CASE = make_case((32, 32), 3, batch=4, channels=32, features=32, padding=1)
OPTIONS = dict(strategy="auto", onednn=True)
CALL = "__onednn$convolution"

RUN = """
import sys, warnings
import jax
import jax.numpy as jnp
import numpy as np
from tests.conv import onednn_test as test

warnings.simplefilter("error")
if sys.argv[1:]:
  jax.config.update("jax_compilation_cache_dir", sys.argv[1])
  jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
  x, w = test.CASE.operands()
  np.testing.assert_array_equal(test.CASE.ours(**test.OPTIONS)(x, w), test.CASE.expected(x, w))
else:
  for seed in range(12):
    test.assert_right(test.random_case(seed))
"""


def assert_right(case, dtype=np.float32, column=np.float32):
  problem = problem_of(case, dtype)
  numerics = dataclasses.replace(problem.numerics, column=np.dtype(column))
  problem = dataclasses.replace(problem, numerics=numerics, onednn=(np.dtype(column).name,))
  if not problem.is_empty and OneDnn().supports(problem):
    assert_schedules_match(case, problem, [OneDnn()])


def record(case=CASE, dtype=np.float32, **options):
  return im2jax.explain(case.lax(), **OPTIONS | options)(*case.operands(dtype))[0]


class OneDnnTest(parameterized.TestCase):
  @parameterized.parameters(range(700, 712))
  def test_values_gradients_and_reach_of_nans(self, seed):
    for case in (random_case(seed), *gradient_cases(random_case(seed))):
      assert_right(case)

  @parameterized.parameters(jnp.bfloat16, np.float16)
  def test_narrow_floats(self, dtype):
    assert_right(make_case((9, 7), 3, channels=20, groups=2, padding=1), dtype)

  @parameterized.parameters((1, 3, 8), (1, 1, 1), (3, 15, 6), (4, 4, 8), (5, 5, 5), (2, 12, 4))
  def test_nans_stay_in_their_windows_in_bfloat16_products(self, groups, channels, features):
    if not target.this_machine().multiplies_bfloat16:
      self.skipTest("This processor has no bfloat16 instructions.")
    case = make_case((9, 7), 3, channels=channels, features=features, groups=groups, padding=1)
    assert_right(case, jnp.bfloat16, jnp.bfloat16)

  def test_the_self_check_admits_bfloat16_where_the_processor_has_it(self):
    x, w = CASE.operands(jnp.bfloat16)
    text = jax.jit(CASE.ours(**OPTIONS)).lower(x, w).as_text()
    (call,) = (line for line in text.splitlines() if CALL in line)
    self.assertEqual("xbf16>" in call, target.this_machine().multiplies_bfloat16)

  def test_it_runs_also_inside_a_transposed_layer_and_in_gradients(self):
    up = make_case((32, 32), 4, batch=4, channels=32, features=32, holes=2, padding=2)
    for case in (CASE, up):
      x, w = case.operands()
      ours, theirs = (
        jax.jit(jax.grad(lambda x, f=f, w=w: (f(x, w) * 2).sum()))
        for f in (case.ours(**OPTIONS), case.lax())
      )
      self.assertIn(CALL, jax.jit(case.ours(**OPTIONS)).lower(x, w).as_text())
      self.assertIn(CALL, ours.lower(x).as_text())
      np.testing.assert_array_equal(case.ours(**OPTIONS)(x, w), case.expected(x, w))
      np.testing.assert_array_equal(ours(x), theirs(x))

  def test_it_is_opt_in_and_never_exported(self):
    operands = CASE.operands()
    self.assertNotIn(CALL, jax.jit(CASE.ours(strategy="auto")).lower(*operands).as_text())
    fn = jax.jit(CASE.ours(**OPTIONS))
    self.assertIn(CALL, fn.lower(*operands).as_text())
    exported = jax.export.export(fn)(*operands)
    np.testing.assert_array_equal(exported.call(*operands), CASE.expected(*operands))
    self.assertNotIn("onednn", str(im2jax.decompose(CASE.lax(), **OPTIONS)(*operands)))

  @parameterized.parameters(np.int8, np.int32, np.complex64)
  def test_explain_says_why_other_types_do_without(self, dtype):
    self.assertIn("not oneDNN, as it is used only for floats", record(dtype=dtype).reason)

  @parameterized.parameters(
    (dict(platform="cuda"), "only on CPUs"), (dict(devices=4), "cannot partition")
  )
  def test_other_targets_do_without(self, target, why):
    problem = problem_of(CASE, **target, **OPTIONS)
    self.assertEmpty(problem.onednn)
    self.assertIn(why, onednn_check.obstacle(problem.numerics, problem.target, Options(**OPTIONS)))

  @parameterized.parameters(
    (CASE.with_batch(2**13), "too large for its 32-bit offsets"),
    (CASE.with_batch(jax.export.symbolic_shape("n")[0]), "sizes that are known"),
    (make_case((438,), 40, groups=8, channels=1, features=1, stride=2), "can deadlock"),
    (make_case((4, 4), 3, holes=2), "without input dilation"),
    (make_case((4, 4), 3, padding=99, stride=50), "would exceed max_column_bytes"),
  )
  def test_sizes_that_it_cannot_take(self, case, why):
    problem = problem_of(case, max_column_bytes=2**16, **OPTIONS)
    self.assertIn(why, misfit(problem))
    self.assertFalse(OneDnn().supports(problem))

  @parameterized.parameters("im2col", "full")
  def test_the_pure_strategies_refuse_it(self, strategy):
    with self.assertRaisesRegex(ValueError, 'onednn=True cannot apply. Pass strategy="auto"'):
      im2jax.conv(*CASE.operands(), strategy=strategy, onednn=True)

  @pytest.mark.slow
  def test_held_to_avx2(self):
    finish(start_python(RUN, ONEDNN_MAX_CPU_ISA="AVX2"))

  @pytest.mark.slow
  def test_a_second_process_survives_the_persistent_cache(self):
    folder = self.enter_context(tempfile.TemporaryDirectory())
    code = RUN.replace(
      "warnings.simple", f"import os; os.environ['IM2JAX_CACHE_DIR'] = {folder!r}\nwarnings.simple"
    )
    for _ in range(2):
      finish(start_python(code, pathlib.Path(folder, "jax")))


class SelfCheckTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = self.enter_context(empty_store())
    self.child = self.enter_context(mock.patch.object(subprocess, "run"))

  def ends(self, code, output):
    self.child.return_value = subprocess.CompletedProcess([], code, output)

  def test_a_crash_gives_one_warning_and_is_remembered(self):
    self.ends(-11, b"started\n")
    with warnings.catch_warnings(record=True, action="always") as caught:
      reasons = [record().reason for _ in range(2)]
    self.assertEqual(
      [str(w.message)[:36] for w in caught], ["im2jax: oneDNN failed its self-check"]
    )
    self.assertIn("failed its self-check", reasons[1])
    (path,) = self.folder.glob("onednn-v2/*.json")
    self.assertIs(json.loads(path.read_text())["passed"], False)

  def test_a_later_process_reads_the_answer(self):
    self.ends(0, b"started\npassed\n")
    for _ in range(2):
      with mock.patch.object(onednn_check, "_answers", {}):
        self.assertEqual(record().schedule, "onednn")
    self.child.assert_called_once()

  @parameterized.parameters((-9, b"started\n"), (1, b""))
  def test_a_failure_that_is_not_onednns_is_not_remembered(self, code, output):
    self.ends(code, output)
    with self.assertWarnsRegex(UserWarning, "self-check did not start, timed out or was killed"):
      record()
    self.assertEmpty([*self.folder.iterdir()])

  @parameterized.parameters((None,), ("",))
  def test_an_embedded_python_warns_and_does_without(self, executable):
    self.enter_context(mock.patch("sys.executable", executable))
    with self.assertWarnsRegex(UserWarning, "sys.executable is not set"):
      self.assertNotEqual(record().schedule, "onednn")
    self.child.assert_not_called()
    self.assertEmpty([*self.folder.iterdir()])

  def test_a_jaxlib_without_it_is_not_said_to_have_failed(self):
    error = b"UNIMPLEMENTED: Custom call target __onednn$convolution is not supported"
    self.child.return_value = subprocess.CompletedProcess([], 1, b"started\n", error)
    for _ in range(2):
      with (
        mock.patch.object(onednn_check, "_answers", {}),
        self.assertWarnsRegex(UserWarning, "because this jaxlib has no oneDNN"),
      ):
        self.assertIn("this jaxlib has no oneDNN", record().reason)
    self.child.assert_called_once()

  def test_stored_writes_nothing(self):
    self.ends(0, b"started\npassed\n")
    self.assertEqual(record(strategy="stored").schedule, "onednn")
    self.assertEmpty([*self.folder.iterdir()])

  def test_the_check_notices_a_wrong_number(self):
    def rounded(x, w, right=onednn_check.onednn.convolve, **keywords):
      return right(jax.lax.reduce_precision(x, 8, 7), w, **keywords)

    with mock.patch.object(onednn_check.onednn, "convolve", rounded):
      self.assertRaises(AssertionError, functools.partial(onednn_check._check, "float32"))


if __name__ == "__main__":
  absltest.main()
