"""Bad input: the error's type, and the names, values and fixes in its message."""

import functools

from absl.testing import absltest, parameterized
import jax
import jax.numpy as jnp
import numpy as np

import im2jax


def f32(*shape):
  return np.zeros(shape, np.float32)


def i8(*shape):
  return np.zeros(shape, np.int8)


V, T = ValueError, TypeError
IMAGE, INTEGERS = f32(2, 8, 7, 6), dict(x=i8(2, 8, 7, 6), w=i8(3, 2, 6, 4))
TOSA = dict(input=IMAGE, weight=f32(4, 3, 2, 6), bias=f32(4), stride=[1, 1])
SLIDING = dict(TOSA, pad=[0] * 4, dilation=[1, 1])

# For each function, arguments that work. A row of the table changes some of them.
GOOD = {
  "conv": dict(x=IMAGE, w=f32(3, 2, 6, 4)),
  "depthwise_conv": dict(x=IMAGE, w=f32(3, 2, 6)),
  "conv_transpose": dict(x=IMAGE, w=f32(3, 2, 6, 4)),
  "conv_general_dilated": dict(
    lhs=f32(2, 6, 8), rhs=f32(4, 6, 3), window_strides=(1,), padding="VALID"
  ),
  "im2col": dict(x=IMAGE, window=(3, 2)),
  "col2im": dict(columns=f32(2, 36, 12), spatial_shape=(8, 7), window=(3, 2)),
  "max_pool": dict(x=IMAGE, window=(3, 2)),
  "avg_pool": dict(x=IMAGE, window=(3, 2)),
  "max_unpool": dict(y=f32(1, 2, 1), indices=i8(1, 2, 1), spatial_shape=(4,)),
  "adaptive_avg_pool": dict(x=IMAGE, output_shape=3),
  "adaptive_max_pool": dict(x=IMAGE, output_shape=3),
  "grid_sample": dict(x=IMAGE, grid=f32(2, 4, 5, 2)),
  "deform_conv": dict(x=IMAGE, w=f32(3, 2, 6, 4), offsets=f32(2, 6, 6, 12)),
  "linalg.conv_1d": dict(input=f32(8), filter=f32(3)),
  "linalg.conv_2d_nhwc_hwcf": dict(input=IMAGE, filter=f32(3, 2, 6, 4)),
  "linalg.conv_2d_ngchw_gfchw_q": dict(
    input=i8(2, 3, 4, 8, 7), filter=i8(3, 5, 4, 3, 2), input_zp=1, filter_zp=2
  ),
  "tosa.conv2d": SLIDING,
  "tosa.conv3d": dict(
    TOSA, input=IMAGE[None], weight=f32(4, 1, 3, 2, 6), pad=[0] * 6, stride=1, dilation=1
  ),
  "tosa.depthwise_conv2d": dict(SLIDING, weight=f32(3, 2, 6, 2), bias=f32(12)),
  "tosa.transpose_conv2d": dict(TOSA, out_pad=[0] * 4),
  "rewrite": dict(fn=jnp.sin),
  "explain": dict(fn=jnp.sin),
  "freeze": dict(fn=jnp.sin),
  "decompose": dict(fn=jnp.sin),
  "tiled": dict(fn=jnp.sin, in_axes=1),
  "stream": dict(fn=jnp.sin, chunk=IMAGE, axis=1),
  "enabled": {},
}

