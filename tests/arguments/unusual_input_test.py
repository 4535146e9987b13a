"""Types, numbers and ranks at the edge of what lax and MLIR's specifications allow."""

import functools
import warnings

from absl.testing import absltest, parameterized
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

import im2jax
from im2jax import linalg, tosa
from tests.support.arrays import assert_same, operands, run
from tests.support.cases import assert_matches_definition, make_case
from tests.support.definition import slide

_PLAIN = dict(pad=[0] * 4, stride=1, dilation=1)


class TosaTest(parameterized.TestCase):
  def loudest(self, channels):
    return np.full((1, 3, 3, channels), 32767, np.int16), np.full((1, 3, 3, channels), 127, np.int8)

  def test_48_bits_with_an_int64_bias(self):
    with jax.enable_x64(True), warnings.catch_warnings(action="error"):
      y = tosa.conv2d(*self.loudest(64), np.zeros(1, np.int64), **_PLAIN)
      self.assertEqual(y.item(), 2396971584)

  @parameterized.parameters(
    (tosa.conv2d, _PLAIN, False),
    (tosa.conv2d, _PLAIN, True),
    (tosa.transpose_conv2d, dict(out_pad=[0] * 4, stride=1), False),
  )
  def test_a_sum_that_may_wrap_warns(self, function, keywords, x64):
    with jax.enable_x64(x64), self.assertWarnsRegex(UserWarning, "48 bits.*int64 bias") as caught:
      function(*self.loudest(64), np.zeros(1, np.int32), **keywords)
    self.assertEqual(caught.filename, __file__)

  @parameterized.parameters((lambda f: f,), (jax.jit,))
  def test_a_bias_that_may_make_it_wrap_warns(self, compile):
    x, w = np.full((1, 1, 1, 256), -32768, np.int16), np.full((1, 1, 1, 256), -128, np.int8)
    with self.assertWarnsRegex(UserWarning, "256 products and a bias"):
      compile(lambda bias: tosa.conv2d(x, w, bias, **_PLAIN))(np.int32([1_500_000_000]))

  @parameterized.parameters(
    lambda x, big: tosa.conv2d(x, x, big.ravel(), **_PLAIN),
    lambda x, big: tosa.conv2d(x, x, [big.item()], **_PLAIN),
    lambda x, big: im2jax.conv(x, x, -big.ravel()),
    lambda x, big: im2jax.conv(big, x),
    lambda x, big: im2jax.max_pool(np.uint64(big), 1),
  )
  def test_an_integer_that_needs_x64_is_refused(self, call):
    with self.assertRaisesRegex(ValueError, "8589934597.*does not fit u?int32"):
      call(np.ones((1, 1, 1, 1), np.int8), np.full((1, 1, 1, 1), 2**33 + 5))

  def test_asking_for_int64_without_x64_warns(self):
    x = np.ones((1, 1, 1), np.int16)
    with self.assertWarnsRegex(UserWarning, "int64 needs jax_enable_x64"):
      im2jax.conv(x, x, preferred_element_type=np.int64)

  def test_a_short_sum_does_not_warn(self):
    with warnings.catch_warnings(action="error"):
      y = tosa.conv2d(*self.loudest(56), np.zeros(1, np.int32), **_PLAIN)
    self.assertEqual(y.item(), 9 * 56 * 32767 * 127)

  @parameterized.parameters((jnp.float8_e4m3fn,), (jnp.float8_e5m2,))
  def test_float8_gives_its_biass_float16(self, dtype):
    x, w = operands()
    bias, ohwi = np.arange(5, dtype=np.float16) + 0.25, w.transpose(3, 0, 1, 2)
    y = run(tosa.conv2d, x.astype(dtype), ohwi.astype(dtype), bias, **_PLAIN)
    assert_same(y, slide(x, w) + bias, np.float16)


class UnusualInputTest(parameterized.TestCase):
  def test_linalg_reads_only_what_init_needs(self):
    (x, w), init = operands(), np.ones((2, 2, 3, 5), np.float32)
    y = run(linalg.conv_2d_nhwc_hwcf, x, w, init, strides=(2, 1))
    assert_same(y, slide(x, w, (2, 1))[:, :2, :3] + 1)

  @parameterized.parameters("im2col", "auto", "full")
  def test_padding_a_type_without_zero(self, strategy):
    x, w = (jnp.ones((1, size, 1), jnp.float8_e8m0fnu) for size in (4, 3))
    y = im2jax.conv(x, w.reshape(3, 1, 1), padding="SAME", strategy=strategy)
    assert_same(y, np.reshape([2, 4, 4, 2], (1, 4, 1)), jnp.float8_e8m0fnu)
    y = im2jax.conv_transpose(x, w.reshape(3, 1, 1), strides=2, strategy=strategy)
    self.assertEqual(np.float32(y).ravel().tolist(), [1, 1, 2, 1, 2, 1, 2, 1, 1])

  def test_numpys_integers_do_not_overflow(self):
    def described(integer):
      fn = functools.partial(
        lax.conv_general_dilated,
        window_strides=(integer(1),) * 2,
        padding=[(integer(3), integer(3))] * 2,
        feature_group_count=integer(32),
        batch_group_count=integer(1),
      )
      arguments = (jax.ShapeDtypeStruct(s, "float32") for s in ((64, 32, 224, 224), (32, 1, 7, 7)))
      (record,) = im2jax.explain(fn)(*(arguments := [*arguments]))
      with self.assertRaisesRegex(ValueError, "max_column_bytes"):
        jax.eval_shape(im2jax.rewrite(fn, strategy="full"), *arguments)
      return record.flops, record.column_shape

    self.assertEqual(described(np.int32), (2 * 64 * 32 * 224**2 * 49, (2048, 224**2, 49)))

  def test_what_lax_refuses_is_refused(self):
    x, w = np.ones((1, 1, 5), np.float32), np.ones((1, 1, 2), np.float32)
    for fn in (im2jax.conv_general_dilated, im2jax.rewrite(lax.conv_general_dilated)):
      with self.assertRaisesRegex(ValueError, "empty window"):
        fn(x, w[..., :0], (1,), "VALID")
      for steps in (((-1,), "VALID"), ((1,), [(0, 0)], (0,)), ((1,), "VALID", None, (0,))):
        with self.assertRaisesRegex((ValueError, TypeError), "must be (at least 1|positive)"):
          fn(x, w, *steps)

  def test_35_spatial_axes(self):
    case = make_case((3, *[1] * 33, 2), (2, *[1] * 34), channels=2, features=2, groups=2)
    assert_matches_definition(case)
    with self.assertRaisesRegex(ValueError, "at most 29 spatial axes"):
      im2jax.conv(*case.operands())


if __name__ == "__main__":
  absltest.main()
