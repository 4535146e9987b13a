"""Exported programs take any batch and image size, and need no im2jax to run."""

import functools
import pathlib
import subprocess
import sys
import tempfile

from absl.testing import absltest, parameterized
import chex
import jax
from jax import export
import numpy as np
import pytest

import im2jax
from tests.support.variants import OPTIONS, VARIANTS, lax_conv

pytestmark = pytest.mark.slow

PLATFORMS = ("cpu", "cuda", "tpu")
CONVOLUTION = r"stablehlo\.(convolution|dynamic_conv)"

RUN_SERIALIZED = """
import pathlib, sys
import jax, numpy as np

for folder in pathlib.Path(sys.argv[1]).iterdir():
  exported = jax.export.deserialize(bytearray((folder / "program").read_bytes()))
  results = exported.call(*np.load(folder / "operands.npz").values())
  np.savez(folder / "results.npz", *jax.tree.leaves(results))
assert "im2jax" not in sys.modules
"""


def images(shape="n, h, w, 4", smallest=3, dtype=np.float32):
  constraints = [f"{name} >= {smallest}" for name in "hw" if name in shape]
  return jax.ShapeDtypeStruct(export.symbolic_shape(shape, constraints=constraints), dtype)


def exported(variant, fn, platforms=("cpu",), **sizes):
  x, w = images(**sizes, dtype=variant.dtype), variant.operands()[1]
  with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
    return export.export(jax.jit(variant.with_gradients(fn)), platforms=platforms)(x, w)


@functools.cache
def expected(variant, batch=3, sizes=(6, 5)):
  return jax.jit(variant.with_gradients(variant.lax))(*variant.operands(batch, sizes))


