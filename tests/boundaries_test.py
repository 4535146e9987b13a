"""Boundary modes and bare arrays, against SciPy, Flax and NumPy."""

import functools
import re

from absl.testing import absltest, parameterized
from flax import linen
import jax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
import pytest
from scipy import ndimage, signal

import im2jax
from tests.support.arrays import assert_same, operands, relaid, run, whole_numbers
from tests.support.definition import slide
from tests.support.meshes import collectives, make_mesh, place

NDIMAGE = dict(
  constant="constant", symmetric="reflect", reflect="mirror", edge="nearest", wrap="wrap"
)
IMAGE, WINDOW = whole_numbers((7, 6), seed=1), whole_numbers((5, 3), seed=2)


class BoundariesTest(parameterized.TestCase):
  @parameterized.parameters(*NDIMAGE)
  def test_ndimage(self, mode):
    value = 7.0 * (mode == "constant")
    for image in (IMAGE, IMAGE[:1, :2]):  # The second is smaller than its padding.
      y = run(
        im2jax.conv, image, WINDOW, padding="SAME", pad_mode=mode, pad_value=value, layout="HW"
      )
      assert_same(y, ndimage.correlate(image, WINDOW, mode=NDIMAGE[mode], cval=value))

  @parameterized.parameters(("fill", "constant"), ("symm", "symmetric"), ("wrap", "wrap"))
  def test_full(self, boundary, mode):
    window = whole_numbers((4, 3))
    y = run(im2jax.conv, IMAGE, window[::-1, ::-1], padding="full", pad_mode=mode, layout="HW")
    assert_same(y, signal.convolve2d(IMAGE, window, "full", boundary))

  def test_a_mode_for_each_axis(self):
    rows, columns = whole_numbers(5, seed=3), whole_numbers(3, seed=4)
    expected = ndimage.correlate1d(
      ndimage.correlate1d(IMAGE, rows, 0, mode="wrap"), columns, 1, mode="constant"
    )
    keywords = dict(padding="SAME", pad_mode=("wrap", "constant"), layout="HW")
    assert_same(run(im2jax.conv, IMAGE, np.outer(rows, columns), **keywords), expected)
    padded = np.pad(np.pad(IMAGE, [(2, 2), (0, 0)], "wrap"), [(0, 0), (1, 1)], constant_values=9)
    patches = run(im2jax.im2col, IMAGE, window=(5, 3), pad_value=9, **keywords)
    assert_same(patches, sliding_window_view(padded, (5, 3)).reshape(42, 15))

  @parameterized.product(name=["CIRCULAR", "REFLECT"], window=[(3, 3), (4, 2)])
  def test_flaxs_names_have_flaxs_meaning(self, name, window):
    x, w = operands((1, 8, 8, 2), (*window, 2, 3))
    layer = linen.Conv(3, window, 2, name, kernel_dilation=(1, 3), use_bias=False)
    expected = jax.jit(layer.apply)({"params": {"kernel": w}}, x)
    assert_same(run(im2jax.conv, x, w, strides=2, padding=name, dilation=(1, 3)), expected)

  def test_a_pad_value_is_an_input_like_any_other(self):
    x, w = (v.astype(np.int8) for v in operands())
    for value in (0, -5):
      padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=value)
      y = run(im2jax.conv, x, w, padding=1, pad_value=value, x_zero_point=3)
      assert_same(y, slide(padded - 3, w), np.int32)

  def test_a_pad_value_has_a_derivative(self):
    def total(value):
      keywords = dict(padding=1, pad_value=value, layout="W")
      return im2jax.depthwise_conv(np.ones(4), np.float32([1, 20, 300]), **keywords).sum()

    self.assertEqual(jax.jit(jax.grad(total))(0.0), 301)

  @parameterized.parameters(range(8))
  def test_col2im_is_the_adjoint_and_the_mean_the_inverse(self, seed):
    rng = np.random.default_rng(seed)
    layout, dtype = ("NHWC", "CHW", "HW", "HWNC")[seed % 4], (np.float32, np.int8)[seed // 6]
    keywords = dict(
      window=(3, 2),
      strides=(2, 1),
      padding=[(int(rng.integers(9)), 2), (1, int(rng.integers(4)))],
      pad_mode=[str(mode) for mode in rng.choice([*NDIMAGE], 2)],
      layout=layout,
    )
    x = whole_numbers([dict(N=2, C=3, H=5, W=4)[letter] for letter in layout], dtype)
    columns = run(im2jax.im2col, x, **keywords)
    other = whole_numbers(columns.shape, dtype, seed=1)
    fold = functools.partial(run, im2jax.col2im, spatial_shape=(5, 4), **keywords)
    folded = fold(other)
    self.assertEqual(folded.dtype, dtype)
    self.assertEqual(np.vdot(np.int64(columns), other), np.vdot(np.int64(folded), x))
    np.testing.assert_allclose(fold(columns, reduce="mean"), np.float32(x), 1e-6, strict=True)

  @parameterized.parameters(AxisType.Auto, AxisType.Explicit)
  def test_modes_keep_a_sharded_batch_apart(self, axis_type):
    def there_and_back(x):
      keywords = dict(padding="FULL", pad_mode=("symmetric", "wrap"), layout="NHW")
      return im2jax.col2im(im2jax.im2col(x, 3, **keywords), (5, 4), 3, **keywords, reduce="mean")

    x, mesh = whole_numbers((4, 5, 4)), make_mesh(axis_type)
    with jax.set_mesh(mesh):
      placed = place(mesh, (x,), (P("data"),))
      compiled = jax.jit(there_and_back).lower(*placed).compile()
      np.testing.assert_allclose(compiled(*placed), x, 1e-6)
    self.assertEmpty(collectives(compiled))


class BareArraysTest(parameterized.TestCase):
  @parameterized.parameters("HWC", "CHW", "NHW", "HWN", "hw")
  @pytest.mark.slow
  def test_each_function_gives_what_it_would_with_the_axes_added(self, layout):
    typed = layout.upper()
    kept = "".join(letter for letter in "NHWC" if letter in typed)
    x = whole_numbers([dict(N=2, H=6, W=5, C=3)[a] if a in typed else 1 for a in "NHWC"])
    w = whole_numbers((3, 2, x.shape[3], x.shape[3]), seed=1)

    def bare(array):
      return relaid(array[tuple(slice(None) if a in typed else 0 for a in "NHWC")], kept, typed)

    def results(x, w, layout, kernel_layout):
      keywords = dict(strides=2, padding=1, layout=layout)
      pooled, indices = im2jax.max_pool(x, 3, return_indices=True, **keywords)
      weights = dict(keywords, kernel_layout=kernel_layout)
      depthwise = w[:, :, :1] if w.ndim == 4 else w
      return (
        im2jax.conv(x, w, 2.0, **weights),
        im2jax.conv_transpose(x, w, **weights),
        im2jax.depthwise_conv(x, depthwise, **weights),
        im2jax.avg_pool(x, 2, **keywords),
        im2jax.max_unpool(pooled, indices, (6, 5), layout=layout),
        im2jax.col2im(im2jax.im2col(x, 3, **keywords), (6, 5), 3, **keywords),
      )

    kernel, kernel_layout = (w, "HWIO") if "C" in typed else (w[..., 0, 0].T, "WH")
    actual = run(results, bare(x), kernel, layout=layout, kernel_layout=kernel_layout)
    for a, e in zip(actual, run(results, x, w, layout=None, kernel_layout="HWIO"), strict=True):
      assert_same(a, bare(np.asarray(e)))

  def test_a_signal(self):
    x, w = whole_numbers(9), whole_numbers(4, seed=1)
    assert_same(run(im2jax.conv, x, w[::-1], padding="FULL", layout="W"), np.convolve(x, w))
    assert_same(run(im2jax.im2col, x, window=4, layout="W"), sliding_window_view(x, 4))

  @parameterized.parameters(
    (im2jax.im2col, dict(window=3)),
    (im2jax.im2col, dict(window=(3, 3))),
    (im2jax.im2col, dict(window=1, strides=2)),
    (im2jax.im2col, dict(window=1, padding=1)),
    (im2jax.max_pool, dict(window=2)),
    (im2jax.conv, dict(w=np.ones((6, 3)), strides=2)),
    (im2jax.conv, dict(w=np.ones((3, 3)))),
    (im2jax.conv_transpose, dict(w=np.ones((6, 3)), output_padding=1)),
  )
  def test_a_bare_image_needs_its_layout(self, function, keywords):
    with self.assertRaisesRegex(ValueError, 'pass layout="HW"'):
      function(IMAGE, **keywords)

  def test_no_spatial_axis_is_still_a_matrix_product(self):
    assert_same(im2jax.conv(IMAGE, IMAGE.T, strides=1, padding=0), IMAGE @ IMAGE.T)

  def test_a_bare_image_needs_a_bare_kernel(self):
    with self.assertRaisesRegex(ValueError, r"bare window with 2 axes.*\(3, 3, 1, 1\)"):
      im2jax.conv(IMAGE, np.ones((3, 3, 1, 1)), layout="HW")


X, W = operands((2, 8, 7, 6), (3, 2, 6, 4))
NCHW, OIHW = relaid(X, "NHWC", "NCHW"), relaid(W, "HWIO", "OIHW")
Y = slide(X, W)
ADVICE = {
  "pytorch_weights": (X, OIHW, {}, Y),
  "flax_weights": (NCHW, W, dict(layout="NCHW"), relaid(Y, "NHWC", "NCHW")),
  "pytorch_arrays": (NCHW, OIHW, {}, relaid(Y, "NHWC", "NCHW")),
  "channels_first": (NCHW, W, {}, relaid(Y, "NHWC", "NCHW")),
  "a_kernel_that_fits_both_ways": (
    NCHW[:, :3],
    W[:, [0, 1, 1], :3],
    {},
    relaid(slide(X[..., :3], W[:, [0, 1, 1], :3]), "NHWC", "NCHW"),
  ),
  "channels_last": (X, OIHW, dict(layout="NCHW"), Y),
  "one_image": (NCHW[0], W, dict(layout="HWC"), relaid(Y[0], "HWC", "CHW")),
  "groups": (X, W[:, :, :3], {}, slide(X, W[:, :, :3], groups=2)),
  "bare": (IMAGE, WINDOW, {}, signal.correlate(IMAGE, WINDOW, "valid")),
  "signal": (IMAGE[0], WINDOW[0], {}, np.correlate(IMAGE[0], WINDOW[0])),
  **{
    name: (
      IMAGE,
      WINDOW,
      dict(layout="HW", padding="SAME", pad_mode=name),
      ndimage.correlate(IMAGE, WINDOW, mode=mode),
    )
    for name, mode in dict(
      nearest="nearest",
      mirror="mirror",
      symm="reflect",
      circular="wrap",
      replicate="nearest",
      zeros="constant",
      fill="constant",
    ).items()
  },
}


class AdviceTest(parameterized.TestCase):
  @parameterized.named_parameters((name, *row) for name, row in ADVICE.items())
  def test_following_the_errors_gives_the_right_numbers(self, x, w, keywords, expected):
    mended = dict(keywords)
    for _ in range(3):
      try:
        y = run(im2jax.conv, x, w, **mended)
        break
      except ValueError as error:
        text = re.sub(r'="\w+" is called ', "=", str(error).split("). ")[-1])
        for name, value in re.findall(r'(\w+)="?(\w+)', text):
          mended[name] = int(value) if value.isdigit() else value
    self.assertNotEqual(mended, keywords)
    assert_same(y, expected)


if __name__ == "__main__":
  absltest.main()
