"""Ways to put a function where `rewrite` cannot edit it."""

import contextlib

import jax
from jax.experimental import pallas

from tests.support.transforms import W, X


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
def flag_on(flag):
  previous = jax.config.values[flag]
  jax.config.update(flag, True)
  try:
    yield
  finally:
    jax.config.update(flag, previous)