WINDOWS = [
  (dict(strides=0), V, "strides must be at least 1, got 0"),
  (dict(strides=1.5), T, "strides takes integers, got 1.5"),
  (dict(strides=True), T, "strides takes integers, got True"),
  (dict(strides=(1, 2, 2, 1)), V, "strides has 4 entries", "2 spatial axes"),
  (dict(strides=2**32 + 1), V, "strides=4294967297", "2**31 - 1"),
  (dict(dilation=(1, -1)), V, "dilation must be at least 1, got (1, -1)"),
  (dict(dilation=None), T, "dilation takes integers, got None"),
  (dict(padding="most"), V, "padding", '"SAME_LOWER"', "'most'"),
  (dict(padding=(1, 1, 2, 2)), V, "padding=(1, 1, 2, 2)", "(low, high) pair"),
  (dict(padding=[(1, 2, 3), (1, 2)]), V, "padding=[(1, 2, 3), (1, 2)]"),
  (dict(padding=[(1, 0.5), 1]), T, "padding takes integers", "0.5"),
  (dict(padding=[(-(2**32), 2**32), 0]), V, "padding=", "2**31 - 1"),
  (dict(layout="channels_last"), V, "layout", '"NHWC"', "'channels_last'"),
  (dict(layout="NHHC"), V, "layout", "'NHHC'"),
  (dict(layout="NCIO"), V, "'NCIO'", "kernel_layout"),
  (dict(layout=("NHWC", "HWIO", "NHWC")), T, "layout must be a string"),
]
IMAGES = [
  (dict(x=[[1.0]]), T, "x must be an array", "list", "jnp.asarray"),
  (dict(x=np.array(["a"])), T, "x must be an array", "<U1"),
  (dict(x=IMAGE.astype(">f4")), T, "x has the type >f4", "astype"),
  (dict(x=IMAGE[0], layout="NHWC"), V, "x has 3 axes", "x[None]"),
]
PADDED = [
  (dict(padding=-5), V, "padding=-5 crops more", "(8, 7)"),
  (dict(padding=2**30, pad_mode="edge"), V, "padding=1073741824", "2**31 - 1"),
  (dict(pad_mode="circular"), V, 'pad_mode="circular" is called "wrap"'),
  (dict(pad_mode=("edge", "mean")), V, "pad_mode", '"symmetric"', "'mean'"),
  (dict(pad_mode=["edge"]), V, "pad_mode has 1 entries", "2 spatial axes"),
  (dict(padding="CIRCULAR", pad_mode="edge"), V, "'CIRCULAR'", 'pad_mode="wrap"', "'edge'"),
  (dict(padding="REFLECT", pad_value=1), V, "pad_value=1", '"reflect"'),
  (dict(pad_value=f32(2)), V, "pad_value must be a scalar"),
  (dict(layout="HWC"), V, "x has 4 axes", "layout HWC has 3"),
  (dict(x=f32(2, 0, 7, 6), padding=2, pad_mode="wrap"), V, "empty axis", "(2, 0, 7, 6)"),
]
OPTIONS = [
  (dict(strategy="fast"), V, "strategy", "'fast'"),
  (dict(max_column_bytes=1e9), T, "max_column_bytes", "1000000000.0"),
  (dict(max_column_bytes=0), V, "max_column_bytes", "got 0"),
  (dict(fast_math="yes"), T, "fast_math must be True or False", "'yes'"),
  (dict(fast_math=True, strategy="full"), V, '"full"', "fast_math"),
  (dict(strdes=2), T, "'strdes'"),
]
CONVOLUTIONS = [
  (dict(stride=2), T, "'stride'", "it is called strides"),
  (dict(w=None), T, "w must be an array", "NoneType"),
  (dict(bias=f32(5)), V, "bias has shape (5,)", "features"),
  (dict(bias=f32(1, 1, 1, 4)), V, "bias has shape (1, 1, 1, 4)", "or pass a scalar"),
  (dict(bias=[1.0, [2.0]]), T, "bias must be", "[1.0, [2.0]]"),
  (dict(bias=[1, 2, 3, 2**40]), V, "bias=1099511627776", "does not fit int32"),
  (dict(bias=2**70), V, "bias=", "does not fit int32"),
  (dict(x_zero_point=3), T, "x_zero_point is for integer operands", "float32"),
  (dict(w_zero_point=3), T, "w_zero_point is for integer operands"),
  (dict(preferred_element_type=np.int32), T, "preferred_element_type is int32", "float32"),
  (dict(preferred_element_type="real"), T, "preferred_element_type", "'real'"),
  (dict(x=IMAGE.astype(jnp.float8_e5m2)), T, "x is float8_e5m2", "w is float32", "astype"),
  (dict(precision="best"), V, "precision", "'best'"),
  (dict(kernel_layout=3), T, "kernel_layout must be a string", "got 3"),
]
DENSE = [
  (dict(x=IMAGE[0]), V, "(8, 7, 6)", "x[None]"),
  (dict(x=f32(2, 6, 8, 7)), V, "x has 7 channels", 'layout="NCHW"'),
  (dict(w=f32(0, 2, 6, 4)), V, "w has an empty window", "(0, 2, 6, 4)"),
  (dict(groups=4), V, "groups=4 does not divide the 6 channels"),
  (dict(groups=0), V, "groups must be at least 1"),
  (dict(groups=2.0), T, "groups takes integers, got 2.0"),
  (dict(kernel_layout="HWCF"), V, "kernel_layout", '"HWIO"', "'HWCF'"),
  (dict(kernel_layout="DHIO"), V, "DHIO", "different spatial axes"),
  (dict(INTEGERS, bias=f32(4)), T, "bias is float32", "integer bias"),
  (dict(INTEGERS, x_zero_point=0.5), T, "x_zero_point must be an integer", "0.5"),
  (dict(INTEGERS, x_zero_point=i8(6)), V, "x_zero_point must be a scalar", "(6,)"),
  (dict(INTEGERS, x_zero_point=np.int64(2**32)), V, "x_zero_point=4294967296", "int32"),
  (dict(INTEGERS, w_zero_point=[1, 2, 3, 2**70]), V, "w_zero_point=", "int32"),
  (dict(INTEGERS, w_zero_point=[1, 2, 3]), V, "w_zero_point has shape (3,)", "(4,)"),
  (dict(INTEGERS, w_zero_point=[1, [2], 3, 4]), T, "w_zero_point must be", "[1, [2], 3, 4]"),
]
SLIDING_TOSA = [
  (dict(pad=[1, 1]), V, "pad needs", "[1, 1]"),
  (dict(pad="SAME"), V, "pad needs", "'SAME'"),
  (dict(dilation=0), V, "dilation must be at least 1"),
]
ALL_TOSA = [
  (dict(stride=0), V, "stride must be at least 1"),
  (dict(input=IMAGE[0]), V, "input has 3 axes", "input[None]"),
  (dict(bias=f32(5)), V, "bias has shape (5,)"),
  (dict(input_zp=3), T, "input_zp is for integer operands"),
  (dict(weight_zp=f32(1) + 1), T, "weight_zp is for integer operands"),
]
FRIENDLY = WINDOWS + IMAGES + OPTIONS + CONVOLUTIONS

