"""Sorts any number of arrays elementwise, with Batcher's odd-even merge network."""

from collections.abc import Sequence
import functools
import itertools

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

# A value is the number of an input, or of a step after the inputs. A step is `(is_max, a, b)`.
_Step = tuple[bool, int, int]


def select(values: Sequence[jax.Array], ranks: Sequence[int]) -> list[jax.Array]:
  """For each of `ranks`, the elementwise value at that position in sorted order, from 0."""
  known, (steps, results) = dict(enumerate(values)), _network(len(values), tuple(ranks))
  for number, (is_max, a, b) in steps.items():
    known[number] = (lax.max if is_max else lax.min)(known[a], known[b])
  return [known[result] for result in results]


def to_keys(x: jax.Array, nans_last: bool = True) -> jax.Array:
  """Maps floats to integers that sort in the same order, and compare three times as fast."""
  if not jnp.issubdtype(x.dtype, jnp.floating):
    return x
  bits = x.view(f"int{8 * x.dtype.itemsize}")
  info = np.iinfo(bits.dtype)
  nan = bits & info.max if nans_last else bits | info.min
  return _negatives_reversed(jnp.where(jnp.isnan(x), nan, bits))


def from_keys(keys: jax.Array, dtype: np.dtype) -> jax.Array:
  return _negatives_reversed(keys).view(dtype) if jnp.issubdtype(dtype, jnp.floating) else keys


def _negatives_reversed(bits: jax.Array) -> jax.Array:
  return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


@functools.cache
def _network(count: int, ranks: tuple[int, ...]) -> tuple[dict[int, _Step], list[int]]:
  """Returns the steps that `ranks` need, by number, and the number of each rank's value."""
  steps: dict[int, _Step] = {}

  def ordered(a: int, b: int) -> list[int]:
    first = count + len(steps)
    steps.update({first: (False, a, b), first + 1: (True, a, b)})
    return [first, first + 1]

  def merge(these: list[int], those: list[int]) -> list[int]:
    if not (these and those):
      return these + those
    if len(these) == len(those) == 1:
      return ordered(these[0], those[0])
    (least, *even), odd = merge(these[::2], those[::2]), merge(these[1::2], those[1::2])
    pairs = [*map(ordered, odd, even)]
    return [least, *itertools.chain(*pairs), *odd[len(pairs) :], *even[len(pairs) :]]

  def sort(values: list[int]) -> list[int]:
    half = len(values) // 2
    return merge(sort(values[:half]), sort(values[half:])) if half else values

  ascending = sort([*range(count)])
  results = [ascending[rank] for rank in ranks]
  needed = {*results}
  for number in reversed(steps):
    if number in needed:
      needed.update(steps[number][1:])
  return {number: step for number, step in steps.items() if number in needed}, results
