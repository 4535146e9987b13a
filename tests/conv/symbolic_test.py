"""All that lax exports with symbolic sizes, im2jax exports too."""

import functools

from absl.testing import absltest, parameterized
import jax
from jax import export, lax
import numpy as np
import pytest

import im2jax
from tests.support.arrays import whole_numbers

pytestmark = pytest.mark.slow


def symbolic(rank, least):
  names = "dhw"[-rank:]
  shape = export.symbolic_shape(
    f"n, {', '.join(names)}, 8", constraints=[f"{name} >= {least}" for name in names]
  )
  return jax.ShapeDtypeStruct(shape, np.float32)


def with_gradients(fn):
  def value_and_gradients(x, w):
    y, pullback = jax.vjp(fn, x, w)
    return y, *pullback(y)

  return value_and_gradients


def random_function(seed):
  """A convolution or a pool, its kernel, and the least size of its input."""
  rng = np.random.default_rng(seed)

  def pick(*choices):
    return choices[rng.integers(len(choices))]

  rank, groups = pick(1, 2, 2, 2, 3), pick(1, 1, 2, 8)
  window, strides, dilation = (
    [pick(*c) for _ in range(rank)] for c in ((1, 2, 3, 3), (1, 1, 2, 3), (1, 1, 2))
  )
  holes = [pick(1, 2, 3) for _ in window] if rng.random() < 0.25 else None
  pairs = [(pick(-1, 0, 0, 1, 2), pick(-1, 0, 1, 3)) for _ in window]
  padding, letters = pairs if holes else pick("VALID", "VALID", "SAME", pairs), "DHW"[-rank:]

  def convolve(x, w):
    numbers = (f"N{letters}C", f"{letters}IO", f"N{letters}C")
    return lax.conv_general_dilated(x, w, strides, padding, holes, dilation, numbers, groups)

  def pool(x, _):
    sides = (
      padding if isinstance(padding, str) else [(0, 0), *np.maximum(pairs, 0).tolist(), (0, 0)]
    )
    return lax.reduce_window(x, *reducer, (1, *window, 1), (1, *strides, 1), sides)

  def twice(x, w):
    return convolve(pool(x, w), w)

  reducer = pick((-np.inf, lax.max), (0.0, lax.add))
  return (
    pick(convolve, convolve, twice, pool),
    whole_numbers((*window, 8 // groups, 8), seed=1),
    pick(1, 8, 8),
  )


class SymbolicTest(parameterized.TestCase):
  def assert_exports(self, fn, expected, w, least):
    rank = w.ndim - 2
    program = export.export(jax.jit(fn))(symbolic(rank, least), w)
    x = whole_numbers((2, *(9, 8, 11)[:rank], 8))
    for actual, e in zip(
      *map(jax.tree.leaves, (program.call(x, w), jax.jit(expected)(x, w))), strict=True
    ):
      np.testing.assert_array_equal(actual, e, strict=True)

  @parameterized.parameters(0, 1, 2, 7, 8, 15, 16, 17)
  def test_random_functions(self, seed):
    fn, w, least = random_function(seed)
    reference = im2jax.rewrite(fn)  # Static, and so checked elsewhere. lax gets some crops wrong.
    ours = im2jax.rewrite(fn, strategy=("im2col", "auto", "full")[seed % 3])
    if least > 1:  # Without a bound, lax's own gradient mostly fails.
      ours, reference = map(with_gradients, (ours, reference))
    self.assert_exports(ours, reference, w, least)

  def test_a_gradient_without_bounds_gives_advice_that_works(self):
    fn = with_gradients(functools.partial(im2jax.conv, strides=3))
    w = whole_numbers((3, 8, 2))
    with self.assertRaisesRegex(ValueError, "h >= 8"):
      self.assert_exports(fn, fn, w, 1)
    self.assert_exports(fn, fn, w, 8)

  def test_direct_calls(self):
    def calls(x, w):
      columns = im2jax.im2col(x, 3)
      return (
        im2jax.conv(x, w),
        columns,
        im2jax.col2im(columns, x.shape[1:3], 3),
        im2jax.max_pool(x, 3),
      )

    self.assert_exports(calls, calls, whole_numbers((3, 3, 8, 4)), 8)

  def test_padding_that_may_repeat_the_image_is_refused(self):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, h, 1", constraints=["h <= 2"]), "f")
    with self.assertRaisesRegex(ValueError, 'pad_mode="wrap" cannot pad the symbolic shape'):
      jax.eval_shape(lambda x: im2jax.im2col(x, 3, padding=5, pad_mode="wrap"), x)


if __name__ == "__main__":
  absltest.main()
