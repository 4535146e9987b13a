"""MLIR lowers and executes each of TOSA's convolutions, and gets the numbers of `im2jax.tosa`."""

from absl.testing import absltest, parameterized
import jax
import numpy as np

import im2jax
from tests.support import mlir
from tests.support.conformance import STRATEGIES, assert_same, draw


def _case(label, name, input, weight, result, *, one_bias=False, **attributes):
  """`result` is written out, and MLIR's verifier checks it."""
  if name != "transpose_conv2d":
    rank = len(input) - 2
    attributes = dict(pad=[0] * 2 * rank, stride=[1] * rank, dilation=[1] * rank) | attributes
  shapes = input, weight, (1,) if one_bias else result[-1:], result
  return [
    (f"{name}_{label}_{np.dtype(dtype)}", name, shapes, attributes, dtype)
    for dtype in (np.float32, np.int8)
  ]


# fmt: off
_CASES = [
  *_case("dilated", "conv2d", (1, 49, 42, 27), (28, 3, 3, 27), (1, 45, 40, 28), dilation=[2, 1]),
  *_case("padded", "conv2d", (2, 10, 12, 3), (5, 3, 2, 3), (2, 4, 5, 5),
         pad=[1, 2, 0, 3], stride=[2, 3], dilation=[3, 2]),
  *_case("one_bias", "conv2d", (2, 5, 7, 3), (4, 2, 3, 3), (2, 5, 6, 4),
         pad=[1, 0, 0, 1], one_bias=True),
  *_case("pointwise", "conv2d", (2, 5, 7, 3), (4, 1, 1, 3), (2, 6, 9, 4), pad=[0, 1, 2, 0]),
  *_case("plain", "conv3d", (2, 5, 6, 8, 3), (7, 2, 3, 4, 3), (2, 4, 4, 5, 7)),
  *_case("padded", "conv3d", (2, 6, 8, 10, 3), (5, 2, 3, 4, 3), (2, 4, 4, 3, 5),
         pad=[1, 0, 2, 1, 0, 3], stride=[1, 2, 3], dilation=[3, 2, 2]),
  *_case("multiplier", "depthwise_conv2d", (1, 7, 5, 3), (3, 1, 3, 11), (1, 5, 5, 33)),
  *_case("padded", "depthwise_conv2d", (2, 10, 12, 4), (3, 2, 4, 5), (2, 4, 5, 20),
         pad=[1, 2, 0, 3], stride=[2, 3], dilation=[3, 2]),
  *_case("multiplier_1", "depthwise_conv2d", (2, 9, 7, 4), (3, 2, 4, 1), (2, 5, 6, 4),
         pad=[2, 0, 1, 0], stride=[2, 1], dilation=[1, 2], one_bias=True),
  *_case("plain", "transpose_conv2d", (1, 12, 12, 2), (4, 3, 3, 2), (1, 14, 14, 4),
         out_pad=[0, 0, 0, 0], stride=[1, 1]),
  *_case("extended", "transpose_conv2d", (2, 5, 7, 3), (6, 3, 4, 3), (2, 10, 13, 6),
         out_pad=[1, 2, 3, 0], stride=[1, 1]),
  *_case("cropped", "transpose_conv2d", (2, 5, 7, 3), (6, 3, 4, 3), (2, 4, 7, 6),
         out_pad=[-1, -2, -3, 0], stride=[1, 1]),
  *_case("strided", "transpose_conv2d", (2, 5, 7, 3), (6, 3, 4, 3), (2, 11, 22, 6),
         out_pad=[0, 0, 0, 0], stride=[2, 3]),
  *_case("strided_extended", "transpose_conv2d", (2, 5, 7, 3), (6, 3, 4, 3), (2, 14, 26, 6),
         out_pad=[1, 2, 4, 0], stride=[2, 3]),
  *_case("strided_cropped", "transpose_conv2d", (2, 5, 7, 3), (6, 3, 4, 3), (2, 8, 19, 6),
         out_pad=[-1, -2, 0, -3], stride=[2, 3]),
  *_case("strided_mixed", "transpose_conv2d", (2, 5, 7, 3), (6, 3, 4, 3), (2, 10, 23, 6),
         out_pad=[-2, 1, 2, -1], stride=[2, 3]),
  *_case("gaps", "transpose_conv2d", (2, 4, 5, 3), (6, 2, 3, 3), (2, 11, 19, 6),
         out_pad=[0, 0, 0, 0], stride=[3, 4]),
]
# fmt: on