class ExportTest(parameterized.TestCase):
  def test_every_variant_runs_in_a_process_without_im2jax(self):
    root = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
    for name, variant in VARIANTS.items():
      program = exported(variant, variant.ours, PLATFORMS)
      self.assertNotRegex(program.mlir_module(), CONVOLUTION)
      (root / name).mkdir()
      (root / name / "program").write_bytes(program.serialize())
      np.savez(root / name / "operands.npz", *variant.operands(3, (6, 5)))
    subprocess.run([sys.executable, "-c", RUN_SERIALIZED, root], check=True, cwd=root, timeout=600)
    for name, variant in VARIANTS.items():
      with np.load(root / name / "results.npz") as results:
        chex.assert_trees_all_equal(list(results.values()), jax.tree.leaves(expected(variant)))

  @parameterized.parameters("looped", "full")
  def test_one_program_takes_several_sizes(self, options):
    variant = VARIANTS["grouped"]
    program = exported(variant, functools.partial(variant.ours, **OPTIONS[options]))
    for sizes in ((3, (6, 5)), (1, (3, 3))):
      chex.assert_trees_all_equal(
        program.call(*variant.operands(*sizes)), expected(variant, *sizes)
      )

  @parameterized.parameters(
    (im2jax.conv_transpose, dict(output_shape=(7,))),
    (im2jax.conv_transpose, dict()),
    (im2jax.conv_transpose, dict(padding="SAME")),
    (im2jax.conv_transpose, dict(padding="SAME", strides=2)),
    (im2jax.conv, dict(padding="CAUSAL")),
  )
  def test_padding_that_depends_on_symbolic_sizes(self, function, arguments):
    x, w = (
      np.float32([1, 2, 3, 4, 5]).reshape(1, 5, 1),
      np.float32([1, 20, 300, 4000]).reshape(4, 1, 1),
    )
    n, k = export.symbolic_shape("n, k", constraints=["k >= 2", "n >= k"])
    specs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((1, n, 1), (k, 1, 1))]
    fn = jax.jit(functools.partial(function, **arguments))
    np.testing.assert_array_equal(export.export(fn)(*specs).call(x, w), fn(x, w), strict=True)

  def test_reflecting_a_symbolic_amount_is_refused(self):
    fn = functools.partial(im2jax.conv, padding="SAME", strides=2, pad_mode="reflect")
    with self.assertRaisesRegex(ValueError, "Give padding as numbers"):
      jax.eval_shape(fn, images(smallest=6), np.ones((3, 3, 4, 2), np.float32))

  def test_same_padding_that_depends_on_the_size(self):
    variant = VARIANTS["depthwise"]
    f = functools.partial(variant.lax, window_strides=(2, 2))
    program = exported(variant, im2jax.rewrite(f), PLATFORMS, shape="n, h, 4, 4", smallest=1)
    for height in (1, 6):
      x, w = variant.operands(2, (height, 4))
      chex.assert_trees_all_equal(program.call(x, w), jax.jit(variant.with_gradients(f))(x, w))

  @parameterized.named_parameters(
    ("strided", im2jax.conv, (3, 2, 4, 3), dict(strides=2, padding="SAME")),
    ("reflected", im2jax.conv, (3, 2, 4, 3), dict(padding=1, pad_mode="reflect")),
    ("depthwise", im2jax.depthwise_conv, (3, 2, 4, 2), dict(padding="CAUSAL", dilation=2)),
    ("transposed", im2jax.conv_transpose, (3, 2, 4, 3), dict(strides=2, padding="SAME")),
  )
  def test_functions_for_people(self, function, w_shape, arguments):
    f = jax.jit(functools.partial(function, **arguments))
    x, _ = VARIANTS["dense"].operands()
    w = np.arange(np.prod(w_shape), dtype=np.float32).reshape(w_shape)
    symbolic = images("n, h, 4, 4")
    np.testing.assert_array_equal(export.export(f)(symbolic, w).call(x, w), f(x, w))

  def test_vmap_with_padding_that_depends_on_the_size(self):
    x, w = VARIANTS["dense"].operands()
    f = functools.partial(lax_conv, window_strides=(2, 3))
    symbolic = images("m, 4, h, 4, 4")
    program = export.export(jax.jit(jax.vmap(im2jax.rewrite(f), (0, None))))(symbolic, w)
    np.testing.assert_array_equal(program.call(x[None], w)[0], f(x, w))

  def test_each_platform_gets_its_own_schedule(self):
    variant = VARIANTS["depthwise"]
    f, w = jax.jit(im2jax.rewrite(variant.lax)), variant.operands()[1]
    for platform, keeps_xla in (("cpu", False), ("cuda", True), ("tpu", True)):
      program = export.export(f, platforms=[platform])(images("n, 32, 32, 4"), w)
      self.assertEqual("stablehlo.convolution" in program.mlir_module(), keeps_xla, platform)

  def test_serialized_program_is_differentiable(self):
    variant = VARIANTS["dense"]
    x, w = variant.operands(3, (6, 5))
    symbolic = images("n, 6, 5, 4")
    serialized = export.export(jax.jit(variant.ours))(symbolic, w).serialize(vjp_order=1)
    loaded = export.deserialize(serialized)
    self.assertNotRegex(loaded.vjp().mlir_module(), CONVOLUTION)
    results = variant.with_gradients(loaded.call)(x, w)
    chex.assert_trees_all_equal(results, expected(variant))

  def test_explain_and_decompose_take_symbolic_sizes(self):
    x = jax.ShapeDtypeStruct(export.symbolic_shape("n, h, w, 4"), np.float32)
    w = jax.ShapeDtypeStruct((3, 2, 4, 3), np.float32)
    report = im2jax.explain(lax_conv)(x, w)
    self.assertEqual(report[0].column_shape, (x.shape[0], x.shape[1] * x.shape[2], 24))
    self.assertIn("symbolic", str(report))
    self.assertNotRegex(str(im2jax.decompose(lax_conv)(x, w)), "im2jax|conv_general")


if __name__ == "__main__":
  absltest.main()
