"""Where `rewrite` cannot reach, it warns, `explain` says so, and the numbers stay right."""

import contextlib
import warnings

from absl.testing import absltest, parameterized
import chex
import jax
from jax.experimental import pallas
import jax.numpy as jnp

import im2jax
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


def custom_vmap(f):
  g = jax.custom_batching.custom_vmap(lambda x, w: f(x, w))
  g.def_vmap(lambda size, batched, x, w: (jax.vmap(f)(x, w), True))
  return g


def linear_call(f):
  linear = lambda w, x: f(x, w)  # noqa: E731
  return lambda x, w: jax.custom_derivatives.linear_call(linear, linear, w, x)


def exported(f):
  return jax.export.export(jax.jit(f))(X, W).call


def pallas_kernel(f):
  def kernel(x, w, y):
    y[...] = f(x[...], w[...])

  return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(X.shape, X.dtype), interpret=True)


@contextlib.contextmanager
def enabled(flag):
  previous = jax.config.values[flag]
  jax.config.update(flag, True)
  try:
    yield
  finally:
    jax.config.update(flag, previous)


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

  @parameterized.parameters(
    ("jax_remat3", lambda f: jax.checkpoint(f)),
    ("jax_custom_vjp3", with_custom_vjp),
    ("jax_custom_jvp3", with_custom_jvp),
  )
  def test_experimental_flags_never_hide_a_convolution_quietly(self, flag, transform):
    if flag not in jax.config.values:
      self.skipTest(f"This JAX has no {flag}.")
    with enabled(flag), warnings.catch_warnings(record=True, action="always") as caught:
      f = transform(conv)
      lowered = jax.jit(grad(rewrite(f))).lower(X, W)
      report, expected = im2jax.explain(f)(X, W), jax.jit(grad(f))(X, W)
    warned = any(w.category is im2jax.UnreachableConvolutionWarning for w in caught)
    self.assertEqual(warned, "stablehlo.convolution" in lowered.as_text())
    self.assertEqual(warned, bool(report.unreachable))
    chex.assert_trees_all_equal(lowered.compile()(X, W), expected)


if __name__ == "__main__":
  absltest.main()
