"""`rewrite` composes with JAX's transforms and settings, and leaves no convolution behind."""

import functools
import logging
from unittest import mock

from absl.testing import absltest, parameterized
import chex
import jax
from jax import lax
import jax.numpy as jnp
import jax.scipy.signal
import numpy as np

import im2jax
from im2jax._src.planning import planner
from im2jax._src.planning.plan import Plan
from tests.support.transforms import (
  W,
  X,
  cond,
  conv,
  grad,
  linear_solve,
  loss_of,
  pair,
  rewrite,
  scan,
  while_loop,
  with_custom_jvp,
  with_custom_vjp,
)
from tests.support.variants import VARIANTS, cases

TRANSFORMS = {
  "grad": grad,
  "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (x + 1, w - 1)),
  "hessian": lambda f: jax.hessian(loss_of(f), (0, 1)),
  "grad_of_grad": lambda f: grad(lambda x, w: grad(f)(x, w)[1]),
  "linearize": lambda f: lambda x, w: jax.linearize(f, x, w)[1](x + 1, w - 1),
  "linear_transpose": lambda f: lambda x, w: jax.linear_transpose(lambda x: f(x, w), x)(x),
  "vmap_input": lambda f: lambda x, w: jax.vmap(f, (3, None), 1)(pair(x.T).T, w),
  "vmap_kernel": lambda f: lambda x, w: jax.vmap(f, (None, 0))(x, pair(w)),
  "vmap_both": lambda f: lambda x, w: jax.vmap(grad(f))(pair(x), pair(w)),
  "vmap_neither": lambda f: lambda x, w: jax.vmap(lambda s: s * f(x, w))(jnp.arange(2.0)),
  "grad_of_custom_vjp": lambda f: grad(with_custom_vjp(f)),
  "while_loop": while_loop,
}

# These are compared by value and by gradient, with `grad` outside the rewrite.
DIFFERENTIABLE = {
  "scan": scan,
  "cond": cond,
  "checkpoint_in_scan": lambda f: scan(
    jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable)
  ),
  "custom_jvp": with_custom_jvp,
  "custom_jvp_symbolic_zeros": functools.partial(with_custom_jvp, symbolic_zeros=True),
  "custom_vjp_symbolic_zeros": functools.partial(with_custom_vjp, symbolic_zeros=True),
  "custom_vjp_optimize_remat": functools.partial(with_custom_vjp, optimize_remat=True),
  "custom_vjp_in_scan": lambda f: scan(jax.jit(with_custom_vjp(f, optimize_remat=True))),
  "custom_linear_solve": linear_solve,
}


class RewriteTestCase(parameterized.TestCase):
  def assert_replaces(self, ours, theirs, *args):
    """Whole numbers make every order of summation exact."""
    reference, lowered = jax.jit(theirs).lower(*args), jax.jit(ours).lower(*args)
    self.assertIn("stablehlo.convolution", reference.as_text())
    self.assertNotIn("stablehlo.convolution", lowered.as_text())
    chex.assert_trees_all_equal(lowered.compile()(*args), reference.compile()(*args), strict=True)


