"""Each schedule, on geometries that reach it: its values, its gradients and where NaNs go."""

from unittest import mock

from absl.testing import absltest, parameterized
import jax
import jax.extend
import numpy as np

import im2jax
from im2jax._src.convolution.heuristics import cpu
from tests.support.cases import assert_matches_definition, make_case, random_case

_DEPTHWISE = dict(channels=1, features=1)
_GRADIENT = ((3, 0, 1, 2), (3, 0, 1, 2), (2, 3, 0, 1))  # The layout of lax's kernel gradients.

# name: (schedule, case, options)
SCHEDULES = {
  "full": ("full", make_case((7, 6), (3, 2), groups=2, padding=1), dict(strategy="full")),
  "xla": (
    "xla",
    make_case((7, 6), (3, 2), channels=9, padding=1, layout="first"),
    dict(strategy="auto"),
  ),
  "pointwise": ("pointwise", make_case((7, 6), 1), {}),
  "one_tile": (
    "tiles",
    make_case((7, 6), (3, 2), channels=9, features=5, padding=1, stride=(2, 1)),
    {},
  ),
  "many_tiles": (
    "tiles",
    make_case((7, 5), (3, 2), channels=17, features=9, groups=2, padding=1),
    dict(max_column_bytes=5000),
  ),
  "tiles_by_lines": ("tiles", make_case((9, 11), (4, 5), padding=[(2, 1), (-1, 3)], stride=2), {}),
  "sliced_taps": ("taps", make_case((7, 6), (3, 2), **_DEPTHWISE, groups=9, padding=1), {}),
  "gathered_taps": (
    "gathered taps",
    make_case((7, 6), (3, 2), **_DEPTHWISE, groups=12, padding=1, stride=2),
    {},
  ),
  "planar_taps": (
    "taps",
    make_case((5, 13), (2, 3), channels=1, features=2, groups=3, layout="first"),
    {},
  ),
  "looped_taps": (
    "taps",
    make_case((15, 20), (13, 7), **_DEPTHWISE, groups=8, dilation=(1, 2)),
    {},
  ),
  "grouped_taps": (
    "taps",
    make_case((7, 6), (3, 2), channels=2, features=4, groups=3, padding=1),
    {},
  ),
  "planes": ("planes", make_case((7, 6), (3, 2), channels=31, features=2, groups=2, padding=1), {}),
  "looped_planes": (
    "planes",
    make_case((20,), 7, channels=31, features=2, padding=3),
    dict(max_column_bytes=1300),
  ),
  "phases": (
    "phases",
    make_case((5, 4), (3, 4), groups=2, holes=(2, 3), padding=[(2, 1), (0, 3)]),
    {},
  ),
  "too_many_phases": (
    "tiles",
    make_case((3,), 40, channels=9, holes=31, dilation=2, padding=50),
    {},
  ),
  "tap_sums": (
    "tap sums",
    make_case((9, 8), (7, 5), batch=2, features=2, batch_groups=5, padding=1, layout=_GRADIENT),
    {},
  ),
  "reduction": (
    "reduction",
    make_case((9, 8), (7, 5), padding=1, layout=_GRADIENT),
    dict(max_column_bytes=900),
  ),
  "transposing_reduction": (
    "reduction",
    make_case((13, 12), (11, 10), batch=31, layout=_GRADIENT),
    {},
  ),
}


class SchedulesTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    # Lets test-sized arrays reach the schedules that only larger ones get.
    self.enter_context(mock.patch.object(cpu, "SMALL_COLUMNS", 0))

  @parameterized.named_parameters((name, *row) for name, row in SCHEDULES.items())
  def test_matches_the_definition(self, schedule, case, options):
    (record,) = im2jax.explain(case.ours(**options))(*case.operands())
    self.assertEqual(record.schedule, schedule)
    assert_matches_definition(case, **options)

  @parameterized.named_parameters((name, *row) for name, row in SCHEDULES.items())
  def test_non_finite_input_reaches_only_the_windows_that_read_it(self, _, case, options):
    x, w = case.operands()
    x.flat[[0, x.size // 2, -1]] = np.nan, np.inf, -np.inf  # Clipped indices land on the ends.
    with np.errstate(invalid="ignore"):
      expected = case.expected(x, w)
    self.assertBetween(np.isfinite(expected).sum(), 1, expected.size - 1)
    np.testing.assert_array_equal(jax.jit(case.ours(**options))(x, w), expected)

  @parameterized.parameters(range(500, 512))
  def test_random_geometry(self, seed):
    assert_matches_definition(random_case(seed))

  @parameterized.parameters(range(600, 608))
  def test_random_geometry_as_scheduled_for_accelerators(self, seed):
    case = random_case(seed)
    x, w = case.operands()

    def value_and_gradients(x, w):
      y, pullback = jax.vjp(case.lax(), x, w)
      return y, *pullback(y)

    with mock.patch.object(jax, "default_backend", lambda: "gpu"):
      jaxpr = im2jax.decompose(value_and_gradients)(x, w)
    y = case.expected(x, w)
    actual = jax.jit(jax.extend.core.jaxpr_as_fun(jaxpr))(x, w)
    for a, e in zip(actual, (y, *case.expected_gradients(x, w, y)), strict=True):
      np.testing.assert_array_equal(a, e)

  @parameterized.parameters("cuda", "tpu")
  def test_auto_on_accelerators_keeps_xla_only_for_floats(self, platform):
    case = make_case((7, 6), 3, groups=2)

    def module(dtype, result):
      fn = jax.jit(case.ours(strategy="auto", preferred_element_type=result))
      return jax.export.export(fn, platforms=[platform])(*case.operands(dtype)).mlir_module()

    self.assertIn("stablehlo.convolution", module(np.float32, np.float32))
    self.assertNotIn("stablehlo.convolution", module(np.int8, np.int32))


if __name__ == "__main__":
  absltest.main()
