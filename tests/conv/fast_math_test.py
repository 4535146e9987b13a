"""FFT and Winograd: their error against float64, and what `fast_math` does and does not change."""

import functools
import json
import math
import re

from absl.testing import absltest, parameterized
import jax
import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
import numpy as np
import pytest
from scipy import signal
import skimage.data

import im2jax
from im2jax._src.conv.schedules.fft import Fft
from im2jax._src.conv.schedules.winograd import Winograd, WinogradSums
from tests.support.arrays import run, whole_numbers
from tests.support.cases import make_case, random_case
from tests.support.machines import as_on
from tests.support.meshes import collectives, make_mesh, place
from tests.support.problems import gradient_cases, problem_of, run_all
from tests.support.stores import empty_store

pytestmark = pytest.mark.slow

_ONE = dict(channels=1, features=1)
_BOUNDS = {np.float32: 1e-5, np.complex64: 1e-5, np.float64: 1e-12, jnp.bfloat16: 2**-8}
LONG = make_case((3000,), 1001, batch=4, **_ONE, padding=500)
WIDE = make_case((24, 24), 3, batch=4, channels=64, features=64, padding=1)

# name: (case, max_column_bytes). A small limit makes the schedules loop.
CASES = {
  "blocks": (make_case((400,), 9, groups=2, stride=3, dilation=2, padding=[(20, -7)]), 8000),
  "blocks_in_two_axes": (make_case((130, 140), (4, 2), **_ONE, batch=1, padding=1), 2**30),
  "many_channels": (make_case((5, 9), (1, 4), channels=17, stride=(2, 1), holes=(1, 2)), 2**30),
  "four_axes": (make_case((3, 4, 3, 4), 2, channels=2, features=2, padding=1), 2**30),
  "strips": (make_case((13, 6), 3, batch=3, groups=2, padding=[(1, 2), (-1, 1)]), 12_000),
  "one_axis_of_two": (make_case((9, 7), (2, 3), stride=(2, 1), padding=1, layout="first"), 2**30),
  "three_axes": (make_case((6, 5, 7), 3, batch=1, padding=1), 2**30),
}


def normal(shape, dtype, seed):
  real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
  return (real + 1j * imaginary if dtype == np.complex64 else real).astype(dtype)


def error(actual, expected):
  return np.linalg.norm(np.asarray(actual).astype(expected.dtype) - expected) / np.linalg.norm(
    expected
  )


def transforms(problem):
  listed = (c for kind in (Fft, Winograd, WinogradSums) for c in kind.candidates(problem))
  return [c for c in listed if c.supports(problem)]


def results(problem, chosen, x, w):
  return dict(zip(chosen, run_all(problem, chosen)(x, w), strict=True))


class AccuracyTest(parameterized.TestCase):
  def assert_accurate(self, case, dtype=np.float32, operands=None, **options):
    problem = problem_of(case, dtype, fast_math=True, **options)
    x, w = operands or (normal(shape, dtype, i) for i, shape in enumerate(case.shapes))
    expected, chosen = case.expected(x, w), transforms(problem)
    self.assertTrue(chosen or problem.geometry.taps == 1)
    for candidate, y in results(problem, chosen, x, w).items():
      self.assertEqual((y.shape, y.dtype), (expected.shape, dtype))
      self.assertLess(error(y, expected), _BOUNDS[dtype], f"{candidate} on {case}")

  @parameterized.named_parameters((name, *row) for name, row in CASES.items())
  def test_values(self, case, limit):
    self.assert_accurate(case, max_column_bytes=limit)

  @parameterized.product(name=["strips", "one_axis_of_two"], operand=[0, 1])
  def test_gradients(self, name, operand):
    case, limit = CASES[name]
    self.assert_accurate(gradient_cases(case)[operand], max_column_bytes=limit)

  @parameterized.parameters(range(700, 712))
  def test_random_geometry(self, seed):
    self.assert_accurate((random_case(seed), *gradient_cases(random_case(seed)))[seed % 3])

  @parameterized.parameters((np.complex64,), (np.float64,), (jnp.bfloat16,))
  def test_types(self, dtype):
    with jax.enable_x64(dtype == np.float64):
      self.assert_accurate(make_case((9,), 3, groups=2, padding=1), dtype)

  @parameterized.parameters(0, 1000)
  def test_a_photo_with_an_offset(self, offset):
    x = np.float32(skimage.data.chelsea()[None, :40, :40] / 255 + offset)
    self.assert_accurate(
      make_case((40, 40), 3, batch=1), operands=(x, normal((3, 3, 3, 4), "f", 0))
    )

  @parameterized.parameters((1e37, 1), (1, 1e37), (1e-30, 1e35), (1e-20, 1e-10))
  def test_operands_near_the_ends_of_the_range(self, x_scale, w_scale):
    case = make_case((300,), 3, **_ONE, padding=1)
    for part in (case, gradient_cases(case)[1]):
      x, w = (1 + abs(normal(shape, "f", 0)) for shape in part.shapes)
      x, w = np.float32(x * x_scale), np.float32(w / w.sum() * w_scale)
      self.assert_accurate(part, operands=(x, w))

  @parameterized.parameters((Winograd, 0), (WinogradSums, 2), (Fft, 0))
  def test_products_of_transforms_have_full_precision(self, kind, part):
    """Accelerators would round them to 8 or 11 bits, and the inverse magnifies that."""
    case = make_case((8, 8), 3, channels=17)
    case = (case, *gradient_cases(case))[part]
    problem = problem_of(case, platform="cuda", fast_math=True)
    chosen = [c for c in transforms(problem) if type(c) is kind][:1]
    text = run_all(problem, chosen).lower(*case.operands()).as_text()
    precisions = re.findall(r"dot_general.*precision = \[(.*?)\]", text)
    self.assertEqual(set(precisions), {"HIGHEST, HIGHEST"})

  def test_a_nan_stays_in_its_image_and_group(self):
    case = make_case((150,), 3, batch=3, groups=2, padding=1)
    problem, (x, w) = problem_of(case, fast_math=True), case.operands()
    x[1, -1, 0] = np.nan
    for candidate, y in results(problem, transforms(problem), x, w).items():
      reached = np.isnan(y).any(1).tolist()
      self.assertEqual(reached, [[False] * 8, [True] * 4 + [False] * 4, [False] * 8], candidate)


