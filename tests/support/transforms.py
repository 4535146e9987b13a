"""A small convolution, and JAX's ways to wrap a function."""

import functools

import jax
from jax import lax
import jax.numpy as jnp

import im2jax
from tests.support.arrays import whole_numbers

rewrite = functools.partial(im2jax.rewrite, strategy="im2col")
X, W = whole_numbers((2, 2, 4)), whole_numbers((2, 2, 3), seed=1)


def conv(x, w):
  return lax.conv_general_dilated(x, w, (1,), "SAME")


def loss_of(f):
  return lambda x, w: (f(x, w) ** 2).sum()


def grad(f):
  return jax.grad(loss_of(f), (0, 1))


def pair(a):
  return jnp.stack([a, 1 - a])


def with_custom_jvp(f, symbolic_zeros=False):
  """Each rule here differs from the true derivative, so that dropping it shows."""

  def rule(primals, tangents):
    (x, w), (dx, dw) = primals, tangents
    if symbolic_zeros:
      assert isinstance(dw, jax.custom_derivatives.SymbolicZero)
      return g(x, w), 2 * f(dx, w)
    return g(x, w), 2 * f(dx, w) + 3 * f(x, dw)

  g = jax.custom_jvp(lambda x, w: f(x, w))
  g.defjvp(rule, symbolic_zeros=symbolic_zeros)
  return (lambda x, w: g(x, lax.stop_gradient(w))) if symbolic_zeros else g


def with_custom_vjp(f, symbolic_zeros=False, optimize_remat=False):
  def forward(x, w):
    x, w = (x.value, w.value) if symbolic_zeros else (x, w)
    return (f(x, w), w), (f(x + 1, w), w)

  def backward(residuals, cotangents):
    (shifted, w), (dy, unused) = residuals, cotangents
    assert isinstance(unused, jax.custom_derivatives.SymbolicZero) == symbolic_zeros
    return f(dy + shifted, w), unused if symbolic_zeros else None

  g = jax.custom_vjp(lambda x, w: (f(x, w), w))
  g.defvjp(forward, backward, symbolic_zeros=symbolic_zeros, optimize_remat=optimize_remat)
  return lambda x, w: g(x, w)[0]


def linear_solve(f):
  def solve(x, w):
    one_step = lambda matvec, b: b - matvec(b)  # noqa: E731
    return lax.custom_linear_solve(lambda v: f(v, w), x, one_step, one_step)

  return solve


def scan(f):
  return lambda x, w: lax.scan(lambda x, w: (f(x, w), None), x, pair(w))[0]


def while_loop(f):
  return lambda x, w: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(s[1], w)), (0, x))


def cond(f):
  return lambda x, w: lax.cond(x.sum() > 0, f, lambda x, w: -f(x, w), x, w)