class TransformTest(RewriteTestCase):
  @parameterized.named_parameters(TRANSFORMS.items())
  def test_inside_and_outside(self, transform):
    self.assert_replaces(
      lambda x, w: (rewrite(transform(conv))(x, w), transform(rewrite(conv))(x, w)),
      lambda x, w: (transform(conv)(x, w),) * 2,
      X,
      W,
    )

  @parameterized.named_parameters(DIFFERENTIABLE.items())
  def test_differentiated_inside_and_outside(self, transform):
    def both(f):
      return lambda x, w: (f(x, w), grad(f)(x, w))

    f = transform(conv)
    orders = (both(rewrite(f)), both(transform(rewrite(conv))))
    self.assert_replaces(
      lambda x, w: [order(x, w) for order in orders], lambda x, w: [both(f)(x, w)] * 2, X, W
    )

  @parameterized.parameters(with_custom_jvp, with_custom_vjp)
  def test_rules_survive_batching_and_second_derivatives(self, with_rule):
    def transform(f):
      return grad(lambda x, w: grad(jax.vmap(f, (0, None)))(pair(x), w)[0])

    f = with_rule(conv)
    self.assert_replaces(transform(rewrite(f)), transform(f), X % 2, W % 2)

  @parameterized.parameters(with_custom_jvp, with_custom_vjp)
  def test_eager_gradient_uses_the_rule(self, with_rule):
    f = with_rule(conv)
    chex.assert_trees_all_equal(grad(rewrite(f))(X, W), grad(f)(X, W))

  def test_gradient_of_rewrite_is_rewrite_of_gradient(self):
    def convolutions(f):
      eqns = jax.make_jaxpr(f)(X, W).eqns
      return [(e.primitive.name, e.params) for e in eqns if "conv_" in e.primitive.name + "_"]

    self.assertLen(convolutions(grad(rewrite(conv))), 3)
    self.assertCountEqual(convolutions(grad(rewrite(conv))), convolutions(rewrite(grad(conv))))

  def test_backward_pass_keeps_only_the_operands(self):
    _, pullback = jax.vjp(rewrite(conv, strategy="full"), X, W)
    self.assertCountEqual([a.shape for a in jax.tree.leaves(pullback)], [X.shape, W.shape])

  @parameterized.parameters(("dots_saveable", 3), ("nothing_saveable", 4))
  def test_checkpoint_policy_decides_what_is_recomputed(self, policy, convolutions):
    def block(f):
      saveable = getattr(jax.checkpoint_policies, policy)
      return jax.checkpoint(lambda x, w: jnp.sin(f(x, w)), policy=saveable)

    for f in (block(conv), rewrite(block(conv)), block(rewrite(conv))):
      self.assertLen(im2jax.explain(grad(f))(X, W), convolutions)

  @parameterized.named_parameters(
    ("convolve", lambda x, w: jnp.convolve(x.ravel(), w[0, 0], "same")),
    ("correlate", lambda x, w: jnp.correlate(x.ravel(), w[0, 0], "full")),
    ("convolve2d", lambda x, w: jax.scipy.signal.convolve2d(x[0], w[0])),
    ("correlate_3d", lambda x, w: jax.scipy.signal.correlate(x, w, "same")),
    ("conv_transpose", lambda x, w: lax.conv_transpose(x.mT, w.T, (2,), "SAME")),
    ("patches", lambda x, w: lax.conv_general_dilated_patches(x, (3,), (1,), "SAME")),
  )
  def test_library_functions(self, f):
    self.assert_replaces(rewrite(f), f, X, W)


class CropTest(parameterized.TestCase):
  @parameterized.product(holes=[0, 2, 3], sides=[(-1, 0), (1, -2)])
  def test_xla_does_not_read_what_a_pad_has_cropped(self, holes, sides):
    config = [(*(sides if i == 1 else (0, 0)), int(i == holes)) for i in range(4)]
    x, numbers = np.float32([1, 2, 3, 4]).reshape(1, 4, 1, 1), ("NHWC", "HWIO", "NHWC")
    column = np.array([0, 1, 2] if sides[0] > 0 else [2, 3, 4])

    def conv(x, convolve=lax.conv_general_dilated):
      return convolve(x, jnp.ones((3, 1, 1, 1)), (1, 1), "SAME", dimension_numbers=numbers)

    def pool(x):
      return lax.reduce_window(x, 0.0, lax.add, (1, 3, 1, 1), (1,) * 4, "SAME")

    def run(fn):
      return jax.jit(lambda x: fn(lax.pad(x, 0.0, config)))(x).ravel()

    direct = functools.partial(im2jax.conv_general_dilated, strategy="auto")
    with mock.patch.object(planner, "choose", lambda catalog, *_: Plan(catalog.xla, "")):
      results = [*map(run, (im2jax.rewrite(conv), im2jax.rewrite(pool), lambda x: conv(x, direct)))]
      with im2jax.enabled():
        results += map(run, (conv, pool))
    np.testing.assert_array_equal(results, [np.convolve(column, [1, 1, 1], "same")] * 5)


