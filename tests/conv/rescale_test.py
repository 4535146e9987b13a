"""`tosa.rescale` against the specification's arithmetic in Python's integers."""

import functools

from absl.testing import absltest, parameterized
import jax
import numpy as np

from im2jax import tosa
from tests.support.arrays import extremes


def define(x, multiplier, shift, x_zero, y_zero, dtype, mode):
  value, shift = x.astype(object) - x_zero, np.asarray(shift).astype(object)
  half = 1 << (shift - 1)
  if mode == "DOUBLE_ROUND":
    half = half + np.where(value < 0, -1, 1) * (shift > 31) * 2**30
  y = ((value * np.asarray(multiplier).astype(object) + half) >> shift) + y_zero
  return np.clip(y, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


class RescaleTest(parameterized.TestCase):
  def assert_right(
    self, x, multiplier, shift, x_zero=0, y_zero=0, dtype=np.int32, mode="SINGLE_ROUND"
  ):
    fn = functools.partial(tosa.rescale, out_dtype=dtype, rounding_mode=mode)
    arguments = (x, multiplier, shift, x_zero, y_zero)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
      for y in (fn(*arguments), jax.jit(fn)(*arguments)):
        np.testing.assert_array_equal(y, define(*arguments, dtype, mode), strict=True)

  @parameterized.product(mode=["SINGLE_ROUND", "DOUBLE_ROUND"], x64=[False, True])
  def test_every_shift(self, mode, x64):
    rng, shift = np.random.default_rng(0), np.tile(np.arange(2, 63, dtype=np.int8), 4)
    multiplier = np.repeat([0, 2**31 - 1, 2**30, 1], 61).astype(np.int32)
    multiplier[:61] = rng.integers(0, 2**31, 61)
    x = extremes((200, len(shift)), np.int32, 0) >> rng.integers(0, 32, (200, 1), np.int32)
    powers = 1 << np.arange(31)  # With a multiplier of 2**30 or 1, these are the ties.
    ties = np.int32(np.concatenate([powers, -powers, powers - 1, [2**31 - 1, -(2**31)]]))
    with jax.enable_x64(x64):
      self.assert_right(np.vstack([x, np.outer(ties, shift > 0)]), multiplier, shift, mode=mode)

  @parameterized.parameters(
    (np.int8, -128, np.uint8, 200),
    (np.uint8, 255, np.int8, -3),
    (np.uint16, 32768, np.int16, 0),
    (np.int16, 0, np.uint16, 32768),
    (np.int32, 0, np.int8, 127),
    (np.int8, 5, np.int32, 0),
  )
  def test_types_and_zero_points(self, operand, x_zero, result, y_zero):
    x = extremes((3, 7, 2), operand, 1)
    self.assert_right(x, [1234567890, 2**30], [31, 38], x_zero, y_zero, result)
    self.assert_right(x, np.int16([23456]), np.int8([15]), x_zero, y_zero, result)

  def test_48_bits(self):
    with jax.enable_x64():
      self.assert_right(np.int64([2**47 - 1, -(2**47), 12345678901]), np.int16(32767), 33)
      with self.assertRaisesRegex(TypeError, "needs an int16 multiplier"):
        tosa.rescale(np.int64([1]), np.int32(1), 2, out_dtype=np.int8)

  def test_an_array_of_multipliers_must_say_its_width(self):
    with self.assertRaisesRegex(TypeError, "multiplier must be int32 or int16, got int8"):
      tosa.rescale(np.int32([1]), jax.numpy.int8(1), 2, out_dtype=np.int8)

  def test_is_one_pass_without_64_bits(self):
    fn = jax.jit(functools.partial(tosa.rescale, out_dtype="int8"))
    with jax.enable_x64():
      lowered = fn.lower(
        np.ones((99, 64), np.int32), np.ones(64, np.int32), np.int8([9] * 64), *np.int8([0, 0])
      )
    self.assertNotRegex(lowered.as_text(), r"x\w?i64")
    self.assertLess(lowered.compile().memory_analysis().temp_size_in_bytes, 99 * 64)

  @parameterized.parameters(
    (dict(input=np.float32([1])), "input must be one of"),
    (dict(out_dtype=np.float32), "out_dtype must be one of"),
    (dict(out_dtype=np.uint8), "converts uint8 only to and from int8"),
    (dict(input=np.uint8([1]), out_dtype=np.int32), "converts uint8 only"),
    (dict(multiplier=-1), "multiplier must be from 0"),
    (dict(multiplier=2**31), "multiplier.*does not fit"),
    (dict(multiplier=0.5), "multiplier takes integers"),
    (dict(multiplier=[1, 2]), "one for each of the last axis's 3 channels"),
    (dict(shift=[2, 63, 2]), "shift must be from 2 to 62, got 63"),
    (dict(shift=1), "shift must be from 2 to 62"),
    (dict(input_zp=1), "input_zp must be 0 for int32"),
    (dict(output_zp=128), "output_zp must be from -128 to 127 for int8"),
    (dict(input=np.uint16([1]), input_zp=5), "must be 0 or 32768"),
    (dict(multiplier=np.int16(1), rounding_mode="DOUBLE_ROUND"), "needs an int32 multiplier"),
    (dict(rounding_mode="INEXACT_ROUND"), "rounding_mode must be one of"),
  )
  def test_refuses(self, wrong, message):
    right = dict(input=np.int32([1, 2, 3]), multiplier=1, shift=2, out_dtype=np.int8)
    for call in (lambda f: f(), jax.eval_shape):
      with self.assertRaisesRegex((TypeError, ValueError), f"tosa.rescale: .*{message}"):
        call(lambda: tosa.rescale(**right | wrong))


if __name__ == "__main__":
  absltest.main()
