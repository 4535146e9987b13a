"""`rewrite`, `enable`, `explain` and `decompose` on lax's pools."""

import functools

from absl.testing import absltest, parameterized
import chex
import jax
from jax import lax
from jax.experimental import jet
import jax.numpy as jnp
from jax.sharding import AxisType
import numpy as np
import pytest

import im2jax
from tests.support.arrays import whole_numbers
from tests.support.meshes import BATCH, collectives, make_mesh, place
from tests.support.programs import equations
from tests.support.stores import empty_store
from tests.support.transforms import rewrite

X = whole_numbers((4, 7, 6, 2))  # With many ties.
XLA = "stablehlo.(reduce_window|select_and_scatter)"


def pool(x, start=-np.inf, reducer=lax.max, window=3, stride=2, padding="SAME"):
  return lax.reduce_window(
    x, start, reducer, (1, window, window, 1), (1, stride, stride, 1), padding
  )


POOLS = {
  "max": pool,
  "min": functools.partial(pool, start=np.inf, reducer=lax.min, stride=1),
  "sum": functools.partial(pool, start=0.0, reducer=lax.add),
}


def gradient(f):
  return jax.grad(lambda x: (f(x) ** 2).sum())


def text(fn, *args):
  return jax.jit(fn).lower(*(args or (X,))).as_text()