class SettingsTest(RewriteTestCase):
  def test_disable_jit(self):
    f = grad(cond(jax.jit(conv)))
    expected = jax.jit(f)(X, W)
    with jax.disable_jit():
      chex.assert_trees_all_equal(rewrite(f, max_column_bytes=64)(X, W), expected)
      self.assertNotIn("conv_general_dilated", str(jax.make_jaxpr(rewrite(f))(X, W)))

  @parameterized.named_parameters(cases("looped"))
  def test_strict_promotion_and_x64(self, variant, options):
    x, w = variant.operands(batch=2)
    if variant.dtype == np.float32:  # The sums now need more bits than float32 has.
      x, w = x.astype(np.float64) + 2**25, w.astype(np.float64) % 2
    ours = variant.with_gradients(functools.partial(variant.ours, **options))
    with jax.enable_x64(True):
      expected = jax.jit(variant.with_gradients(variant.lax))(x, w)
      with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        results = jax.jit(ours)(x, w)
    chex.assert_trees_all_equal_dtypes(results, expected)
    chex.assert_trees_all_equal(
      *(jax.tree.leaves(jax.device_get(r))[:2] for r in (results, expected))
    )

  @parameterized.named_parameters(cases("auto", "full"))
  def test_strict_promotion_of_narrow_types(self, variant, options):
    dtype = jnp.bfloat16 if variant.dtype == np.float32 else np.int8
    ours = jax.jit(variant.with_gradients(functools.partial(variant.ours, **options)))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
      lowered = ours.lower(*(a.astype(dtype) for a in variant.operands()))
    dtypes = {info.dtype for info in jax.tree.leaves(lowered.out_info)}
    self.assertEqual(dtypes, {np.dtype(np.int32 if dtype == np.int8 else dtype)})

  @parameterized.parameters("full", "im2col")
  def test_matmul_precision_is_fixed_when_tracing(self, strategy):
    def text(tracing, lowering):
      with jax.default_matmul_precision(tracing):
        jaxpr = jax.make_jaxpr(grad(rewrite(conv, strategy=strategy)))(X, W)
      with jax.default_matmul_precision(lowering):
        traced = jax.jit(jax.extend.core.jaxpr_as_fun(jaxpr)).trace(X, W)
        lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
      return [line for line in lines if "dot_general" in line]

    self.assertNotEmpty(text("highest", None))
    self.assertTrue(all("HIGHEST" in line for line in text("highest", None)))
    self.assertFalse(any("HIGHEST" in line for line in text(None, "highest")))

  @parameterized.parameters("TF32_TF32_F32", "BF16_BF16_F32_X3")
  def test_algorithm_presets_are_ignored_as_in_lax(self, preset):
    with jax.default_matmul_precision(preset):
      self.assert_replaces(grad(rewrite(conv)), grad(conv), X, W)


