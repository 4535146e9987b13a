"""Where `rewrite` cannot reach, it warns, `explain` says so, and the numbers stay right."""

import warnings

from absl.testing import absltest, parameterized
import chex
import jax
import jax.numpy as jnp

import im2jax
from tests.support.hiding import custom_vmap, exported, flag_on, linear_call, pallas_kernel
from tests.support.transforms import (
  W,
  X,
  conv,
  grad,
  rewrite,
  scan,
  with_custom_jvp,
  with_custom_vjp,
)


class UnreachableTest(parameterized.TestCase):
  @parameterized.parameters(
    (custom_vmap, "custom_vmap"),
    (linear_call, "linear_call"),
    (exported, "exported"),
    (pallas_kernel, "Pallas"),
  )
  def test_warns_and_explains(self, hide, name):
    f = scan(hide(conv))
    with self.assertWarnsRegex(im2jax.UnreachableConvolutionWarning, name) as caught:
      y = rewrite(f)(X, W)
    self.assertEqual(caught.filename, __file__)
    chex.assert_trees_all_equal(y, scan(conv)(X, W))
    report = im2jax.explain(f)(X, W)
    self.assertLen(report.unreachable, 1)
    self.assertIn(name, str(report))
    self.assertIn(name, report._repr_html_())

  @parameterized.parameters(exported, pallas_kernel)
  def test_is_quiet_about_code_without_convolutions(self, hide):
    f = hide(lambda x, w: x + w[0, 0, 0])
    with warnings.catch_warnings(action="error", category=im2jax.UnreachableConvolutionWarning):
      rewrite(f)(X, W)
    self.assertEmpty(im2jax.explain(f)(X, W).unreachable)

  @parameterized.parameters(
    lambda v: jnp.interp(v, jnp.sort(v), v),
    lambda v: jnp.searchsorted(v, v),
    lambda v: jnp.nonzero(v, size=2),
    lambda v: jnp.histogram(v, 3),
    lambda v: jax.scipy.sparse.linalg.cg(jnp.eye(len(v)), v),
    lambda v: jnp.frexp(jnp.einsum("i,i", v, v)),
    lambda v: jax.lax.custom_root(lambda r: r - v, v, lambda f, r: r - f(r), lambda g, y: y),
  )
  def test_is_quiet_about_the_functions_of_jax(self, f):
    with warnings.catch_warnings(action="error", category=im2jax.UnreachableConvolutionWarning):
      jax.eval_shape(rewrite(f), X.ravel())
    self.assertEmpty(im2jax.explain(f)(X.ravel()).unreachable)

  def test_warns_about_what_only_a_backward_rule_calls(self):
    hidden = exported(conv)
    f = jax.custom_vjp(lambda x, w: x)
    f.defvjp(lambda x, w: (x, w), lambda w, dy: (hidden(dy, w), None))
    with self.assertWarnsRegex(im2jax.UnreachableConvolutionWarning, "exported"):
      chex.assert_trees_all_equal(grad(rewrite(f))(X, W), grad(f)(X, W))

  def test_warns_about_the_gradient_of_an_exported_function(self):
    f = jax.custom_vjp(lambda x, w: x)
    f.defvjp(lambda x, w: (x, w), lambda w, dy: (conv(dy, w), jnp.zeros_like(w)))
    with self.assertWarnsRegex(im2jax.UnreachableConvolutionWarning, "exported"):
      rewrite(grad(exported(f)))(X, W)

  @parameterized.parameters(None, jax.checkpoint_policies.dots_saveable)
  def test_reaches_through_the_next_checkpoint(self, policy):
    with flag_on("jax_remat3"), warnings.catch_warnings(action="error"):
      f = jax.checkpoint(scan(jax.checkpoint(conv)), policy=policy)
      self.assertLen(im2jax.explain(f)(X, W), 1)
      for ours in (grad(rewrite(f)), rewrite(grad(f))):
        lowered = jax.jit(ours).lower(X, W)
        self.assertNotIn("stablehlo.convolution", lowered.as_text())
        chex.assert_trees_all_equal(lowered.compile()(X, W), jax.jit(grad(f))(X, W))

  @parameterized.parameters(
    ("jax_custom_vjp3", with_custom_vjp),
    ("jax_custom_jvp3", with_custom_jvp),
  )
  def test_experimental_flags_never_hide_a_convolution_quietly(self, flag, transform):
    if flag not in jax.config.values:
      self.skipTest(f"This JAX has no {flag}.")
    with flag_on(flag), warnings.catch_warnings(record=True, action="always") as caught:
      f = transform(conv)
      lowered = jax.jit(grad(rewrite(f))).lower(X, W)
      report, expected = im2jax.explain(f)(X, W), jax.jit(grad(f))(X, W)
    warned = any(w.category is im2jax.UnreachableConvolutionWarning for w in caught)
    self.assertEqual(warned, "stablehlo.convolution" in lowered.as_text())
    self.assertEqual(warned, bool(report.unreachable))
    chex.assert_trees_all_equal(lowered.compile()(X, W), expected)


if __name__ == "__main__":
  absltest.main()
