"""Binary morphology: minima and maxima of bools."""

from collections.abc import Callable, Sequence
import dataclasses
import functools
from typing import Any, Literal

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from im2jax._src.ndimage import filtering, flooding, selection
from im2jax._src.ndimage.arguments import FilterCall, Integers, Output, Values, Window, documented
from im2jax._src.ndimage.filtering import Footprint
from im2jax._src.windows.sizes import surely_within

_documented = documented(
  input="an array whose values that are not 0 are the foreground.",
  structure="marks a pixel's neighbours, by default itself and those that share a side with it.",
  structure1="the pixels that must be foreground, by default the centre and those beside it.",
  structure2="the pixels that must be background, by default the rest of `structure1`'s box.",
  origin1="shifts `structure1`.",
  origin2="shifts `structure2`, by default as much as `origin1`.",
  iterations="how often to repeat each step. With 0, until nothing changes.",
  mask="if given, only the pixels that it marks may change.",
  border_value="the value past the edge.",
  brute_force="ignored; SciPy has it to choose an algorithm.",
  output="as in SciPy, the result is bool whatever type this names. It cannot be an array.",
)

# More steps than this are worth checking, after each, whether the image still changes.
_MAX_UNCHECKED = 32


@_documented
def binary_erosion(
  input: Values,
  structure: Values | None = None,
  iterations: int = 1,
  mask: Values | None = None,
  output: Output = None,
  border_value: int = 0,
  origin: Integers = 0,
  brute_force: bool = False,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """Keeps the pixels whose neighbours are all foreground.

  >>> im2jax.ndimage.binary_erosion(jnp.array([0, 1, 1, 1, 0, 1])).astype(int)
  Array([0, 0, 1, 0, 0, 0], dtype=int32)
  """
  call = FilterCall("binary_erosion")
  window = Window(footprint=structure, cval=border_value, origin=origin, axes=axes)
  return _steps(call, input, mask, output, window, iterations, "erode")


@_documented
def binary_dilation(
  input: Values,
  structure: Values | None = None,
  iterations: int = 1,
  mask: Values | None = None,
  output: Output = None,
  border_value: int = 0,
  origin: Integers = 0,
  brute_force: bool = False,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """Grows the foreground by adding the neighbours of each foreground pixel."""
  call = FilterCall("binary_dilation")
  window = Window(footprint=structure, cval=border_value, origin=origin, axes=axes)
  return _steps(call, input, mask, output, window, iterations, "dilate")


@_documented
def binary_opening(
  input: Values,
  structure: Values | None = None,
  iterations: int = 1,
  output: Output = None,
  origin: Integers = 0,
  mask: Values | None = None,
  border_value: int = 0,
  brute_force: bool = False,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """An erosion and then a dilation, which removes what is smaller than `structure`."""
  call = FilterCall("binary_opening")
  window = Window(footprint=structure, cval=border_value, origin=origin, axes=axes)
  return _steps(call, input, mask, output, window, iterations, "erode", "dilate")


@_documented
def binary_closing(
  input: Values,
  structure: Values | None = None,
  iterations: int = 1,
  output: Output = None,
  origin: Integers = 0,
  mask: Values | None = None,
  border_value: int = 0,
  brute_force: bool = False,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """A dilation and then an erosion, which fills the gaps that are smaller than `structure`."""
  call = FilterCall("binary_closing")
  window = Window(footprint=structure, cval=border_value, origin=origin, axes=axes)
  return _steps(call, input, mask, output, window, iterations, "dilate", "erode")


@_documented
def binary_propagation(
  input: Values,
  structure: Values | None = None,
  mask: Values | None = None,
  output: Output = None,
  border_value: int = 0,
  origin: Integers = 0,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """Dilates until nothing changes, which adds all of `mask` that is connected to the foreground."""
  call = FilterCall("binary_propagation")
  window = Window(footprint=structure, cval=border_value, origin=origin, axes=axes)
  return _steps(call, input, mask, output, window, 0, "dilate")


@_documented
def binary_fill_holes(
  input: Values,
  structure: Values | None = None,
  output: Output = None,
  origin: Integers = 0,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """Fills holes: background that is not connected to the array's edge becomes foreground."""
  call = FilterCall("binary_fill_holes")
  x = call.marks("input", input)
  window = Window(footprint=structure, cval=1, origin=origin, axes=axes)
  return ~_steps(call, jnp.zeros_like(x), ~x, output, window, 0, "dilate")


@_documented
def binary_hit_or_miss(
  input: Values,
  structure1: Values | None = None,
  structure2: Values | None = None,
  output: Output = None,
  origin1: Integers = 0,
  origin2: Integers | None = None,
  *,
  axes: Integers | None = None,
) -> jax.Array:
  """Marks the pixels where `structure1` covers only foreground and `structure2` only background."""
  call = FilterCall("binary_hit_or_miss")
  x = call.marks("input", input)
  hits = _checked(call, x, Window(footprint=structure1, origin=origin1, axes=axes))
  others = ~hits.footprint if structure2 is None else structure2
  misses = Window(
    footprint=others, cval=1, origin=origin1 if origin2 is None else origin2, axes=axes
  )
  is_hit = _steps(call, x, None, output, hits, 1, "erode")
  return is_hit & _steps(call, ~x, None, output, misses, 1, "erode")


def generate_binary_structure(rank: int, connectivity: int) -> np.ndarray:
  """Returns a NumPy bool array of shape `(3,) * rank` that marks the centre and its neighbours.

  A neighbour's index differs from the centre's on at most `connectivity` axes.
  """
  call = FilterCall("generate_binary_structure")
  rank, steps = call.integer("rank", rank), max(1, call.integer("connectivity", connectivity))
  call.check_structure("rank", [3] * min(rank, 64))
  distances = sum(index != 1 for index in np.indices([3] * rank, sparse=True))
  return np.asarray(distances <= steps)


def iterate_structure(
  structure: Values, iterations: int, origin: Integers | None = None
) -> np.ndarray | tuple[np.ndarray, list[int]]:
  """Returns `structure` dilated with itself `iterations - 1` times, as a NumPy array.

  One dilation with the result equals `iterations` dilations with `structure`. If `origin` is given,
  and `iterations` is 2 or more, it returns the new origin too.
  """
  call = FilterCall("iterate_structure")
  given = np.array(call.static("structure", structure))
  if (iterations := call.integer("iterations", iterations)) < 2:
    return given
  call.check_structure("iterations", [iterations * (size - 1) + 1 for size in given.shape])
  grown = marks = given != 0
  for bit in f"{iterations:b}"[1:]:  # As a power is computed, by squaring.
    grown = _dilated(grown, grown)
    grown = _dilated(grown, marks) if bit == "1" else grown
  if origin is None:
    return grown
  return grown, [iterations * shift for shift in call.each("origin", origin, given.shape)]


def _dilated(these: np.ndarray, those: np.ndarray) -> np.ndarray:
  """The sums of each marked index of one array with each of the other."""
  shape, axes = (np.add(these.shape, those.shape) - 1).tolist(), range(these.ndim)
  if not (these.size and these.ndim):
    return these & those
  spectrum = np.fft.rfftn(these, shape, axes)
  spectrum *= np.fft.rfftn(those, shape, axes)
  return np.fft.irfftn(spectrum, shape, axes) > 0.5


def _checked(call: FilterCall, x: jax.Array, window: Window) -> Window:
  window = window.on(call, x)
  given = call.static("structure", window.footprint)
  structure = generate_binary_structure(len(window.axes), 1) if given is None else given
  return dataclasses.replace(window, footprint=np.asarray(structure, bool), mode="constant")


def _steps(
  call: FilterCall,
  input: Any,
  mask: Any,
  output: Any,
  window: Window,
  iterations: int,
  *steps: Literal["erode", "dilate"],
) -> jax.Array:
  x, count = call.marks("input", input), max(0, call.integer("iterations", iterations))
  call.result_type(output, x)
  if mask is not None and (mask := call.marks("mask", mask)).shape != x.shape:
    raise call.value_error(f"mask has shape {mask.shape}, but input {x.shape}.")
  window = _checked(call, x, window)
  windows = [window.reversed(call) if step == "dilate" else window for step in steps]
  footprints = tuple(w.taps(call, x, np.asarray(w.footprint), "structure") for w in windows)
  border = call.scalar("border_value", window.cval) != 0
  y, cycles = _run(x, mask, border, footprints, steps, count) if x.size else (x, False)
  if not (count or isinstance(cycles, jax.core.Tracer)) and cycles:
    raise call.value_error(
      "structure lacks its centre, and the image goes round in a cycle without ever settling. "
      "Mark the centre, or give a number of iterations."
    )
  return y


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _run(
  x: jax.Array,
  mask: jax.Array | None,
  border: jax.Array,
  footprints: Sequence[Footprint],
  steps: Sequence[str],
  iterations: int,
) -> tuple[jax.Array, Any]:
  """The result, and whether some step never settled."""
  cycles = False
  for footprint, step in zip(footprints, steps, strict=True):
    if step == "dilate":
      x, is_cycle = _spread(x, mask, border, footprint, iterations)
    else:  # Erosion is dilation of the background.
      x, is_cycle = _spread(~x, mask, ~border, footprint, iterations)
      x = ~x
    cycles |= is_cycle
  return x, cycles


def _spread(
  x: jax.Array, mask: jax.Array | None, border: jax.Array, footprint: Footprint, iterations: int
) -> tuple[jax.Array, Any]:
  """Dilates `x` within `mask`, `iterations` times, or until nothing changes if that is 0.

  It also returns whether that never happens, because the images go round in a cycle.
  """

  def step(x: jax.Array) -> jax.Array:
    y = x & bool(footprint.taps)
    if footprint.taps and x.ndim:
      operands = x.astype(np.uint8), border.astype(np.uint8)
      y = filtering.apply(selection.extreme(is_max=True), footprint, *operands) != 0
    return y if mask is None else jnp.where(mask, y, x)

  if 0 < iterations <= _MAX_UNCHECKED:
    return step(x) if iterations == 1 else lax.fori_loop(
      0, iterations, lambda _, x: step(x), x
    ), False
  only_grows = x.ndim and tuple(low for low, _ in footprint.sides) in footprint.taps
  if only_grows and (not iterations or surely_within(x.size, iterations)):
    return x | flooding.flood(step(x), jnp.ones_like(x) if mask is None else mask, footprint), False
  x, done, period = _until_it_repeats(step, x, iterations)
  if not iterations:
    return x, period > 1
  return lax.fori_loop(0, (iterations - done) % period, lambda _, x: step(x), x), False


def _until_it_repeats(step: Callable[[jax.Array], jax.Array], x: jax.Array, limit: int) -> Any:
  """Repeats `step` until an image comes again, by Brent's method, or `limit` times if not 0.

  Returns the image, the number of steps, and the number since it was last seen.
  """

  def goes_on(state: Any) -> jax.Array:
    x, done, marked, _ = state
    return jnp.any(x != marked) & (done != limit)

  def advance(state: Any) -> Any:
    x, done, marked, since = state
    moves_mark = done & (done - 1) == 0
    return step(x), done + 1, jnp.where(moves_mark, x, marked), jnp.where(moves_mark, 0, since) + 1

  one = np.int32(1)
  x, done, _, since = lax.while_loop(goes_on, advance, (step(x), one, x, one))
  return x, done, since
