"""Every pooling schedule against the definition: values, ties, NaNs and both derivatives."""

from absl.testing import absltest, parameterized
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np
import pytest

from im2jax._src.pool import schedules
from im2jax._src.pool.problem import Problem
from im2jax._src.pool.schedules import CATALOG
from im2jax._src.target import Target
from im2jax._src.windows.geometry import Axis, Windows
from tests.support import pools
from tests.support.arrays import whole_numbers

pytestmark = pytest.mark.slow


class SchedulesTest(parameterized.TestCase):
  def assert_all_give(self, expected, operation, reducer, windows, *operands, **keywords):
    dtypes = tuple(operand.dtype for operand in operands)
    problem = Problem(operation, reducer, windows, dtypes, Target("cpu"), **keywords)
    chosen = [kind() for kind, _ in CATALOG.kinds.values() if kind().supports(problem)]
    results = jax.jit(lambda *v: [schedules.run(problem, c, *v) for c in chosen])(*operands)
    for schedule, y in zip(chosen, results, strict=True):
      self.assertEqual(y.dtype, dtypes[0])
      np.testing.assert_array_equal(
        np.float64(y), expected, f"{schedule} on {problem}", strict=True
      )

  @parameterized.parameters(range(12))
  def test_random_geometry(self, seed):
    windows, reducer = pools.random_windows(seed), ("max", "min")[seed % 2]
    x, tangent = (whole_numbers(windows.input_shape, seed=i) for i in (0, 1))
    cotangent, strict = whole_numbers(windows.output_shape), dict(ignores_padding=seed % 4 > 1)
    x[x < 0] = -np.inf if reducer == "max" else np.inf  # These tie with the padding.
    places = pools.winners(windows, reducer, x, **strict)
    gathered = np.append(np.float64(tangent), 0)[places]
    self.assert_all_give(gathered, "gather", reducer, windows, tangent, x, **strict)
    spread = pools.spread(windows, places, cotangent)
    self.assert_all_give(spread, "scatter", reducer, windows, cotangent, x, **strict)
    tangent.flat[tangent.size // 2] = np.nan
    for name in (reducer, "sum"):
      self.assert_all_give(pools.pool(windows, name, tangent), "reduce", name, windows, tangent)

  def test_holes_that_xla_gets_wrong(self):
    windows = Windows((Axis(64, 2, 2), Axis(128, 1, input_dilation=2)))
    x = whole_numbers((64, 128))
    expected = np.full((32, 255), -np.inf)
    expected[:, ::2] = np.maximum(x[::2], x[1::2])
    self.assert_all_give(expected, "reduce", "max", windows, x)

  @parameterized.parameters(np.int8, np.uint8, np.bool_, jnp.bfloat16, jnp.float8_e4m3fn)
  def test_types(self, dtype):
    windows = Windows((Axis(5, 2, 2, high=1), Axis(4, 2, low=1)))
    x = whole_numbers((5, 4), np.dtype(dtype))
    for reducer in ("max", "min") if dtype == np.bool_ else ("max", "min", "sum"):
      self.assert_all_give(pools.pool(windows, reducer, x), "reduce", reducer, windows, x)

  @parameterized.parameters((np.float16, 2048), (jnp.bfloat16, 256))
  def test_half_precision_adds_up_in_float32(self, dtype, large):
    x = np.ones(9, dtype)
    x[0] = large  # Adding 1 to it changes nothing in its own type.
    self.assert_all_give(np.full(1, large + 8.0), "reduce", "sum", Windows((Axis(9, 9),)), x)
    peak = np.float32(np.arange(17) == 8).astype(dtype)  # Nine windows have it.
    expected = np.float64(peak) * (large + 8)
    self.assert_all_give(expected, "scatter", "max", Windows((Axis(17, 9),)), x, peak)

  @parameterized.parameters(range(8))
  def test_gradients_at_nans_are_those_of_lax(self, seed):
    rng, reducer = np.random.default_rng(seed), ("max", "min")[seed % 2]
    window, strides = (
      (rng.choice([2, 3, 19, 40]), rng.choice([1, 2, 3])),
      rng.integers(1, 4, 2).tolist(),
    )
    windows = Windows(
      tuple(Axis(k + 5, int(k), int(s)) for k, s in zip(window, strides, strict=True))
    )
    x, cotangent = whole_numbers(windows.input_shape), whole_numbers(windows.output_shape, seed=1)
    x[rng.random(x.shape) < 0.1] = np.nan
    start, combine = (-np.inf, lax.max) if reducer == "max" else (np.inf, lax.min)
    _, pullback = jax.vjp(lambda x: lax.reduce_window(x, start, combine, window, strides), x)
    expected = np.float64(pullback(cotangent)[0])
    self.assert_all_give(expected, "scatter", reducer, windows, cotangent, x)

  @parameterized.parameters(Axis(0, 2, low=1, high=2), Axis(2, 3))
  def test_empty(self, axis):
    windows, x = Windows((axis,)), np.ones(axis.size, np.float32)
    self.assert_all_give(np.full(axis.output, -np.inf), "reduce", "max", windows, x)
    self.assert_all_give(
      np.zeros(axis.size), "scatter", "max", windows, np.ones(axis.output, np.float32), x
    )


if __name__ == "__main__":
  absltest.main()