class TosaTest(parameterized.TestCase):
  @parameterized.named_parameters(_CASES)
  def test_same_numbers(self, name, shapes, attributes, dtype):
    rng = np.random.default_rng(0)
    wide, zeros = (np.int32, (-37, 21)) if dtype == np.int8 else (dtype, (0, 0))
    x, w = (draw(rng, shape, dtype) for shape in shapes[:2])
    bias = rng.integers(-1000, 1000, shapes[2]).astype(wide)
    result = np.empty(shapes[3], wide)
    input_zp, weight_zp = (np.array([zero], dtype) for zero in zeros)
    operands = dict(input=x, weight=w, bias=bias)

    written = "".join(
      f", {key} = array<i64: {', '.join(map(str, values))}>" for key, values in attributes.items()
    )
    types = ", ".join(map(mlir.type_of, (x, w, bias, input_zp, weight_zp)))
    # TOSA's lowering needs constant zero points.
    body = f"""
      %input_zp = "tosa.const"() {{values = {mlir.constant(input_zp)}}}
        : () -> {mlir.type_of(input_zp)}
      %weight_zp = "tosa.const"() {{values = {mlir.constant(weight_zp)}}}
        : () -> {mlir.type_of(weight_zp)}
      %result = tosa.{name} %input, %weight, %bias, %input_zp, %weight_zp
        {{acc_type = {mlir.element_type(wide)}{written}}} : ({types}) -> {mlir.type_of(result)}"""
    expected = mlir.execute(body, operands, result, tosa=True)

    for strategy in STRATEGIES:

      def ours(x, w, bias, strategy=strategy):
        operation = getattr(im2jax.tosa, name)
        return operation(x, w, bias, input_zp, weight_zp, **attributes, strategy=strategy)

      assert_same(jax.jit(ours)(x, w, bias), expected, strategy)

  @parameterized.parameters(
    (np.int32, 0, np.int8, -128, np.int32, "SINGLE_ROUND"),
    (np.int32, 0, np.int8, 7, np.int32, "DOUBLE_ROUND"),
    (np.int32, 0, np.int32, 0, np.int32, "DOUBLE_ROUND"),
    (np.int8, -5, np.int32, 0, np.int32, "SINGLE_ROUND"),
    (np.int16, 0, np.int16, 0, np.int16, "SINGLE_ROUND"),
  )
  def test_rescale(self, operand, x_zero, result, y_zero, multiplier_type, mode):
    rng, shift = np.random.default_rng(0), np.arange(10, 63, dtype=np.int8)
    multiplier = rng.integers(0, np.iinfo(multiplier_type).max, len(shift), multiplier_type)
    # The specification asks for values under 2**(shift - 1).
    bound = np.minimum(2 ** (shift.astype(int) - 2), np.iinfo(operand).max)
    x = (rng.integers(-bound, bound, (40, len(shift))) >> rng.integers(0, 9, (40, 1))).astype(
      operand
    )
    constants = dict(
      m=multiplier, s=shift, i=np.array([x_zero], operand), o=np.array([y_zero], result)
    )
    y = np.empty(x.shape, result)
    body = "".join(
      f'%{name} = "tosa.const"() {{values = {mlir.constant(v)}}} : () -> {mlir.type_of(v)}\n'
      for name, v in constants.items()
    )
    body += f"""%result = tosa.rescale %x, %m, %s, %i, %o {{rounding_mode = {mode},
      scale32 = {str(multiplier_type == np.int32).lower()}, per_channel = true,
      input_unsigned = false, output_unsigned = false}}
      : ({", ".join(map(mlir.type_of, (x, *constants.values())))}) -> {mlir.type_of(y)}"""
    actual = im2jax.tosa.rescale(x, *constants.values(), out_dtype=result, rounding_mode=mode)
    np.testing.assert_array_equal(actual, mlir.execute(body, dict(x=x), y, tosa=True), strict=True)


if __name__ == "__main__":
  absltest.main()