class InterfaceTest(RewriteTestCase):
  def test_decorator_forms(self):
    @im2jax.rewrite
    def bare(x, w):
      """Its docstring."""
      return conv(x, w)

    @im2jax.rewrite(strategy="full")
    def with_options(x, w):
      return conv(x, w)

    self.assertEqual((bare.__name__, bare.__doc__), ("bare", "Its docstring."))
    for f, strategy in ((bare, "auto"), (with_options, "full")):
      (eqn,) = jax.make_jaxpr(f)(X, W).eqns
      self.assertEqual(eqn.params["options"].strategy, strategy)

  def test_method_with_static_arguments(self):
    class Model:
      @rewrite
      def apply(self, x, w, repeats):
        return conv(x, w) * len(range(repeats))

    apply = jax.jit(Model().apply, static_argnames="repeats")
    np.testing.assert_array_equal(apply(X, W, 2), 2 * conv(X, W))

  def test_other_arguments_and_results_pass_through(self):
    token, table = object(), np.arange(3)

    def f(x, mode, *, w, extra):
      assert extra is token
      return dict(y=conv(x, w), mode=mode, extra=extra, count=3, none=None, table=table)

    result = rewrite(f)(X, "train", w=W, extra=token)
    np.testing.assert_array_equal(result.pop("y"), conv(X, W))
    self.assertIs(result.pop("table"), table)
    self.assertEqual(result, dict(mode="train", extra=token, count=3, none=None))

  def test_constant_results_stay_jax_arrays(self):
    scalar, key = jnp.float32(2), jax.random.key(0)

    def f():
      return scalar, jnp.asarray(1.5), jnp.zeros(()), jnp.asarray(np.arange(2)), key

    for result, expected in zip(rewrite(f)(), f(), strict=True):
      self.assertIsInstance(result, jax.Array)
      self.assertEqual(jax.typeof(result), jax.typeof(expected))

  def test_effects_happen_once(self):
    total, seen = jax.new_ref(jnp.zeros(X.shape)), []

    def f(x, w):
      total[...] += conv(x, w)
      jax.debug.callback(seen.append, x.sum())

    rewrite(f)(X, W)
    jax.effects_barrier()
    np.testing.assert_array_equal(total[...], conv(X, W))
    self.assertEqual(seen, [X.sum()])

  def test_where_chooses_at_any_depth_and_in_gradients(self):
    def f(x, w):
      return conv(conv(x, w), w[..., :1])

    chosen = rewrite(scan(f), where=lambda record: record.window == (3,))
    text = jax.jit(chosen).lower(X, W).as_text()
    self.assertEqual(text.count("stablehlo.convolution"), 1)
    text = jax.jit(grad(chosen)).lower(X, W).as_text()
    self.assertEqual(text.count("stablehlo.convolution"), 3)
    np.testing.assert_array_equal(chosen(X, W), scan(f)(X, W))

  def test_rewriting_twice_changes_nothing(self):
    once = rewrite(scan(jax.jit(conv)))
    twice = rewrite(once, strategy="full")
    self.assertEqual(*(str(jax.make_jaxpr(f)(X, W)) for f in (once, twice)))

  def test_each_variant_has_its_primitive(self):
    names = dict(dense="conv", grouped="conv", depthwise="depthwise_conv")
    for name, primitive in dict(names, transposed="conv_transpose").items():
      (eqn,) = jax.make_jaxpr(rewrite(VARIANTS[name].lax))(*VARIANTS[name].operands()).eqns
      self.assertEqual(eqn.primitive.name, f"im2jax_{primitive}")

  @parameterized.named_parameters(
    ("plain", lambda f: f),
    ("jit_of_scan", lambda f: jax.jit(scan(f))),
    ("custom_vjp_in_jit", lambda f: jax.jit(with_custom_vjp(f))),
  )
  def test_second_call_does_not_compile(self, transform):
    inner = transform(conv)
    with_where = rewrite(inner, where=lambda record: True)
    for f in (lambda x, w: rewrite(inner)(x, w), grad(rewrite(inner)), with_where):
      f(X, W)
      self.assertEmpty(self.compilations(f, X, W))

  def test_second_call_of_a_scan_does_not_compile(self):
    def step(x, w):
      return jax.nn.relu(conv(x, w)), None

    f = rewrite(lambda x, ws: lax.scan(step, x, ws)[0])
    self.assertNotEmpty(self.compilations(f, X, np.stack([W, W])))
    self.assertEmpty(self.compilations(f, X, np.stack([W, W])))

  def compilations(self, f, *args):
    with jax.log_compiles(), self.assertLogs("jax") as logs:
      logging.getLogger("jax").warning("assertLogs needs at least one line.")
      f(*args)
    return [line for line in logs.output if "Compiling" in line]


if __name__ == "__main__":
  absltest.main()