ADAPTIVE = [
  (dict(output_shape=(1, 2, 3)), V, "output_shape has 3 entries"),
  (dict(output_shape=-1), V, "output_shape must be at least 0"),
  (dict(x=IMAGE[:, :0]), V, "not 0, got [0, 7]"),
  (dict(x=IMAGE[0, 0]), V, 'layout="HW"'),
]
TABLE = {
  "adaptive_avg_pool": ADAPTIVE,
  "adaptive_max_pool": [*ADAPTIVE, (dict(x=IMAGE * 1j), T, "has no order")],
  "grid_sample": [
    (dict(grid=f32(2, 2, 4, 5)), V, "[2, H, W, 2]", "(2, 2, 4, 5)"),
    (dict(grid=f32(1, 4, 5, 2)), V, "[2, H, W, 2]", "(1, 4, 5, 2)"),
    (dict(grid=f32(2, 4, 5, 2) * 1j), T, "grid must be real"),
    (dict(mode="trilinear"), V, '"bilinear"', "'trilinear'"),
    (dict(padding_mode="reflect"), V, '"reflection"', "'reflect'"),
    (dict(align_corners=None), T, "align_corners must be True or False"),
    (dict(x=IMAGE[:, :0]), V, "no pixel to read"),
  ],
  "deform_conv": [
    (dict(offsets=f32(2, 12, 6, 6)), V, "offsets has shape (2, 12, 6, 6)", "needs (2, 6, 6, 12)"),
    (dict(offsets=f32(2, 6, 6, 48)), V, "4 offset groups", "6 channels"),
    (dict(mask=f32(2, 6, 6, 12)), V, "mask has shape", "needs (2, 6, 6, 6)"),
    (dict(w=f32(4, 6, 3, 2)), V, 'kernel_layout="OIHW"'),
    (dict(x=IMAGE[..., 0], layout="NHW"), V, "has no C"),
    (dict(preferred_element_type=np.int32), T, "cannot hold"),
    (dict(strategy="full", max_column_bytes=999), V, "needs 10368 bytes"),
  ],
  "conv": [
    *FRIENDLY, *PADDED, *DENSE,
    (dict(w=f32(4, 6, 3, 2)), V, "x has 6 channels", "w expects 3", 'kernel_layout="OIHW"'),
    (dict(x=f32(2, 6, 8, 7), layout="NCHW"), V, "w expects 2", 'kernel_layout="HWIO"'),
    (dict(w=f32(4, 6, 3, 2), layout="NCHW"), V, "x has 8 channels", 'layout="NHWC"'),
    (dict(w=f32(3, 2, 2, 9)), V, "w expects 2", "pass groups=3"),
    (dict(w=f32(3, 2, 2, 4), groups=3), V, "groups=3 does not divide the 4 output features"),
  ],
  "depthwise_conv": [
    *FRIENDLY, *PADDED,
    (dict(w=f32(3, 2)), V, "w needs 3 axes", "(3, 2)"),
    (dict(w=f32(3, 2, 5)), V, "x has 6 channels", "w expects 5"),
    (dict(w=f32(6, 3, 2)), V, 'kernel_layout="CHW"'),
    (dict(w=f32(3, 2, 1, 12)), V, 'kernel_layout="HWIO"'),
    (dict(w=f32(12, 1, 3, 2)), V, 'kernel_layout="OIHW"'),
    (dict(x=IMAGE[0]), V, "(8, 7, 6)", "x[None]"),
    (dict(w=f32(3, 2, 1, 8), kernel_layout="HWIO"), V, "a multiple of 6", "(3, 2, 1, 8)"),
    (dict(w=f32(3, 2, 6, 6), kernel_layout="HWIO"), V, "an I of 1", "(3, 2, 6, 6)"),
    (dict(kernel_layout="HWM"), V, '"HWCM"', "'HWM'"),
    (dict(groups=6), T, "'groups'"),
  ],
  "conv_transpose": [
    *FRIENDLY, *DENSE,
    (dict(w=f32(6, 4, 3, 2)), V, "w expects 3", 'kernel_layout="IOHW"'),
    (dict(w=f32(3, 2, 4, 6)), V, "w expects 4", 'kernel_layout="HWOI"'),
    (dict(padding=5), V, "padding=5 crops more", "(10, 8)"),
    (dict(output_padding=-1), V, "output_padding must be at least 0"),
    (dict(output_shape=(2, 10, 8, 4)), V, "output_shape has 4 entries"),
    (dict(output_padding=1, output_shape=(10, 8)), V, "output_padding=1", "only one"),
    (dict(pad_mode="edge"), T, "'pad_mode'"),
  ],
  "conv_general_dilated": [
    *OPTIONS,
    (dict(window_strides=(0,)), V, "window_strides must be at least 1"),
    (dict(rhs_dilation=(1.5,)), T, "rhs_dilation takes integers"),
  ],
  "max_pool": [
    *WINDOWS, *IMAGES, *OPTIONS,
    (dict(x=IMAGE.astype(np.complex64)), T, "complex64", "no order"),
    (dict(return_indices="yes"), T, "return_indices must be True or False"),
  ],
  "avg_pool": [
    *WINDOWS, *IMAGES, *OPTIONS,
    (dict(x=IMAGE[0]), V, "window=(3, 2)", "x[None]"),
    (dict(ceil_mode=None), T, "ceil_mode must be True or False"),
  ],
  "max_unpool": [
    (dict(indices=f32(1, 2, 1)), T, "indices must be integers", "swapped"),
    (dict(indices=i8(1, 3, 1)), V, "(1, 3, 1)", "(1, 2, 1)"),
    (dict(indices=i8(1, 2, 1) + 4), V, "from 4 to 4", "4 pixels"),
    (dict(spatial_shape=(4, 4)), V, "spatial_shape has 2 entries"),
  ],
  "im2col": [
    *WINDOWS, *IMAGES, *PADDED,
    (dict(x=IMAGE[0]), V, "window=(3, 2)", "x[None]"),
    (dict(window=0), V, "window must be at least 1"),
    (dict(window=(3,)), V, "window has 1 entries"),
    (dict(pad_value=f32(6)), V, "pad_value must be a scalar", "(6,)"),
    (dict(pad_value="edge"), T, "pad_value must be", "str"),
    (dict(pad_value=1j), V, "pad_value=1j", "float32"),
    (dict(pad_value=2, pad_mode="edge"), V, "pad_value=2", '"edge"'),
    (dict(x=INTEGERS["x"], pad_value=0.5), V, "pad_value=0.5", "int8"),
    (dict(x=INTEGERS["x"], pad_value=-np.inf), V, "pad_value=-inf", "int8"),
    (dict(x=INTEGERS["x"], pad_value=np.array(300)), V, "300", "int8"),
    (dict(x=INTEGERS["x"], pad_value=2**70), V, "pad_value=", "int8"),
    (dict(x=IMAGE.astype(np.float16), pad_value=-1e9), V, "pad_value=", "float16"),
    (dict(x=IMAGE.astype(jnp.float8_e4m3fn), pad_value=np.inf), V, "pad_value=inf", "float8"),
  ],
  "col2im": [
    *WINDOWS,
    (dict(columns=None), T, "columns must be an array"),
    (dict(columns=f32(36, 12)), V, "(36, 12)", "(N, 36, 6 * C)"),
    (dict(columns=f32(2, 36, 13)), V, "(2, 36, 13)", "6 * C"),
    (dict(columns=f32(2, 12, 36)), V, "(2, 12, 36)", "layout"),
    (dict(strides=2), V, "(2, 36, 12)", "(N, 9, 6 * C)", "strides"),
    (dict(spatial_shape=(8, -7)), V, "spatial_shape must be at least 0"),
    (dict(spatial_shape=(2, 8, 7, 6)), V, "window has 2 entries", "spatial_shape has 4"),
    (dict(layout="NCW"), V, "spatial_shape has 2 entries", "layout NCW"),
    (dict(reduce="max"), V, "reduce", '"mean"', "'max'"),
  ],
  "linalg.conv_1d": [
    (dict(input=f32(1, 8)), V, "input needs", "(1, 8)"),
    (dict(filter=f32(0)), V, "filter has an empty window (shape (0,))"),
  ],
  "linalg.conv_2d_nhwc_hwcf": [
    *OPTIONS,
    (dict(filter=f32(4, 3, 2, 6)), V, "input has 6 channels", "filter expects 2", "HWCF"),
    (dict(dilations=0), V, "dilations must be at least 1"),
    (dict(init=f32(2, 8, 7, 4)), V, "init has shape (2, 8, 7, 4)", "(2, 6, 6, 4)"),
    (dict(init=f32(4)), V, "init needs the 4 axes NHWF"),
    (dict(init=i8(2, 6, 6, 4)), T, "init is int8", "float32 values of input"),
    (dict(init=i8(2, 6, 6, 4) > 0), T, "init is bool"),
    (dict(padding="SAME"), T, "'padding'"),
  ],
  "linalg.conv_2d_ngchw_gfchw_q": [
    (dict(filter=i8(5, 3, 4, 3, 2)), V, "input has 3 groups", "filter expects 5"),
    (dict(input=f32(2, 3, 4, 8, 7)), T, "input_zp is for integer operands"),
    (dict(filter_zp=i8(5)), V, "filter_zp has shape (5,)"),
  ],
  "tosa.conv2d": [
    *ALL_TOSA, *SLIDING_TOSA, *OPTIONS,
    (dict(weight=f32(3, 2, 6, 4)), V, "input has 6 channels", "weight expects 4", "OHWI"),
    (dict(pad=[0, 0, -1, 0]), V, "pad must not be negative"),
  ],
  "tosa.conv3d": [*ALL_TOSA, *SLIDING_TOSA],
  "tosa.depthwise_conv2d": [
    *ALL_TOSA, *SLIDING_TOSA,
    (dict(weight=f32(3, 2, 6)), V, "weight of shape (3, 2, 6)", "HWCM"),
  ],
  "tosa.transpose_conv2d": [
    *ALL_TOSA,
    (dict(out_pad=[0, 0]), V, "out_pad needs 4 integers"),
    (dict(out_pad=[0, 0, -2, 0]), V, "out_pad=[0, 0, -2, 0]", "(3, 2)"),
    (dict(input=f32(2, 1, 7, 6), out_pad=[-2, -2, 0, 0]), V, "out_pad=[-2, -2, 0, 0] crops more"),
  ],
  **{
    name: [*OPTIONS, (dict(fn=3), T, "fn must be")]
    for name in ("rewrite", "explain", "decompose", "freeze")
  },
  "tiled": [
    *OPTIONS,
    (dict(fn=3), T, "fn must be"),
    (dict(in_axes=None), V, "in_axes must name an axis", "None"),
    (dict(in_axes="H"), T, "in_axes", "'H'"),
    (dict(strip=0), V, "strip must be at least 1"),
    (dict(max_bytes=-1), V, "max_bytes must be at least 0"),
    (dict(max_bytes="1GB"), T, "max_bytes", "'1GB'"),
  ],
  "stream": [
    *OPTIONS,
    (dict(fn=3), T, "fn must be"),
    (dict(axis=4), V, "axis", "4"),
    (dict(axis=1.0), T, "axis", "1.0"),
    (dict(axis=None), V, "axis"),
    (dict(chunk=f32(2, 0, 3)), V, "chunk", "empty"),
    (dict(chunk="speech.wav"), T, "must be an array", "got str"),
  ],
  "enable": OPTIONS,
  "enabled": [*OPTIONS, (dict(pooling="max"), T, "pooling must be True, False or None")],
}  # fmt: skip


