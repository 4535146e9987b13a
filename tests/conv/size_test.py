"""Memory, code size and index limits at sizes that are compiled but never run."""

import re

from absl.testing import absltest, parameterized
import jax
import numpy as np
import pytest

import im2jax
from tests.support.cases import make_case
from tests.support.problems import (
  MEMORY_CASES,
  assert_memory_is_bounded,
  candidates,
  gradient_cases,
  problem_of,
  run_all,
)
from tests.support.programs import equations

pytestmark = pytest.mark.slow

_DEPTHWISE = dict(channels=1, features=1)

LAYERS = {
  "dense": dict(sizes=(56, 56), window=3, channels=64, features=64, padding=1),
  "stem": dict(sizes=(224, 224), window=7, channels=3, features=64, stride=2, padding=3),
  "grouped": dict(sizes=(28, 28), window=3, channels=8, features=8, groups=32, padding=1),
  "depthwise": dict(sizes=(56, 56), window=7, **_DEPTHWISE, groups=96, padding=3, layout="first"),
  "transposed": dict(sizes=(32, 32), window=5, channels=64, features=32, holes=2, padding=2),
}

EXTREMES = {
  "250_gb_of_columns": make_case((530, 1430), 30, batch=100, **_DEPTHWISE),
  "stride_1024": make_case(
    (5000,), 4096, batch=1, channels=8, features=1, holes=1024, padding=4095
  ),
  "dilated_stride_1021": make_case((500,), 4096, batch=1, holes=1021, dilation=3, padding=12285),
  "stride_5000": make_case((32, 32), 3, channels=16, features=16, stride=5000, padding=1),
  "stride_a_million": make_case((32, 32), 3, stride=10**6),
  "long_signal_long_stride": make_case((3 * 10**6,), 3, batch=1, channels=1, stride=10**6),
  "4096_groups": make_case((32, 32), 3, channels=3, features=5, groups=4096, padding=1),
  "window_127": make_case((128, 128), 127, **_DEPTHWISE, groups=32, padding=63),
  "window_50001": make_case((200_000,), 50_001, batch=1, **_DEPTHWISE),
  "four_axes_of_holes": make_case((5, 6, 7, 8), 7, batch=1, holes=5, padding=5),
}


def structs(case, dtype=np.float32):
  return [jax.ShapeDtypeStruct(shape, dtype) for shape in case.shapes]


def with_gradients(convolve):
  def value_and_gradients(x, w):
    y, pullback = jax.vjp(convolve, x, w)
    return y, pullback(y)

  return value_and_gradients


def temporary_bytes(fn, case):
  return jax.jit(fn).lower(*structs(case)).compile().memory_analysis().temp_size_in_bytes


def data_bytes(case):
  arrays = (*structs(case), jax.eval_shape(case.lax(), *structs(case)))
  return sum(4 * array.size for array in arrays)


