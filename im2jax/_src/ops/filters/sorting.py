"""Picks one rank with a sorting network: Batcher's odd-even merges, for any number of values."""

from collections.abc import Sequence
import functools
import itertools

import jax
from jax import lax

# A value is the number of an input, or of a step after the inputs. A step is `(is_max, a, b)`.
_Step = tuple[bool, int, int]


def select(values: Sequence[jax.Array], rank: int) -> jax.Array:
  """Elementwise, the value with `rank` others below it."""
  known, (steps, result) = dict(enumerate(values)), _network(len(values), rank)
  for number, (is_max, a, b) in steps.items():
    known[number] = (lax.max if is_max else lax.min)(known[a], known[b])
  return known[result]


@functools.cache
def _network(count: int, rank: int) -> tuple[dict[int, _Step], int]:
  """Only the steps that the result depends on, and that result."""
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

  result = sort([*range(count)])[rank]
  needed = {result}
  for number in reversed(steps):
    if number in needed:
      needed.update(steps[number][1:])
  return {number: step for number, step in steps.items() if number in needed}, result
