"""`tiled`: what it follows, its passes and memory, JAX's transforms, and its errors."""

import functools
import warnings

from absl.testing import absltest, parameterized
import chex
import jax
from jax import lax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding
import numpy as np
import pytest

import im2jax
from im2jax import ndimage
from tests.support.arrays import whole_numbers
from tests.support.programs import equations
from tests.support.strip_programs import runs_in_strips

X, W = whole_numbers((4, 21, 6, 2), np.float32), whole_numbers((3, 3, 2, 2), np.float32)


def conv(x, w=W, **keywords):
  numbers = ("NHWC", "HWIO", "NHWC")
  return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, numbers, **keywords)


def network(w, x):
  return conv(jax.nn.relu(conv(x, w)), w) + x


def normalized(w, x):
  for _ in range(3):
    x = jax.nn.relu(jax.nn.standardize(conv(x, w), (1, 2)))
  return x


def resized(function, method, up, down=1, **keywords):
  return lambda x: function(x, (4, x.shape[1] * up // down, 12, 2), method, **keywords)


@jax.custom_vjp
def straight_through(x):
  return jnp.round(x / 3)


straight_through.defvjp(lambda x: (straight_through(x), None), lambda _, g: (g,))

FOLLOWED = {
  "int8": lambda x: conv(x.astype("int8"), W.astype("int8"), preferred_element_type="int32"),
  "zero_points": lambda x: im2jax.conv(
    x.astype("uint8"), jnp.tile(W, 4).astype("int8"), padding=1, x_zero_point=7, w_zero_point=2
  ),
  "pad_value": lambda x: im2jax.conv(x, W, padding=2, pad_value=3),
  "conv_transpose": lambda x: im2jax.conv_transpose(x, W, strides=2, padding="SAME"),
  "max_pool": lambda x: im2jax.max_pool(x, 3, strides=2, padding=1, ceil_mode=True),
  "avg_pool": lambda x: im2jax.avg_pool(x, 4, padding=1, count_padding=False),
  "global_pool": lambda x: x * lax.reduce_window(x, 0.0, lax.add, (1, 21, 6, 1), (1,) * 4, "VALID"),
  "adaptive_pool": lambda x: im2jax.adaptive_avg_pool(x, (7, 3)) + im2jax.adaptive_avg_pool(x, 1),
  "gaussian": lambda x: ndimage.gaussian_filter(x, 1.0, axes=(1, 2)),
  "long_gaussian": lambda x: ndimage.gaussian_filter1d(jnp.repeat(x, 4, 1), 11.0, axis=1),
  "integer_mean": lambda x: ndimage.uniform_filter(x.astype("int32"), 3, axes=(1, 2)),
  "mapped_filter": lambda x: jax.vmap(lambda v: ndimage.sobel(v, 0, mode="constant", cval=2))(x),
  "filter_of_each_row": lambda x: jax.vmap(lambda v: ndimage.median_filter(v, 3), 1, 1)(x),
  "generic_filter": lambda x: ndimage.generic_filter(x, jnp.ptp, 3, axes=(1,)),
  "binary_opening": lambda x: ndimage.binary_opening(x[0, ..., 0] > -3),
  "jax_linear": resized(jax.image.resize, "linear", 2),
  "jax_cubic": resized(jax.image.resize, "cubic", 3),
  "jax_smaller": resized(jax.image.resize, "lanczos3", 1, 3),
  "jax_aliased": resized(jax.image.resize, "linear", 1, 3, antialias=False),
  "pytorch_cubic": resized(im2jax.resize, "cubic-pytorch", 2, antialias=False),
  "nearest_smaller": resized(im2jax.resize, "nearest", 1, 3),
  "shifted_out": lambda x: lax.pad(x, 1.0, [(0, 0, 0), (-22, 22, 0), (0, 0, 0), (0, 0, 0)]) + x,
  "holes": lambda x: lax.pad(x, 5.0, [(0, 0, 0), (2, -1, 2), (1, 0, 0), (0, 0, 0)]),
  "split_rows": lambda x: jnp.concatenate(
    [*jnp.split(x, [2, 5], 1)[::2], jnp.ones((4, 3, 6, 2))], 1
  ),
  "frames_as_a_batch": lambda x: conv(x.reshape(-1, 3, 2, 2)).reshape(x.shape),
  "indexing": lambda x: jnp.stack([x[..., [1, 0]], x.at[..., 0].set(1), x[:, :, ::-1]], -1),
  "lookup": lambda x: (
    jnp.arange(50.0)[x.astype(int)] + jnp.take_along_axis(x, x.argmax(2, keepdims=True), 2)
  ),
  "other_axes": lambda x: jnp.fft.fft(jnp.sort(x, 2), axis=3).real + lax.top_k(x, 1)[0].cumsum(0),
  "group_norm": lambda x: jax.nn.standardize(x.transpose(0, 3, 1, 2).reshape(4, 1, -1)).reshape(
    4, 2, 21, 6
  ),
  "softmax": lambda x: jax.nn.softmax(x, 1),
  "last_carry": lambda x: lax.scan(lambda c, row: (row - c, c), 0 * X[:, 0], x.swapaxes(0, 1)),
  "bfloat16_sum": lambda x: x - jnp.repeat(x, 40, 1).astype("bfloat16").sum(1, keepdims=True),
  "pytree": lambda x: {"rows": x.sum(2), "any": (x > 3).any(), "name": "kept", "weak": 1.0},
  "custom_vjp": lambda x: conv(straight_through(x)),
  "fori_loop": lambda x: lax.fori_loop(0, 2, lambda _, x: conv(x), x),
  "sinusoids": lambda x: x + jnp.sin(jnp.outer(jnp.arange(21.0), jnp.array([0.1, 0.2])))[:, None],
}


def temporaries(fn, *args):
  return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def count(name, fn, *args):
  return sum(eqn.primitive.name == name for eqn in equations(jax.make_jaxpr(fn)(*args)))


def arrays_of(fn):
  return jax.jit(lambda *args: [v for v in jax.tree.leaves(fn(*args)) if isinstance(v, jax.Array)])


class TiledTest(parameterized.TestCase):
  def assert_close(self, actual, expected):
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    actual, expected = jax.tree.map(np.float64, (actual, expected))
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=1e-4)

  @parameterized.named_parameters(FOLLOWED.items())
  def test_follows(self, fn):
    with warnings.catch_warnings(action="error"):  # With no memory, whole operands would warn.
      tiled = arrays_of(im2jax.tiled(fn, in_axes=1, strip=3, max_bytes=0))
      self.assert_close(tiled(X), arrays_of(fn)(X))
    self.assertGreater(count("scan", tiled, X), 0)

  def test_other_leaves_and_keywords_pass_through(self):
    tiled = im2jax.tiled(
      lambda x, *, name: (conv(x), name, jnp.where(x > 0, 1.0, 0.0)), in_axes=-3, strip=4
    )
    with jax.checking_leaks():
      y, name, weak = tiled(X, name="kept")
    self.assertIsNone(im2jax.tiled(lambda x: None, in_axes=1, strip=4)(X))
    self.assertEqual((name, weak.weak_type), ("kept", True))
    np.testing.assert_array_equal(y, conv(X))

  def test_arguments_at_two_resolutions(self):
    def fn(inputs, scale):
      small = im2jax.conv(inputs["image"], W, strides=2, padding=1)
      return small * conv(inputs["mask"].transpose(0, 2, 1, 3)) * scale

    inputs = dict(image=X, mask=X[:, :11, :3].transpose(0, 2, 1, 3))
    tiled = im2jax.tiled(fn, in_axes=(dict(image=1, mask=2), None), strip=4, max_bytes=0)
    with warnings.catch_warnings(action="error"):
      np.testing.assert_array_equal(tiled(inputs, 2), fn(inputs, 2))

  @parameterized.named_parameters(
    ("fft", "fft", lambda x: jnp.fft.ifft(jnp.fft.fft(x, axis=1) * 1j, axis=1).imag),
    ("noise", "random_bits", lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)),
    ("sort", "sort", lambda x: jnp.sort(x, 1)),
    (
      "attention",
      "dot_general",
      lambda x: jnp.einsum(
        "nqk,nkwc->nqwc", jax.nn.softmax(jnp.einsum("nqwc,nkwc->nqk", x, x) / 999), x
      ),
    ),
    (
      "wrap",
      "concatenate",
      lambda x: jnp.pad(jnp.repeat(x, 30, 1), [(0, 0), (2, 2), (0, 0), (0, 0)], "wrap"),
    ),
    ("odd_resize", "im2jax_resize", resized(im2jax.resize, "linear", 4, 3)),
  )
  def test_what_mixes_the_axis_runs_whole_and_is_named(self, name, mix):
    def fn(x):
      return conv(mix(conv(x)) / 64)

    tiled = im2jax.tiled(fn, in_axes=1, strip=3, max_bytes=100)
    with self.assertWarnsRegex(UserWarning, rf"tiled: {name} at .*tiled_test.py:\d+ cannot"):
      self.assertTrue(runs_in_strips(tiled, X))
      chex.assert_trees_all_close(jax.jit(tiled)(X), jax.jit(fn)(X), rtol=1e-4, atol=1e-3)

  def test_effects_happen_once_and_in_order(self):
    seen = []

    def fn(x):
      jax.debug.callback(lambda v: seen.append(int(v)), conv(x).sum(), ordered=True)
      jax.debug.callback(lambda: seen.append("last"), ordered=True)
      return conv(x)

    jax.block_until_ready(im2jax.tiled(fn, in_axes=1, strip=3)(X))
    jax.effects_barrier()
    self.assertEqual(seen, [conv(X).sum(), "last"])

  def test_a_ref_is_updated_once(self):
    total = jax.new_ref(jnp.zeros(()))

    def fn(x):
      total[...] += x.sum()
      return conv(x)

    np.testing.assert_array_equal(jax.jit(im2jax.tiled(fn, in_axes=1, strip=3))(X), conv(X))
    self.assertEqual(total[...], X.sum())

  def test_between_passes_arrays_are_kept_if_they_fit(self):
    def layers(max_bytes):
      tiled = im2jax.tiled(normalized, in_axes=(None, 1), strip=3, max_bytes=max_bytes)
      self.assert_close(jax.jit(tiled)(W, X), normalized(W, X))
      return count("im2jax_conv", tiled, W, X)

    self.assertEqual((layers(2**20), layers(0)), (3, 1 + 2 + 3 + 3))

  @pytest.mark.slow
  def test_temporaries_do_not_grow_with_the_length(self):
    def padded(w, x):
      x = jnp.where(x > 0, x, jnp.zeros_like(x)) + jnp.arange(x.shape[1])[:, None, None]
      return normalized(w, network(w, jnp.pad(x, [(0, 0), (3, 3), (0, 0), (0, 0)], "reflect")))

    w, tiled = (
      np.ones((3, 3, 32, 32), "f4"),
      im2jax.tiled(padded, in_axes=(None, 1), max_bytes=2**25),
    )
    sizes = [
      temporaries(tiled, w, jax.ShapeDtypeStruct((1, n, 1000, 32), "f4")) for n in (1000, 10000)
    ]
    self.assertEqual(*sizes)
    self.assertLess(sizes[0], 2**25)

  def test_a_long_skip_connection_is_a_ring(self):
    def fn(x):
      return x + jnp.pad(x, [(0, 37), (0, 0)])[37:] * jnp.pad(x, [(3, 0), (0, 0)])[:-3]

    x, tiled = (
      whole_numbers((99, 2048), np.float32),
      im2jax.tiled(lambda x: fn(2 * x), in_axes=0, strip=4),
    )
    np.testing.assert_array_equal(jax.jit(tiled)(x), fn(2 * x))
    self.assertIn("f32[11,4,2048]", str(jax.make_jaxpr(tiled)(x)))

  def test_a_small_input_runs_whole(self):
    self.assertEqual(count("scan", im2jax.tiled(network, in_axes=(None, 1)), W, X), 0)

  def test_options_apply_and_where_sees_names(self):
    def fn(x):
      with jax.named_scope("first"):
        x = jax.jit(conv)(x)
      return conv(x)

    tiled = im2jax.tiled(fn, in_axes=1, strip=3, where=lambda r: r.name == "first", strategy="full")
    self.assertEqual(
      [r.schedule for r in im2jax.explain(tiled, where=lambda _: False)(X)], ["full", "xla"]
    )

  def test_fast_math_reads_no_garbage(self):
    def fn(x):
      return im2jax.conv(x / x, np.ones(101, "f4"), layout="W", fast_math=True)

    np.testing.assert_allclose(
      im2jax.tiled(lambda x: fn(jnp.convolve(x, jnp.ones(2))), in_axes=0, strip=4096)(
        np.ones(9000, "f4")
      ),
      101,
      1e-5,
    )