def lookup(name):
  return functools.reduce(getattr, name.split("."), im2jax)


class ErrorsTest(parameterized.TestCase):
  def test_the_table_has_every_function(self):
    functions = {name for name in im2jax.__all__ if name.islower()} - {"linalg", "tosa"}
    functions |= {f"tosa.{name}" for name in im2jax.tosa.__all__}
    without_arguments = {"disable", "keep_memory"}
    with_tables_of_their_own = {"from_torch", "ndimage", "resize", "tosa.rescale"}
    self.assertContainsSubset(functions - without_arguments - with_tables_of_their_own, TABLE)

  @parameterized.parameters(*GOOD)
  def test_the_unchanged_arguments_work(self, name):
    jax.eval_shape(lambda: lookup(name)(**GOOD[name]) is None)

  @parameterized.named_parameters(
    (f"{name}_{i}_{'_'.join(changes)}", name, changes, error, parts)
    for name, rows in TABLE.items()
    for i, (changes, error, *parts) in enumerate(rows)
  )
  def test_message(self, name, changes, error, parts):
    with self.assertRaises(error) as caught:
      jax.eval_shape(lambda: lookup(name)(**GOOD.get(name, {}) | changes))
    self.assertStartsWith(str(caught.exception), f"{name}: ")
    for part in parts:
      self.assertIn(part, str(caught.exception))

  def test_weights_from_the_other_framework(self):
    with self.assertRaisesWithLiteralMatch(
      ValueError,
      "conv: x has 3 channels (shape (8, 32, 32, 3), layout NHWC) but w expects 5 (shape "
      '(16, 3, 5, 5), layout HWIO). For PyTorch weights pass kernel_layout="OIHW".',
    ):
      im2jax.conv(f32(8, 32, 32, 3), f32(16, 3, 5, 5))

  @parameterized.parameters("strides", "padding", "groups")
  def test_a_traced_size(self, argument):
    with self.assertRaisesRegex(TypeError, f"(?s)conv: {argument} takes integers.*static"):
      jax.jit(im2jax.conv)(**GOOD["conv"], **{argument: 1})

  def test_a_traced_pad_value_of_another_kind(self):
    with self.assertRaisesRegex(TypeError, "im2col: .*float32.*complex64.*pad_value"):
      jax.jit(lambda value: im2jax.im2col(IMAGE, 2, pad_value=value))(1j)

  @parameterized.parameters({}, dict(INTEGERS, x_zero_point=1))
  def test_full_columns_past_the_limit(self, **changes):
    with self.assertRaisesRegex(ValueError, r'\d+ bytes.*max_column_bytes.*strategy="im2col"'):
      im2jax.conv(**GOOD["conv"] | changes, strategy="full", max_column_bytes=100)

  @parameterized.parameters(
    ("conv", dict(padding=2**16)),
    ("conv_transpose", dict(strides=2**30)),
    ("im2col", dict(padding=2**16)),
  )
  def test_indices_past_32_bits(self, name, changes):
    with self.assertRaisesRegex(ValueError, r"past the limit of 2\*\*31 - 1"):
      jax.eval_shape(lambda: lookup(name)(**GOOD[name] | changes))


if __name__ == "__main__":
  absltest.main()
