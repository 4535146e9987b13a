"""Reads the jaxprs: our primitives before expansion, gathers and contractions after it."""

import re
from unittest import mock

from absl.testing import absltest, parameterized
import jax
from jax.extend import core
import jax.numpy as jnp
import numpy as np

import im2jax
from im2jax._src.planning import cost
from tests.support.cases import make_case, random_case
from tests.support.programs import equations

_OHWI = ((0, 3, 1, 2), (0, 3, 1, 2), (0, 3, 1, 2))
_SIZES = dict(sizes=(16, 16), window=3, channels=4, features=16)
_DILATED_MAP = (
  "(d0, d1 floordiv 12 + (d2 floordiv 12) * 2, d1 mod 12 + ((d2 mod 12) floordiv 4) * 2, d2 mod 4)"
)

# The column shapes and index maps of MLIR's img2col.
MLIR_CASES = (
  (
    "nhwc_hwcf",
    make_case(**_SIZES, batch=1),
    (1, 196, 36),
    "(d0, d1 floordiv 14 + d2 floordiv 12, d1 mod 14 + (d2 mod 12) floordiv 4, d2 mod 4)",
  ),
  ("nhwc_hwcf_dilated", make_case(**_SIZES, batch=1, dilation=2), (1, 144, 36), _DILATED_MAP),
  (
    "nhwc_fhwc_dilated",
    make_case(**_SIZES, batch=1, dilation=2, layout=_OHWI),
    (1, 144, 36),
    _DILATED_MAP,
  ),
  (
    "nchw_fchw",
    make_case(**_SIZES, batch=8, layout="first"),
    (8, 36, 196),
    "(d0, d1 floordiv 9, d2 floordiv 14 + (d1 mod 9) floordiv 3, d2 mod 14 + d1 mod 3)",
  ),
  (
    "nchw_fchw_dilated",
    make_case(**_SIZES, batch=8, dilation=2, layout="first"),
    (8, 36, 144),
    "(d0, d1 floordiv 9, d2 floordiv 12 + ((d1 mod 9) floordiv 3) * 2, d2 mod 12 + (d1 mod 3) * 2)",
  ),
  (
    "depthwise",
    make_case((16, 16), 3, batch=2, channels=1, features=1, groups=4, stride=2),
    (8, 49, 9),
    "(d0 floordiv 4, (d1 floordiv 7) * 2 + d2 floordiv 3, (d1 mod 7) * 2 + d2 mod 3, d0 mod 4)",
  ),
)

PRIMITIVES = (
  ("dense", "im2jax_conv", make_case((9, 8), 3, channels=16, features=16, padding=1)),
  ("grouped", "im2jax_conv", make_case((9, 8), 3, channels=16, features=16, groups=2)),
  ("depthwise", "im2jax_depthwise_conv", make_case((9, 8), 3, channels=1, features=1, groups=4)),
  ("transposed", "im2jax_conv_transpose", make_case((9, 8), 4, channels=16, features=16, holes=2)),
)


def named(jaxpr, name):
  return [eqn for eqn in equations(jaxpr) if eqn.primitive.name == name]


def evaluate_map(index_map, shape):
  results = index_map.split(" -> ")[1].replace("floordiv", "//").replace("mod", "%")
  indices = eval(results[:-1] + ",)", dict(zip(("d0", "d1", "d2"), np.indices(shape), strict=True)))
  return tuple(np.broadcast_to(index, shape) for index in indices)


def gathered_columns(jaxpr, *operands):
  """The value of the one gather in a decomposed convolution."""
  (take,) = (eqn for eqn in jaxpr.eqns if eqn.params.get("name") == "_take")
  values = dict(zip(jaxpr.jaxpr.invars, operands, strict=True))
  for eqn in jaxpr.eqns[: jaxpr.eqns.index(take) + 1]:
    inputs = [v.val if isinstance(v, core.Literal) else values[v] for v in eqn.invars]
    outputs = eqn.primitive.bind(*inputs, **eqn.params)
    values.update(zip(eqn.outvars, jax.tree.leaves(outputs), strict=True))
  return values[take.outvars[0]]


