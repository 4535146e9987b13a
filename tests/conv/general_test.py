"""`conv_general_dilated` against the NumPy definition, and against lax at its edges."""

from absl.testing import absltest, parameterized
import chex
import jax
from jax import lax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest

import im2jax
from tests.support.cases import assert_matches_definition, make_case, random_case

VARIANTS = {
  "dense": make_case((6, 5), (3, 2), stride=(2, 1), padding=1),
  "grouped": make_case((6, 5), (2, 3), groups=2, dilation=(2, 1), padding=1, layout="first"),
  "depthwise": make_case((6, 5), (3, 2), channels=1, features=2, groups=3, padding=1, stride=2),
  "transposed": make_case((4, 3), (3, 2), holes=2, padding=1),
}

EDGES = {
  "no_images": make_case((5, 4), 3, batch=0),
  "no_features": make_case((5, 4), 3, features=0),
  "no_channels": make_case((5, 4), 3, channels=0),
  "no_pixels": make_case((0, 4), 3),
  "only_padding": make_case((0, 4), 3, padding=2),
  "cropped_to_padding": make_case((3,), 2, padding=[(-3, 4)]),
  "kernel_larger_than_input": make_case((2, 4), 3),
  "no_spatial_axes": make_case((), (), groups=2),
  "four_spatial_axes": make_case((3, 4, 2, 3), (2, 3, 1, 2), padding=1),
  "crop_after_dilation": make_case((5, 4), 2, holes=(3, 2), padding=[(-4, -1), (1, -2)]),
  "kernel_smaller_than_holes": make_case((4,), 2, holes=5),
}


class DefinitionTest(parameterized.TestCase):
  @parameterized.parameters(range(14))
  @pytest.mark.slow
  def test_random_geometry(self, seed):
    assert_matches_definition(random_case(seed), strategy="im2col")

  @parameterized.parameters(range(100, 108))
  @pytest.mark.slow
  def test_random_geometry_with_full_columns(self, seed):
    assert_matches_definition(random_case(seed), strategy="full")

  @parameterized.parameters(range(200, 208))
  @pytest.mark.slow
  def test_random_geometry_with_auto(self, seed):
    assert_matches_definition(random_case(seed), strategy="auto")

  @parameterized.parameters(range(300, 306))
  @pytest.mark.slow
  def test_random_geometry_in_little_memory(self, seed):
    assert_matches_definition(random_case(seed), max_column_bytes=(16, 200, 3000)[seed % 3])

  @parameterized.product(name=list(EDGES), strategy=["full", "im2col"])
  def test_edge(self, name, strategy):
    case = EDGES[name]
    x, w = case.operands()
    chex.assert_equal_shape([case.expected(x, w), jax.eval_shape(case.lax(), x, w)])
    assert_matches_definition(case, strategy=strategy)

  @parameterized.parameters("full", "im2col", "auto")
  def test_negative_padding_where_lax_is_wrong(self, strategy):
    # A window that "auto" would give to XLA, and so few channels that XLA:CPU takes Eigen's path.
    case = make_case((15, 9), 3, batch=1, channels=8, features=8, padding=[0, (-5, 1)])
    assert_matches_definition(case, strategy=strategy)

  @parameterized.parameters("full", "im2col", "auto")
  def test_small_imaginary_part_survives(self, strategy):
    x, w = jnp.full((1, 1, 1), 1 + 1e-8j), jnp.ones((1, 1, 1), jnp.complex64)
    y = im2jax.conv_general_dilated(x, w, (1,), "VALID", strategy=strategy)
    np.testing.assert_array_equal(y, x)