class TransformsTest(parameterized.TestCase):
  tiled = staticmethod(im2jax.tiled(network, in_axes=(None, 1), strip=4))

  def test_vmap_and_export(self):
    ws = np.stack([W, -W])
    np.testing.assert_array_equal(
      jax.vmap(self.tiled, (0, None))(ws, X), [network(w, X) for w in ws]
    )
    exported = jax.export.export(jax.jit(self.tiled))(W, X)
    np.testing.assert_array_equal(exported.call(W, X), network(W, X))
    batch = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *X.shape[1:]), X.dtype)
    np.testing.assert_array_equal(
      jax.export.export(jax.jit(self.tiled))(W, batch).call(W, X), network(W, X)
    )

  @parameterized.named_parameters(
    ("custom_vjp", lambda w, x: conv(straight_through(conv(x, w)), w)),
    ("scan", lambda w, x: lax.map(lambda row: jnp.std(row * w[0, 0, 0, 0]), x.swapaxes(0, 1))),
    ("ties", lambda w, x: x * conv(jnp.sign(x), w).max(1, keepdims=True)),
    ("singular_garbage", lambda w, x: w[0, 0, 0, 0] / jnp.sqrt(conv(x * x + 1, w * w + 1))),
    (
      "filter",
      lambda w, x: ndimage.correlate(x, w[..., 0, 0], mode="constant", cval=w.sum(), axes=(1, 2)),
    ),
  )
  @pytest.mark.slow
  def test_gradient(self, fn):
    tiled = im2jax.tiled(fn, in_axes=(None, 1), strip=4)
    gradients = [
      jax.jit(jax.grad(lambda *v, f=f: (f(*v) ** 2).sum(), (0, 1)))(W, X) for f in (tiled, fn)
    ]
    chex.assert_trees_all_close(*gradients, rtol=1e-4, atol=1e-6)

  @pytest.mark.slow
  def test_a_second_derivative_keeps_custom_rules(self):
    @jax.custom_jvp
    def rounded(x):
      return jnp.round(x / 3)

    rounded.defjvp(lambda primals, tangents: (rounded(*primals), tangents[0]))

    def fn(w, x):
      return rounded(conv(x, w)) ** 2

    def penalty(f):
      return jax.jit(jax.grad(lambda w: jax.grad(lambda x: f(w, x).sum())(X).sum()))(W)

    np.testing.assert_array_equal(
      penalty(im2jax.tiled(fn, in_axes=(None, 1), strip=4)), penalty(fn)
    )

  @parameterized.parameters("auto", "explicit", "manual")
  @pytest.mark.slow
  def test_a_sharded_batch_sends_nothing(self, kind):
    if jax.device_count() < 2:
      self.skipTest("It needs two devices.")
    mesh = jax.make_mesh((2,), ("n",), (AxisType.Auto if kind == "auto" else AxisType.Explicit,))
    tiled = functools.partial(im2jax.tiled(normalized, in_axes=(None, 1), strip=4), W)
    if kind == "manual":
      tiled = jax.shard_map(tiled, mesh=mesh, in_specs=jax.P("n"), out_specs=jax.P("n"))
    x = jax.device_put(X, NamedSharding(mesh, jax.P("n")))
    with jax.set_mesh(mesh):
      compiled = jax.jit(tiled).lower(x).compile()
      y = compiled(x)
    self.assertNotRegex(compiled.as_text(), "all-gather|all-reduce|all-to-all|collective")
    np.testing.assert_allclose(y, normalized(W, X), atol=1e-5)

  @parameterized.parameters(
    (dict(in_axes=None), ValueError, "in_axes must name an axis"),
    (dict(in_axes="H"), TypeError, "in_axes takes integers"),
    (dict(in_axes=(None, 4)), ValueError, r"axis 4 of an array of shape \(4, 21, 6, 2\)"),
    (dict(in_axes=(1,)), ValueError, "does not match the arguments"),
    (dict(in_axes=1, strip=0), ValueError, "strip must be at least 1"),
    (dict(in_axes=1, max_bytes=1e9), TypeError, "max_bytes takes integers"),
    (dict(in_axes=1, stride=2), TypeError, "unexpected keyword"),
  )
  def test_errors(self, keywords, error, message):
    with self.assertRaisesRegex(error, f"tiled: .*{message}"):
      im2jax.tiled(network, **keywords)(W, X)


if __name__ == "__main__":
  absltest.main()