class DecomposeTest(parameterized.TestCase):
  @parameterized.named_parameters(*PRIMITIVES)
  def test_each_variant_has_its_primitive(self, primitive, case):
    for fn in (case.ours(), im2jax.rewrite(case.lax())):
      jaxpr = jax.make_jaxpr(fn)(*case.operands())
      self.assertEqual([eqn.primitive.name for eqn in jaxpr.eqns], [primitive])

  @parameterized.named_parameters(*MLIR_CASES)
  def test_full_is_mlirs_img2col(self, case, shape, index_map):
    (record,) = im2jax.explain(case.lax(), strategy="full")(*case.operands())
    self.assertEqual(record.column_shape, shape)
    self.assertEqual(record.column_bytes, 4 * np.prod(shape))
    self.assertEqual(record.index_map, f"(d0, d1, d2) -> {index_map}")
    jaxpr = im2jax.decompose(case.lax(), strategy="full")(*case.operands())
    self.assertEqual([eqn.outvars[0].aval.shape for eqn in named(jaxpr, "gather")], [shape])
    self.assertLen(named(jaxpr, "dot_general"), 1)

  @parameterized.parameters(range(400, 412))
  def test_printed_index_map_is_the_gathers(self, seed):
    case = random_case(seed)
    _, w = case.operands()
    x = 1 + np.arange(np.prod(case.x_shape), dtype=np.float32).reshape(case.x_shape)
    config = [(0, 0, 0)] * x.ndim
    spatial = case.arguments["dimension_numbers"].lhs_spec[2:]
    for axis, sides, holes in zip(
      spatial, case.arguments["padding"], case.arguments["lhs_dilation"], strict=True
    ):
      config[axis] = (*sides, holes - 1)
    padded = np.asarray(jax.lax.pad(x, np.float32(0), config))

    (record,) = im2jax.explain(case.lax())(x, w)
    jaxpr = im2jax.decompose(case.lax(), strategy="full")(x, w)
    expected = padded[evaluate_map(record.index_map, record.column_shape)]
    np.testing.assert_array_equal(
      jax.jit(lambda x, w: gathered_columns(jaxpr, x, w))(x, w), expected, strict=True
    )

  @parameterized.product(row=PRIMITIVES, strategy=["full", "im2col"])
  def test_no_convolution_is_left(self, row, strategy):
    variant, _, case = row
    x, w = case.operands()

    def step(convolve):
      return jax.value_and_grad(lambda x, w: (convolve(x, w) ** 2).sum(), (0, 1))

    jaxpr = im2jax.decompose(step(case.lax()), strategy=strategy)(x, w)
    core.check_jaxpr(jaxpr.jaxpr)
    names = {eqn.primitive.name for eqn in equations(jaxpr)}
    self.assertEmpty([name for name in names if re.match("conv_|im2jax|scatter", name)])
    if strategy == "full" or variant != "depthwise":
      self.assertContainsSubset({"gather", "dot_general"}, names)
    exported = jax.export.export(
      jax.jit(step(case.ours(strategy=strategy))), platforms=["cpu", "cuda", "tpu"]
    )
    self.assertNotIn("stablehlo.convolution", exported(x, w).mlir_module())

  @parameterized.named_parameters(*PRIMITIVES)
  def test_decomposed_jaxpr_computes_the_convolution(self, _, case):
    x, w = case.operands()
    (y,) = jax.jit(core.jaxpr_as_fun(im2jax.decompose(case.lax())(x, w)))(x, w)
    np.testing.assert_array_equal(y, case.expected(x, w))

  def test_one_by_one_needs_no_gather(self):
    case = make_case((9, 8), 1, channels=96, features=24)
    jaxpr = im2jax.decompose(case.lax())(*case.operands())
    self.assertEmpty(named(jaxpr, "gather"))
    self.assertLen(named(jaxpr, "dot_general"), 1)

  def test_transposed_multiplies_no_inserted_zero(self):
    case = make_case((8, 8), 4, channels=16, features=16, holes=4, padding=3)
    products = 0
    for eqn in named(im2jax.decompose(case.lax())(*case.operands()), "dot_general"):
      (contracted, _), _ = eqn.params["dimension_numbers"]
      products += eqn.outvars[0].aval.size * np.prod(
        [eqn.invars[0].aval.shape[i] for i in contracted]
      )
    self.assertEqual(products, np.prod(case.x_shape) * 4 * 4 * 16)

  def test_the_jaxpr_of_narrow_floats_has_a_gradient(self):
    x, w = np.ones((2, 9, 16), jnp.bfloat16), np.ones((3, 16, 4), jnp.bfloat16)
    closed = im2jax.decompose(im2jax.conv, max_column_bytes=1000)(x, w)
    gradient = jax.grad(lambda x: jax.core.eval_jaxpr(closed.jaxpr, closed.consts, x, w)[0].sum())
    np.testing.assert_array_equal(gradient(x)[0, :, 0], [4, 8, 12, 12, 12, 12, 12, 8, 4])

  def test_auto_shows_the_convolution_that_it_keeps(self):
    x, w = np.ones((8, 56, 56, 64), np.float32), np.ones((3, 3, 64, 64), np.float32)
    with mock.patch.object(cost, "seconds", lambda schedule, _: 1 + (schedule.name != "xla")):
      jaxpr = im2jax.decompose(im2jax.conv, strategy="auto", max_column_bytes=2**29 + 1)(x, w)
    self.assertEqual(str(jaxpr).count("conv_general_dilated"), 1)


if __name__ == "__main__":
  absltest.main()