class TypesTest(parameterized.TestCase):
  @parameterized.product(
    name=["dense", "depthwise", "transposed"],
    dtype=["bool", "int8", "uint8", "int16", "uint32", "float16", "bfloat16", "complex64"],
  )
  def test_dtype(self, name, dtype):
    case = VARIANTS[name]
    x, w = case.operands(jnp.dtype(dtype))
    if dtype == "bool":
      x = x & (np.random.default_rng(0).random(x.shape) < 0.1)
    elif "int" in dtype:
      x, w = x * x.dtype.type(41), w * w.dtype.type(37)  # Large enough for 8 and 16 bits to wrap.
    y = jax.jit(case.ours())(x, w)
    np.testing.assert_array_equal(y, case.expected(x, w).astype(x.dtype), strict=True)

  @parameterized.parameters("float64", "int64", "complex128")
  def test_x64(self, dtype):
    case = VARIANTS["grouped"]
    x, w = case.operands(dtype)
    x = x * (2**40 + 1)
    with jax.enable_x64():
      np.testing.assert_array_equal(case.ours()(x, w), case.expected(x, w), strict=True)

  @parameterized.product(
    name=["dense", "depthwise"],
    types=[
      ("int8", "int32"),
      ("uint8", "uint32"),
      ("int8", "int16"),
      ("int16", "float32"),
      ("bfloat16", "float32"),
      ("float8_e4m3fn", "float32"),
    ],
  )
  def test_preferred_element_type(self, name, types):
    case, (operand, result) = VARIANTS[name], map(jnp.dtype, types)
    x, w = case.operands(operand)
    y = jax.jit(case.ours(preferred_element_type=result))(x, w)
    np.testing.assert_array_equal(y, case.expected(x, w).astype(result), strict=True)

  @parameterized.product(dtype=["float16", "bfloat16"], strategy=["full", "im2col", "auto"])
  def test_half_precision_accumulates_wide(self, dtype, strategy):
    x = jnp.ones((1, 2, 2048), dtype)
    y = im2jax.conv_general_dilated(x, x, (1,), "VALID", strategy=strategy)
    self.assertEqual(float(y[0, 0, 0]), 4096)

  @parameterized.named_parameters(
    ("unequal_dtypes", dict(rhs=np.ones((4, 2, 3), np.float16))),
    ("named_padding_with_holes", dict(padding="SAME", lhs_dilation=(2,))),
    (
      "both_group_counts",
      dict(rhs=np.ones((4, 1, 3), np.float32), feature_group_count=2, batch_group_count=2),
    ),
    ("wrong_channels", dict(rhs=np.ones((4, 3, 3), np.float32))),
    ("narrower_result", dict(preferred_element_type=np.float16)),
  )
  def test_refuses_what_lax_refuses(self, changes):
    x, w = np.ones((2, 2, 5), np.float32), np.ones((4, 2, 3), np.float32)
    arguments = dict(lhs=x, rhs=w, window_strides=(1,), padding="VALID") | changes
    with self.assertRaises((TypeError, ValueError)) as expected:
      lax.conv_general_dilated(**arguments)
    with self.assertRaises(type(expected.exception)) as actual:
      im2jax.conv_general_dilated(**arguments)
    self.assertEqual(str(actual.exception), str(expected.exception))


class TransformsTest(parameterized.TestCase):
  @parameterized.parameters(*VARIANTS)
  def test_derivatives_to_second_order(self, name):
    case = VARIANTS[name]
    with jax.enable_x64():
      jax.test_util.check_grads(case.ours(), case.operands(np.float64), 2, modes=("fwd", "rev"))

  @parameterized.product(name=list(VARIANTS), axes=[(1, None), (None, 2), (0, 1)])
  def test_vmap(self, name, axes):
    case = VARIANTS[name]
    pairs = [case.operands(seed=seed) for seed in (0, 10, 20)]
    pairs = [[pair[i] if axes[i] is not None else pairs[0][i] for i in (0, 1)] for pair in pairs]
    stacked = [
      pairs[0][i] if axis is None else np.stack([pair[i] for pair in pairs], axis)
      for i, axis in enumerate(axes)
    ]
    actual = jax.jit(jax.vmap(case.ours(), axes))(*stacked)
    np.testing.assert_array_equal(actual, [case.expected(*pair) for pair in pairs])


if __name__ == "__main__":
  absltest.main()
