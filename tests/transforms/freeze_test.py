"""`freeze`: the same results, with the work on the constants done once."""

import concurrent.futures
import functools
import re

from absl.testing import absltest, parameterized
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
import numpy as np

import im2jax
from tests.support.cases import make_case, random_case
from tests.support.machines import as_on

CASE = make_case((12, 12), 3, batch=4, channels=24, features=16, padding=1, layout="first")
WIDE = make_case((28, 28), 3, batch=1, channels=128, features=128, padding=1, layout="first")


def model(params, x):
  kernel = jax.jit(lambda w, x: (jnp.flip(w, 2) * 2, x + 1))
  w, x = kernel(params["w"], x)
  return {"y": jax.nn.relu(CASE.lax()(x, w) + jnp.cumsum(params["b"])[:, None, None]), "kind": "y"}


def plain(params, x):
  return model(params, x)["y"]


def operands():
  x, w = CASE.operands()
  return {"w": w, "b": np.arange(16, dtype=np.float32)}, x


def lowered(serve, *args):
  """The program of the last shape that was served."""
  serve(*args)
  program, prepared = [*serve._programs.values()][-1]
  return program.run.lower(prepared, [*args]).as_text()


class FreezeTest(parameterized.TestCase):
  @parameterized.parameters(range(800, 812))
  def test_random_geometry(self, seed):
    case, strategy = random_case(seed), ("auto", "im2col", "full")[seed % 3]
    x, w = case.operands()
    serve = im2jax.freeze(lambda w, x: case.lax()(x, w), w, strategy=strategy)
    np.testing.assert_array_equal(serve(x), case.expected(x, w))

  @parameterized.parameters(jnp.bfloat16, np.int8)
  def test_narrow_types(self, dtype):
    x, w = CASE.operands(dtype)
    zero = dict(x_zero_point=3) if dtype == np.int8 else {}
    conv = functools.partial(im2jax.conv, layout="NCHW", padding=1, **zero)
    np.testing.assert_array_equal(im2jax.freeze(lambda x: conv(x, w))(x), conv(x, w), strict=True)

  def test_work_on_the_constants_is_left_out_and_they_stay_arguments(self):
    params, x = operands()
    serve = im2jax.freeze(model, params)
    self.assertEqual(serve(x)["kind"], "y")
    np.testing.assert_array_equal(serve(x)["y"], plain(params, x))
    self.assertNotRegex(lowered(serve, x), r'stablehlo.reverse|reduce_window|16x24x3x3|dense<"0x')
    self.assertRegex(jax.jit(plain).lower(params, x).as_text(), "stablehlo.reverse")

  @as_on(instructions=())  # With AVX-512, tiles are estimated to be faster.
  def test_a_kernel_is_at_winograds_points_beforehand_and_explain_counts_it(self):
    x, w = WIDE.operands()
    serve = im2jax.freeze(lambda w, x: WIDE.lax()(x, w), w, strategy="im2col", fast_math=True)
    report = im2jax.explain(serve)(jax.ShapeDtypeStruct(x.shape, x.dtype))
    self.assertEqual(report[0].schedule, "winograd")
    self.assertEmpty(serve._prepared)
    np.testing.assert_allclose(serve(x), WIDE.expected(x, w), atol=0.01)
    self.assertNotRegex(lowered(serve, x), "128x128x3x3|3x3x128x128")
    stated = int(re.search(r"constants: ([\d,]+) bytes", str(report))[1].replace(",", ""))
    self.assertEqual(stated, sum(array.nbytes for array in serve._prepared.values()))
    self.assertGreater(stated, w.nbytes)

  def test_each_shape_is_traced_once_and_shapes_share_a_kernel(self):
    (x, w), calls = CASE.operands(), []
    serve = im2jax.freeze(
      lambda w, x: calls.append(x.shape) or CASE.lax()(x, 2 * w), w, strategy="full"
    )
    for images in (x, x[:2], x, x[:2]):
      np.testing.assert_array_equal(serve(images), CASE.lax()(images, 2 * w))
    self.assertLen(calls, 2)
    self.assertLen([array for array in serve._prepared.values() if array.size == w.size], 1)

  def test_constants_that_only_look_alike_are_not_shared(self):
    serve = im2jax.freeze(lambda w, x: (x / (w * 0.0), x / (w * -0.0)), jnp.ones(2))
    np.testing.assert_array_equal(serve(jnp.ones(2)), [[np.inf] * 2, [-np.inf] * 2])

  def test_it_holds_the_values_that_it_was_given(self):
    params, x = operands()
    expected, params["b"] = plain(params, x), jnp.asarray(params["b"])
    serve = im2jax.freeze(plain, params)
    params["w"][:] = 0
    params["b"].delete()
    np.testing.assert_array_equal(serve(x), expected)

  def test_transformations(self):
    params, x = operands()
    serve, theirs = im2jax.freeze(plain, params), functools.partial(plain, params)
    mesh = jax.make_mesh((2,), ("n",))
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 24, 12, 12"), x.dtype)
    for transform in (
      lambda f: jax.jit(f)(x),
      lambda f: jax.jit(lambda: f(x))(),
      lambda f: jax.vmap(f)(x.reshape(2, 2, *x.shape[1:])),
      lambda f: jax.grad(lambda x: (f(x) * 2).sum())(x),
      lambda f: jax.jvp(f, (x,), (x,))[1],
      lambda f: jax.export.export(jax.jit(f))(x).call(x),
      lambda f: jax.export.export(jax.jit(f))(symbolic).call(x),
      lambda f: f(jax.device_put(x, NamedSharding(mesh, PartitionSpec("n")))),
      lambda f: f(x),
    ):
      np.testing.assert_array_equal(transform(serve), transform(theirs))

  def test_settings_numbers_keys_and_effects(self):
    seen = []

    def fn(w, key, x, scale, *, negate):
      jax.debug.callback(seen.append, w.sum())
      return (-1 if negate else 1) * scale * x + jax.random.bits(key) % 2 * 0, w, 7.0

    serve = im2jax.freeze(fn, np.ones(3, np.float32), jax.random.key(0))
    results = [serve(np.float32(2), n, negate=b) for n, b in ((1, True), (3, True), (3, False))]
    self.assertEqual([(y, w.sum(), n) for y, w, n in results], [(-2, 3, 7), (-6, 3, 7), (6, 3, 7)])
    jax.effects_barrier()
    self.assertEqual((seen, len(serve._programs)), ([3] * 3, 2))

  def test_a_module_from_several_threads(self):
    layer, x = eqx.nn.Conv2d(3, 4, 3, key=jax.random.key(0)), np.ones((3, 9, 8), np.float32)
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
      for y in threads.map(im2jax.freeze(layer), [x] * 4):
        np.testing.assert_allclose(y, layer(x), atol=1e-5)

  def test_a_tracer_is_no_constant(self):
    for misuse in (
      lambda w: im2jax.freeze(jnp.add, w),
      lambda w: im2jax.freeze(lambda x: x + w)(1.0),
    ):
      with self.assertRaisesRegex(TypeError, "freeze: a constant is a tracer.*im2jax.rewrite"):
        jax.jit(misuse)(1.0)


if __name__ == "__main__":
  absltest.main()