class RewriteTest(parameterized.TestCase):
  @parameterized.product(
    name=list(POOLS),
    transform=[gradient, lambda f: jax.vmap(gradient(lambda x: f(x[None])), 0, 1)],
  )
  def test_inside_outside_and_under_the_switch(self, name, transform):
    fn = POOLS[name]
    expected, switched = jax.jit(transform(fn))(X), im2jax.enabled(strategy="im2col")
    for ours in (rewrite(transform(fn)), transform(rewrite(fn))):
      self.assertNotRegex(text(ours), XLA)
      np.testing.assert_array_equal(jax.jit(ours)(X), expected, strict=True)
    self.assertNotRegex(switched(text)(transform(fn)), XLA)
    np.testing.assert_array_equal(switched(jax.jit(transform(fn)))(X), expected)

  @parameterized.parameters(list(POOLS))
  def test_forward_mode_and_second_derivatives_follow_the_reverse_mode_of_lax(self, name):
    def fn(x):
      return POOLS[name](x) ** 2

    x, ours = X[:1, :4, :3, :1], rewrite(fn)
    np.testing.assert_array_equal(jax.jit(jax.jacfwd(ours))(x), jax.jit(jax.jacrev(fn))(x))
    x = np.arange(12, dtype=np.float32).reshape(x.shape) * 5 % 12
    results = (jax.jit(gradient(gradient(f)))(x) for f in (ours, fn))
    chex.assert_trees_all_close(*results, rtol=1e-6)

  @parameterized.product(dtype=[np.float32, jnp.bfloat16], window=[2, 5])
  def test_maxima_have_the_bits_of_lax(self, dtype, window):
    x = np.random.default_rng(0).choice(
      [0.0, -0.0, -np.inf, -1, np.nan], X.shape, p=[0.05, 0.5, 0.2, 0.24, 0.01]
    )
    fn = functools.partial(pool, window=window)
    ours, theirs = (np.asarray(jax.jit(f)(x.astype(dtype))) for f in (rewrite(fn), fn))
    self.assertEqual(ours.tobytes(), theirs.tobytes())

  @parameterized.parameters(
    (-np.inf, jnp.maximum, True), (0.0, jnp.add, True), (1.0, lax.max, False), (1.0, lax.mul, False)
  )
  def test_reducers_that_lax_does_not_name(self, start, reducer, is_replaced):
    fn = functools.partial(pool, start=start, reducer=reducer)
    self.assertEqual("reduce_window" not in text(rewrite(fn)), is_replaced)
    np.testing.assert_array_equal(rewrite(fn)(X), fn(X))

  @parameterized.parameters(
    (dict(), True),
    (dict(pooling=False), False),
    (dict(where=bool), False),
    (dict(where=lambda _: False, pooling=True), True),
  )
  def test_the_pooling_argument(self, keywords, is_replaced):
    self.assertEqual("reduce_window" not in text(rewrite(pool, **keywords)), is_replaced)
    (record,) = im2jax.explain(pool, strategy="im2col", **keywords)(X).pools
    self.assertEqual(record.schedule != "xla", is_replaced)

  def test_the_switch_can_leave_pools(self):
    with im2jax.enabled(pooling=False, strategy="im2col"):
      self.assertRegex(text(pool), XLA)

  @parameterized.parameters(lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)
  def test_the_switch_leaves_cumulative_operations_alone(self, scan):
    expected = text(scan)
    with im2jax.enabled(strategy="im2col"):
      self.assertEqual(text(scan), expected)

  def test_the_switch_tells_a_pool_from_the_same_one_inside_a_cumulative_sum(self):
    def both(v):
      return lax.cumsum(v), lax.reduce_window(v, 0.0, lax.add, (5,), (1,), [(4, 0)])

    with im2jax.enabled(strategy="im2col"):
      self.assertEqual(text(both, np.ones(5, np.float32)).count("stablehlo.reduce_window"), 1)

  @parameterized.parameters(2, 20_000)
  def test_the_gradient_at_a_nan_does_not_depend_on_the_size(self, size):
    fn = im2jax.rewrite(lambda v: lax.reduce_window(v, -np.inf, lax.max, (2,), (2,)).sum())
    x = np.tile(np.float32([np.nan, 1]), size // 2)
    np.testing.assert_array_equal(jax.jit(jax.grad(fn))(x), np.tile([0, 1], size // 2))

  def test_a_long_moving_sum_is_not_left_quadratic(self):
    fn = im2jax.rewrite(lambda v: lax.reduce_window(v, 0.0, lax.add, (40_001,), (1,)))
    self.assertNotRegex(text(fn, jax.ShapeDtypeStruct((4 * 10**6,), np.float32)), XLA)

  def test_auto_keeps_xlas_on_accelerators_and_for_long_sums(self):
    x = jax.ShapeDtypeStruct((4, 56, 56, 32), np.float32)
    for platform in ("cpu", "cuda", "tpu"):
      exported = jax.export.export(jax.jit(im2jax.rewrite(gradient(pool))), platforms=[platform])(x)
      self.assertEqual("select_and_scatter" in exported.mlir_module(), platform != "cpu")
    moving_sum = im2jax.rewrite(lambda v: lax.reduce_window(v, 0.0, lax.add, (500,), (500,)))
    self.assertRegex(text(moving_sum, np.ones(10**5, np.float32)), XLA)

  def test_explain_and_decompose(self):
    report = im2jax.explain(gradient(jax.named_scope("pool_1")(pool)), strategy="im2col")(X)
    self.assertEmpty(report)
    self.assertEqual(
      [(r.reducer, r.operation, r.name) for r in report.pools],
      [("max", "reduce", "pool_1"), ("max", "scatter", "pool_1")],
    )
    self.assertRegex(str(report), "max pool +4x7x6x2 +4x4x3x2 +3x3/2 +(taps|separable)")
    self.assertNotRegex(str(im2jax.decompose(gradient(pool))(X)), "im2jax|reduce_window|select_and")

  def test_an_accelerator_partitions_its_own_pool(self):
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit)):
      fn, x = jax.jit(im2jax.rewrite(pool)), place(mesh, [X], [BATCH])
      cpu, cuda = (jax.export.export(fn, platforms=[p])(*x).mlir_module() for p in ("cpu", "cuda"))
    self.assertEqual(["manual_computation" in text for text in (cpu, cuda)], [True, False])

  def test_tuned_takes_one_window_that_cannot_shrink(self):
    fn = functools.partial(im2jax.max_pool, window=2**30, layout="W", strategy="tuned")
    (record,) = im2jax.explain(fn)(jax.ShapeDtypeStruct((2**30,), np.float64)).pools
    self.assertIn("too large to measure", record.reason)

  def test_tuned_measures(self):
    x = whole_numbers((4, 64, 64, 16))
    with empty_store() as folder:
      report = im2jax.explain(gradient(pool), strategy="tuned")(x)
      self.assertTrue(all(r.milliseconds and r.xla_milliseconds for r in report.pools))
      ours = jax.jit(im2jax.rewrite(gradient(pool), strategy="tuned"))(x)
      self.assertLen(list(folder.rglob("*.json")), 2)
    np.testing.assert_array_equal(ours, gradient(pool)(x))

  def test_jet_of_a_sum(self):
    results = (jet.jet(f, (X,), ([X + 1, X],)) for f in (rewrite(POOLS["sum"]), POOLS["sum"]))
    chex.assert_trees_all_close(*results, atol=1e-5)  # jet divides by factorials.

  @parameterized.product(name=["max", "sum"], window=[15, 101, 1000])
  def test_large_windows_need_little_code_and_memory(self, name, window):
    x = jax.ShapeDtypeStruct((1, 1024, 1024, 2), np.float32)
    fn = gradient(functools.partial(POOLS[name], window=window, stride=1, padding="VALID"))
    self.assertLess(len(list(equations(im2jax.decompose(fn)(x)))), 3000)
    if window == 101:
      memory = jax.jit(rewrite(fn)).lower(x).compile().memory_analysis()
      self.assertLess(memory.temp_size_in_bytes, 6 * 4 * x.size)

  @parameterized.product(axis_type=[AxisType.Auto, AxisType.Explicit], mapped=[False, True])
  @pytest.mark.slow
  def test_a_sharded_batch_needs_no_collective(self, axis_type, mapped):
    def all_of_them(x):
      y, indices = im2jax.max_pool(x, 3, strides=2, padding=1, return_indices=True)
      mean = im2jax.avg_pool(x, 2, padding=1, count_padding=False)
      return [*(rewrite(f)(x) for f in POOLS.values()), im2jax.max_unpool(y, indices, (7, 6)), mean]

    def with_gradient(fn):
      def run(x):
        ys, pullback = jax.vjp(fn, x)
        return ys, pullback(ys)

      return jax.jit(run)

    expected = jax.device_get(with_gradient(all_of_them)(X))
    with jax.set_mesh(mesh := make_mesh(axis_type)):
      fn = jax.shard_map(all_of_them, in_specs=BATCH, out_specs=BATCH) if mapped else all_of_them
      (x,) = place(mesh, [X], [BATCH])
      compiled = with_gradient(fn).lower(x).compile()
      chex.assert_trees_all_equal(jax.device_get(compiled(x)), expected)
    self.assertEmpty(collectives(compiled))

  @parameterized.parameters(
    rewrite(functools.partial(pool, padding="VALID")),
    rewrite(functools.partial(POOLS["sum"], padding=[(0, 0), (1, 1), (1, 1), (0, 0)])),
    functools.partial(im2jax.max_pool, window=3, strides=2, padding="SAME"),
    functools.partial(im2jax.avg_pool, window=2, strides=2, ceil_mode=True),
  )
  def test_symbolic_sizes(self, fn):
    shape = jax.export.symbolic_shape("n, h, w, 2", constraints=["h >= 6", "w >= 6"])
    exported = jax.export.export(jax.jit(gradient(fn)))(jax.ShapeDtypeStruct(shape, X.dtype))
    np.testing.assert_array_equal(exported.call(X), jax.jit(gradient(fn))(X))


if __name__ == "__main__":
  absltest.main()