class SizeTest(parameterized.TestCase):
  @parameterized.product(name=list(LAYERS), backward=[False, True])
  def test_temporaries_are_bounded(self, name, backward):
    case, limit = make_case(**LAYERS[name], batch=80), 2**20
    convolve = case.ours(max_column_bytes=limit)
    size = temporary_bytes(with_gradients(convolve) if backward else convolve, case)
    self.assertLessEqual(size, limit + 3 * data_bytes(case))

  @parameterized.parameters("filter_bank", "holes", "bfloat16")
  def test_every_candidate_keeps_to_its_workspace_and_to_the_bound(self, name):
    case, dtype = MEMORY_CASES[name]
    assert_memory_is_bounded(problem_of(case, np.dtype(dtype), fast_math=True))

  def test_a_strided_filter_bank_keeps_only_the_outputs_of_its_spectra(self):
    case = make_case((10**6,), 8192, batch=160, channels=1, features=64, stride=16)
    fn = case.ours(fast_math=True)
    (record,) = im2jax.explain(fn)(*structs(case))
    self.assertEqual(record.schedule, "fft")
    self.assertLessEqual(temporary_bytes(fn, case), record.column_bytes + 3 * data_bytes(case))

  @parameterized.parameters("bfloat16", "float16", "float8_e5m2")
  def test_no_loop_writes_a_narrow_float(self, dtype):
    """XLA:CPU would convert the whole array in each step."""
    grouped = make_case((20, 20), 1, batch=4, groups=2, channels=8)
    for case in (make_case((20, 20), 3, batch=4), grouped, gradient_cases(grouped)[1]):
      problem = problem_of(case, np.dtype(dtype), max_column_bytes=2**14, fast_math=True)
      chosen = [*candidates(problem)]
      text = run_all(problem, chosen).lower(*structs(case, dtype)).as_text()
      written = re.findall(r"dynamic_update_slice.*x(\w+)>$", text, re.MULTILINE)
      self.assertNotEmpty(written)
      self.assertContainsSubset(written, {"f32", "ui16", "ui8"})

  def test_temporaries_of_int8_are_bounded(self):
    case, limit = make_case((56, 56), 9, batch=40, **_DEPTHWISE, groups=96, padding=4), 2**20
    fn = jax.jit(case.ours(max_column_bytes=limit, preferred_element_type=np.int32))
    memory = fn.lower(*structs(case, np.int8)).compile().memory_analysis()
    data = memory.argument_size_in_bytes + memory.output_size_in_bytes
    self.assertLessEqual(memory.temp_size_in_bytes, limit + 3 * data)

  @parameterized.parameters(*LAYERS)
  def test_temporaries_grow_no_faster_than_the_data(self, name):
    cases = (make_case(**LAYERS[name], batch=batch) for batch in (8, 80))
    usual, tenfold = (temporary_bytes(with_gradients(case.ours()), case) for case in cases)
    self.assertLessEqual(tenfold, 10 * usual)

  @parameterized.parameters(*EXTREMES)
  def test_extreme_geometry_stays_small(self, name):
    case, limit = EXTREMES[name], 2**24
    fn = with_gradients(case.ours(max_column_bytes=limit))
    # Compile time follows the number of operations, which can be counted without a clock.
    self.assertLess(len(list(equations(im2jax.decompose(fn)(*structs(case))))), 6000)
    self.assertLessEqual(temporary_bytes(fn, case), limit + 3 * data_bytes(case))

  @parameterized.product(name=list(LAYERS), limit=[64, 5000, 2**17])
  def test_no_column_buffer_passes_the_limit(self, name, limit):
    case = make_case(**LAYERS[name])
    fn = with_gradients(case.ours(max_column_bytes=limit))
    for record in im2jax.explain(fn)(*structs(case)):
      self.assertLessEqual(record.column_bytes, limit)
    for eqn in equations(im2jax.decompose(fn)(*structs(case))):
      if eqn.primitive.name == "dot_general":
        self.assertLessEqual(4 * min(atom.aval.size for atom in eqn.invars), limit)

  def test_full_refuses_columns_past_the_limit(self):
    case = make_case((16, 16), 3, batch=1, channels=4)
    size = 196 * 36 * 4
    case.ours(strategy="full", max_column_bytes=size)(*case.operands())
    with self.assertRaisesRegex(ValueError, f'{size} bytes.*Use strategy="im2col"'):
      case.ours(strategy="full", max_column_bytes=size - 1)(*case.operands())

  @parameterized.parameters(
    (make_case((2**16, 2**15), 3, batch=1, channels=1, features=2),),
    (make_case((2**10, 2**10), 3, batch=2**11, channels=16),),
    (make_case((2**20,), 3, holes=2**12),),
  )
  def test_too_many_pixels_are_refused(self, case):
    with self.assertRaisesRegex(ValueError, r"past the limit of 2\*\*31 - 1"):
      jax.eval_shape(case.ours(), *structs(case))

  def test_more_than_2_to_the_31_elements(self):
    """Few pixels with many channels. The last windows lie past what an int32 offset reaches."""
    pixels, channels = 2**15 + 8, 2**16
    x = np.zeros((1, pixels, channels), np.int8)
    x[0, -2:, -1] = 3, 5
    w = np.zeros((2, channels, 2), np.int8)
    w[:, -1] = [[1, 10], [100, 20]]
    y = im2jax.conv(x, w, strides=pixels - 2)
    np.testing.assert_array_equal(y, [[[0, 0], [503, 130]]])


if __name__ == "__main__":
  absltest.main()
