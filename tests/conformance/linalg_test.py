"""MLIR executes each of linalg's named convolutions, and gets the numbers of `im2jax.linalg`."""

import functools
import zlib

from absl.testing import absltest, parameterized
import jax
import numpy as np

import im2jax
from tests.support import mlir
from tests.support.conformance import STRATEGIES, assert_same, draw, output_sizes

# The axes of the input, the filter and the result. MLIR's verifier checks this table.
_PLAIN = {
  "conv_1d": "w w w",
  "conv_2d": "hw hw hw",
  "conv_3d": "dhw dhw dhw",
  "conv_1d_nwc_wcf": "nwc wcf nwf",
  "conv_1d_ncw_fcw": "ncw fcw nfw",
  "conv_2d_ngchw_fgchw": "ngchw fgchw ngfhw",
  "conv_3d_ncdhw_fcdhw": "ncdhw fcdhw nfdhw",
  "depthwise_conv_1d_nwc_wc": "nwc wc nwc",
  "depthwise_conv_1d_ncw_cw": "ncw cw ncw",
  "depthwise_conv_1d_nwc_wcm": "nwc wcm nwcm",
  "depthwise_conv_2d_nchw_chw": "nchw chw nchw",
  "depthwise_conv_3d_ndhwc_dhwc": "ndhwc dhwc ndhwc",
  "depthwise_conv_3d_ncdhw_cdhw": "ncdhw cdhw ncdhw",
  "depthwise_conv_3d_ndhwc_dhwcm": "ndhwc dhwcm ndhwcm",
}
_ALSO_QUANTIZED = {
  "conv_2d_nhwc_hwcf": "nhwc hwcf nhwf",
  "conv_2d_nhwc_fhwc": "nhwc fhwc nhwf",
  "conv_2d_nchw_fchw": "nchw fchw nfhw",
  "conv_2d_ngchw_gfchw": "ngchw gfchw ngfhw",
  "conv_2d_nhwgc_gfhwc": "nhwgc gfhwc nhwgf",
  "conv_3d_ndhwc_dhwcf": "ndhwc dhwcf ndhwf",
  "depthwise_conv_2d_nhwc_hwc": "nhwc hwc nhwc",
  "depthwise_conv_2d_nhwc_hwcm": "nhwc hwcm nhwcm",
}
_FLOAT = _PLAIN | _ALSO_QUANTIZED
_QUANTIZED = {f"{name}_q": axes for name, axes in _ALSO_QUANTIZED.items()}
_AXES = _FLOAT | _QUANTIZED

# No two axes are alike, so that a swap shows.
_SIZES = dict(n=2, g=3, c=4, f=5, m=6, d=9, h=11, w=14)
_WINDOW = dict(d=2, h=3, w=4)
_STRIDES = dict(d=1, h=2, w=3)
_DILATIONS = dict(d=4, h=3, w=2)


def _named(names):
  return parameterized.named_parameters((name, name) for name in names)


class LinalgTest(parameterized.TestCase):
  def check(self, name, types, *, steps=True, init=True, sizes=None, window=None):
    """`types` are the input's, the filter's and the result's."""
    rng = np.random.default_rng(zlib.crc32(f"{name} {types}".encode()))
    axes = _AXES[name].split()
    sizes, window = _SIZES | (sizes or {}), _WINDOW | (window or {})
    spatial = [letter for letter in axes[0] if letter in "dhw"]
    strides = dilations = [1] * len(spatial)
    attributes = {}
    if steps and len(spatial) < len(axes[0]):  # MLIR's three bare operations have none.
      strides, dilations = ([table[a] for a in spatial] for table in (_STRIDES, _DILATIONS))
      attributes = dict(strides=strides, dilations=dilations)
    outputs = output_sizes(*([t[a] for a in spatial] for t in (sizes, window)), strides, dilations)
    tables = sizes, sizes | window, sizes | dict(zip(spatial, outputs, strict=True))
    x, w, start = (
      draw(rng, [table[letter] for letter in letters], np.dtype(dtype))
      for table, letters, dtype in zip(tables, axes, types.split(), strict=True)
    )
    operands = dict(input=x, filter=w)
    if name in _QUANTIZED:
      operands["input_zp"] = np.int32(rng.integers(-128, -1))
      operands["filter_zp"] = np.int32(rng.integers(1, 128))
    theirs = operands | dict(init=start if init else np.zeros_like(start))
    expected = mlir.execute(mlir.linalg_op(name, theirs, **attributes), theirs, start)

    for strategy in STRATEGIES:
      ours = functools.partial(getattr(im2jax.linalg, name), **attributes, strategy=strategy)
      assert_same(jax.jit(ours)(**(theirs if init else operands)), expected, strategy)

  def test_every_operation_is_covered(self):
    self.assertLen(_AXES, 30)
    self.assertCountEqual(im2jax.linalg.__all__, _AXES)

  @_named(["conv_2d", "conv_2d_ngchw_fgchw", "conv_2d_nhwc_hwcf_q", "depthwise_conv_1d_nwc_wcm"])
  def test_defaults(self, name):
    types = "int8 int8 int32" if name in _QUANTIZED else "float32 float32 float32"
    self.check(name, types, steps=False, init=False)

  @_named(_FLOAT)
  def test_floats_with_strides_dilations_and_init(self, name):
    self.check(name, "float32 float32 float32")

  @_named(_AXES)
  def test_int8_with_strides_dilations_and_init(self, name):
    self.check(name, "int8 int8 int32")

  @parameterized.parameters(
    ("conv_2d_nchw_fchw", "float16 float32 float32"),
    ("conv_2d_nhwc_hwcf", "float16 float16 float32"),
    ("conv_2d_nhwc_fhwc", "int8 float32 float32"),
    ("depthwise_conv_2d_nhwc_hwc_q", "int8 int16 int32"),
    # These overflow, and must wrap alike.
    ("conv_2d_nhwc_hwcf", "int32 int32 int32"),
    ("conv_2d_nchw_fchw_q", "int16 int16 int32"),
    ("depthwise_conv_1d_ncw_cw", "int8 int8 int8"),
  )
  def test_operands_are_cast_to_the_type_of_init(self, name, types):
    self.check(name, types)

  @parameterized.parameters(
    ("depthwise_conv_2d_nhwc_hwcm_q", dict(m=1), {}),
    ("depthwise_conv_2d_nhwc_hwc", dict(c=1, h=1, w=1), dict(h=1, w=1)),
    ("conv_2d_ngchw_gfchw_q", dict(n=1, g=2, c=2, f=2, h=1, w=1), dict(h=1, w=1)),
    ("conv_2d_ngchw_fgchw", dict(c=1), {}),
    ("conv_2d_nhwc_hwcf_q", dict(c=67, f=33), {}),
    ("conv_2d_nchw_fchw", dict(c=67, f=33), {}),
  )
  def test_sizes_that_change_the_form(self, name, sizes, window):
    types = "int8 int8 int32" if name in _QUANTIZED else "float32 float32 float32"
    self.check(name, types, sizes=sizes, window=window)


if __name__ == "__main__":
  absltest.main()
