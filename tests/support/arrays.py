"""Makes and compares the arrays of tests."""

import functools

import chex
import jax
import numpy as np


def whole_numbers(shape, dtype=np.float32, seed=0):
  rng = np.random.default_rng(seed)
  if np.dtype(dtype).kind == "c":
    return (rng.integers(-3, 4, shape) + 1j * rng.integers(-3, 4, shape)).astype(dtype)
  return rng.integers(0 if np.dtype(dtype).kind in "ub" else -3, 4, shape).astype(dtype)


def extremes(shape, dtype, seed):
  """Random values, half of them the type's least or greatest."""
  rng, info = np.random.default_rng(seed), np.iinfo(dtype)
  ends, anything = rng.choice([info.min, info.max], shape), rng.integers(info.min, info.max, shape)
  return np.where(rng.random(shape) < 0.5, ends, anything).astype(dtype)


def operands(x_shape=(2, 8, 7, 3), w_shape=(4, 2, 3, 5)):
  return whole_numbers(x_shape, seed=1), whole_numbers(w_shape, seed=2)


def relaid(array, source, target):
  return np.transpose(array, [source.index(letter) for letter in target])


def run(function, *operands, **keywords):
  return jax.jit(functools.partial(function, **keywords))(*operands)


def assert_same(actual, expected, dtype=np.float32):
  """The same shape and values, and `dtype`."""
  chex.assert_shape(actual, expected.shape)
  np.testing.assert_equal(actual.dtype, np.dtype(dtype))
  np.testing.assert_array_equal(np.asarray(actual), expected.astype(dtype))