class OptionTest(parameterized.TestCase):
  def schedules(self, fn, *operands, **options):
    return [record.schedule for record in im2jax.explain(fn, **options)(*operands)]

  @parameterized.parameters((LONG, ["fft"] * 3), (WIDE, ["winograd", "winograd", "winograd sums"]))
  @as_on(instructions=())  # With AVX-512, tiles are estimated to be faster.
  def test_derivatives_and_batching_inherit_it(self, case, names):
    def gradients(convolve):
      return jax.vmap(jax.grad(lambda x, w: (convolve(x, w) ** 2).sum(), (0, 1)))

    operands = [normal((1, *shape), "f", i) for i, shape in enumerate(case.shapes)]
    fast = gradients(case.ours(fast_math=True))
    self.assertCountEqual(self.schedules(fast, *operands), names)
    self.assertNoCommonElements(self.schedules(gradients(case.ours()), *operands), names)
    x, w = (operand[0] for operand in operands)
    expected = case.expected_gradients(x, w, 2 * case.expected(x, w))
    for actual, exact in zip(jax.jit(fast)(*operands), expected, strict=True):
      self.assertLess(error(actual[0], exact), 1e-5)

  @parameterized.parameters((np.float32, False), (np.int32, True), (np.int8, True))
  def test_whole_numbers_stay_exact(self, dtype, fast_math):
    x, w = whole_numbers((4, 3000), dtype), whole_numbers(1001, dtype, 1)
    y = run(im2jax.conv, x[..., None], w[:, None, None], fast_math=fast_math)[..., 0]
    np.testing.assert_array_equal(
      y, signal.correlate(np.int64(x), np.int64(w[None]), "valid", "direct")
    )

  @parameterized.parameters(
    (np.uint8, np.uint8, None),
    (np.int16, np.int16, None),
    (np.uint8, np.int8, 3),
    (bool, bool, None),
  )
  def test_integers_stay_exact_in_a_float_result(self, x_type, w_type, zero):
    x, w = whole_numbers((4, 3000, 1), x_type), whole_numbers((1001, 1, 1), w_type, 1)
    keywords = dict(preferred_element_type="float32", x_zero_point=zero)
    y = run(im2jax.conv, x, w, **keywords, fast_math=True)[..., 0]
    centered = np.int64(x[..., 0]) - (zero or 0)
    np.testing.assert_array_equal(
      y, signal.correlate(centered, np.int64(w[None, :, 0, 0]), "valid", "direct")
    )
    fn = functools.partial(im2jax.conv, **keywords)
    self.assertNotIn("fft", str(im2jax.decompose(fn, fast_math=True)(x, w)))
    self.assertNotIn("FFT", str(im2jax.explain(fn)(x, w)))

  def test_explain_points_out_the_layers_that_an_fft_would_speed_up(self):
    def both(x, w):
      return make_case((3000,), 3, batch=4, **_ONE).lax()(x, w[:3]), long.lax()(
        x, jnp.tile(w, (2, 1, 1))
      )

    long = make_case((3000,), 2002, batch=4, **_ONE, padding=1000)
    self.assertIn(
      "FFT would be several times faster for #1.", str(im2jax.explain(both)(*LONG.operands()))
    )
    self.assertNotIn("FFT", str(im2jax.explain(both, fast_math=True)(*LONG.operands())))
    self.assertNotIn("FFT", str(im2jax.explain(both)(*LONG.operands(np.int32))))

  def test_a_long_signal_is_cut_into_blocks_that_fit(self):
    case, limit = make_case((10**7,), 1001, batch=1, **_ONE), 2**18
    operands = [jax.ShapeDtypeStruct(shape, np.float32) for shape in case.shapes]
    fn = case.ours(fast_math=True, max_column_bytes=limit)
    self.assertEqual(self.schedules(fn, *operands), ["fft"])
    text = jax.jit(fn).lower(*operands).as_text()
    spectra = re.findall(r"stablehlo.fft.*-> tensor<([\dx]+)xcomplex", text)
    self.assertLessEqual(max(8 * math.prod(map(int, s.split("x"))) for s in spectra), limit)

  def test_tuning_measures_transforms_under_a_key_of_their_own(self):
    store = self.enter_context(empty_store())
    (record,) = im2jax.explain(LONG.lax(), strategy="tuned", fast_math=True)(*LONG.operands())
    self.assertEqual(record.schedule, "fft")
    self.assertIsNotNone(record.milliseconds)
    (entry,) = store.rglob("*.json")
    self.assertTrue(json.loads(entry.read_text())["key"]["convolution"]["fast_math"])

  def test_a_sharded_batch_is_not_gathered(self):
    operands = place(make_mesh(AxisType.Auto), LONG.operands(), (P("data"), P()))
    self.assertEmpty(collectives(jax.jit(LONG.ours(fast_math=True)).lower(*operands).compile()))

  def test_the_switch_takes_it(self):
    with im2jax.enabled(fast_math=True):
      self.assertIn("stablehlo.fft", jax.jit(LONG.lax()).lower(*LONG.operands()).as_text())


if __name__ == "__main__":
  absltest.main()
