"""Runs a function of one window on all windows at once, with an array for each of its scalars.

Every step is then elementwise over the image, so XLA fuses them all into one pass.
"""

from collections.abc import Callable, Sequence
import contextlib
import dataclasses
import functools
import itertools
from typing import Any, Self
import uuid

import jax
from jax import lax
from jax.extend import core
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import fusion, jaxprs
from im2jax._src.passes import sites
from im2jax._src.passes.interpreter import ELEMENTWISE, interpret
from im2jax._src.windows import sorting

# These primitives only rearrange elements. The value is how many leading operands hold data
# rather than indices; None means all.
_MOVES = {
  **dict.fromkeys(("concatenate", "stack", "pad")),
  **dict.fromkeys(("broadcast_in_dim", "dynamic_slice", "gather", "reshape", "rev", "slice"), 1),
  **dict.fromkeys(("split", "squeeze", "tile", "transpose", "unstack"), 1),
  "dynamic_update_slice": 2,
}
_REDUCTIONS = {
  "reduce_and": lax.bitwise_and,
  "reduce_max": lax.max,
  "reduce_min": lax.min,
  "reduce_or": lax.bitwise_or,
  "reduce_prod": lax.mul,
  "reduce_sum": lax.add,
}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
# More operations than this take seconds to compile.
_MAX_OPERATIONS = 1500


class CannotUnroll(Exception):
  """The function does something that cannot be unrolled, or too much."""


@dataclasses.dataclass(frozen=True)
class _Unrolled:
  """A value that depends on the window: a NumPy array of objects, each an image."""

  images: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class WindowFunction:
  """A traced function from a vector to a scalar. The traced arrays that it reads are operands.

  Its constants that are not traced stay known, and so can serve as indices.
  """

  jaxpr: Any
  refill: Callable[[Sequence[Any]], list[Any]] = dataclasses.field(repr=False)
  # On a mesh, JAX's persistent cache distinguishes programs by the `repr` of their parameters.
  identity: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)

  @classmethod
  def of(
    cls, function: Callable[..., jax.Array], image: jax.Array, taps: int, arrays: Sequence[Any]
  ) -> tuple[Self, tuple[Any, ...]]:
    """Traces `function(window, *arrays)`.

    Returns the traced function and its operands: the tracers that it closes over, and `arrays`.
    """
    if jax.typeof(image).sharding.mesh.manual_axes:  # The window must vary as the image does.
      closed = jax.make_jaxpr(lambda *v: function(*v))(
        lax.full_like(image, 0, shape=[taps]), *arrays
      )
    else:  # It will run on each device's block, where there is no mesh.
      window = jax.ShapeDtypeStruct([taps], image.dtype)
      with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        closed = jax.make_jaxpr(lambda *v: function(*v))(window, *map(jaxprs.plain_type, arrays))
    tracers, refill = jaxprs.split_leaves(closed.consts, jax.core.Tracer)
    return cls(closed.jaxpr, refill), (tracers, [*arrays])

  @property
  def dtype(self) -> np.dtype:
    return self.jaxpr.outvars[0].aval.dtype

  @property
  def has_effects(self) -> bool:
    return bool(self.jaxpr.effects)

  @property
  def largest_array(self) -> int:
    """The most elements that any of its equations gives."""
    results = (v.aval for eqn, _ in sites.equations(self.jaxpr) for v in eqn.outvars)
    return max((getattr(aval, "size", 1) for aval in results), default=1)

  def __call__(self, operands: Any, window: jax.Array) -> jax.Array:
    return jax.core.eval_jaxpr(self.jaxpr, self.refill(operands[0]), window, *operands[1])[0]

  def unrolled(self, operands: Any, views: Sequence[jax.Array]) -> jax.Array:
    """Evaluates the function on all windows. `views` has one image per element of the window."""
    interpreter, window = _Interpreter(views[0].shape), _Unrolled(_objects(views, [len(views)]))
    (result,) = interpreter.run(self.jaxpr, self.refill(operands[0]), [window, *operands[1]])
    return interpreter.images_of(result).item()

  def can_unroll(self, image: jax.Array, operands: Any) -> bool:
    taps = self.jaxpr.invars[0].aval.size
    with contextlib.suppress(CannotUnroll):
      if taps <= _MAX_OPERATIONS:
        jax.eval_shape(lambda: self.unrolled(operands, [lax.full_like(image, 0, shape=[1])] * taps))
        return True
    return False


class _Interpreter:
  def __init__(self, image_shape: tuple[int, ...]):
    self._image_shape, self._operations = image_shape, 0

  def run(self, jaxpr: Any, constants: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    def literal(atom: Any) -> np.ndarray:
      return np.asarray(atom.val, atom.aval.dtype)

    return interpret(jaxpr, [*constants, *arguments], self._apply, literal)

  def images_of(self, value: Any) -> np.ndarray:
    if isinstance(value, _Unrolled):
      return value.images
    self._spend(np.size(value))
    scalars = (value[index] if index else value for index in np.ndindex(np.shape(value)))
    return _objects([lax.broadcast(s, self._image_shape) for s in scalars], np.shape(value))

  def _apply(self, eqn: core.JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    name, shape = eqn.primitive.name, eqn.outvars[0].aval.shape if eqn.outvars else ()  # type: ignore[attr-defined]
    if eqn.effects:
      raise CannotUnroll
    if name in _CALLS:
      inner = eqn.params[_CALLS[name]]
      return self.run(inner.jaxpr, inner.consts, operands)
    if not any(isinstance(operand, _Unrolled) for operand in operands):
      return _bind_now(eqn, operands)
    if name in ("gather", "dynamic_slice") and any(map(_is_computed, operands[1:])):
      return [_Unrolled(self._index(eqn, *operands))]
    if name in _MOVES:
      return self._move(eqn, operands)
    arrays = [*map(self.images_of, operands)]
    if name in ELEMENTWISE:
      self._spend(int(np.prod(shape)))
      columns = (np.broadcast_to(array, shape).ravel() for array in arrays)
      images = [eqn.primitive.bind(*row, **eqn.params) for row in zip(*columns, strict=True)]
    elif name in _REDUCTIONS and arrays[0].size:
      images = self._reduce(_REDUCTIONS[name], arrays[0], eqn.params["axes"])
    elif name in ("argmax", "argmin"):
      images = self._find(name == "argmax", arrays[0], **eqn.params)
    elif name == "sort" and len(arrays) == 1:
      images = [*self._sort(arrays[0], eqn.params["dimension"]).flat]
    elif name == "dot_general" and arrays[0].size:
      images = self._dot(eqn, *arrays)
    else:
      raise CannotUnroll
    return [_Unrolled(_objects(images, shape))]

  def _move(self, eqn: core.JaxprEqn, operands: Sequence[Any]) -> list[_Unrolled]:
    """Rearranges images by running the equation on their indices, to see where each one goes."""
    count = _MOVES[eqn.primitive.name] or len(operands)
    arrays, indices = [*map(self.images_of, operands[:count])], operands[count:]
    if any(map(_is_computed, indices)):
      raise CannotUnroll
    starts = itertools.accumulate((array.size for array in arrays), initial=0)
    numbers = [
      n + np.arange(a.size, dtype=np.int32).reshape(a.shape)
      for n, a in zip(starts, arrays, strict=False)
    ]
    if "fill_value" in eqn.params:
      eqn = eqn.replace(params={**eqn.params, "fill_value": -1})
    moved = [*map(np.asarray, _bind_now(eqn, [*numbers, *indices]))]
    if any((array < 0).any() for array in moved):
      raise CannotUnroll
    images = np.concatenate([array.ravel() for array in arrays])
    return [_Unrolled(images[array.ravel()].reshape(array.shape)) for array in moved]

  def _index(self, eqn: core.JaxprEqn, source: Any, *indices: Any) -> np.ndarray:
    """Indexes one axis by a traced value, by reading every position and selecting among them."""
    which, *others = (i for i, index in enumerate(indices) if _is_computed(index))
    positions, types = self.images_of(indices[which]), jaxprs.operand_types(eqn)
    if others or (positions.ndim and positions.shape[-1] != 1):
      raise CannotUnroll
    axis, offsets, mode = which, (), eqn.params.get("mode")
    if numbers := eqn.params.get("dimension_numbers"):
      (axis,), offsets, positions = numbers.start_index_map, numbers.offset_dims, positions[..., 0]
    last = types[0].shape[axis] - eqn.params["slice_sizes"][axis]

    def at(start: int) -> np.ndarray:
      known = np.full(types[1 + which].shape, start, types[1 + which].dtype)
      return self._move(eqn, [source, *indices[:which], known, *indices[which + 1 :]])[0].images

    choices = [*map(at, range(last + 1))]
    positions = np.broadcast_to(np.expand_dims(positions, offsets), choices[0].shape)
    self._spend(2 * len(choices) * positions.size)

    def select(position: jax.Array, picked: jax.Array, *others: jax.Array) -> jax.Array:
      for start, other in enumerate(others, 1):
        picked = lax.select(position >= start, other, picked)
      if mode != lax.GatherScatterMode.FILL_OR_DROP:
        return picked
      fill = lax.full_like(picked, eqn.params["fill_value"])
      return lax.select((position >= 0) & (position <= last), picked, fill)

    return _objects([*map(select, positions.flat, *(c.flat for c in choices))], positions.shape)

  def _sort(self, images: np.ndarray, axis: int) -> np.ndarray:
    rows, count = np.moveaxis(images, axis, -1), images.shape[axis]
    if not 0 < count <= fusion.MAX_SORTED or any(map(jnp.iscomplexobj, images.flat)):
      raise CannotUnroll
    self._spend(images.size * count.bit_length() ** 2 // 2)
    ascending = [
      sorting.from_keys(keys, row[0].dtype)
      for row in rows.reshape(-1, count)
      for keys in sorting.select([*map(sorting.to_keys, row)], range(count))
    ]
    return np.moveaxis(_objects(ascending, rows.shape), -1, axis)

  def _find(self, is_max: bool, images: np.ndarray, axes: Any, index_dtype: Any) -> list[jax.Array]:
    """The place of the first extreme, or of the first NaN."""

    def find(row: np.ndarray) -> jax.Array:
      best = functools.reduce(lax.max if is_max else lax.min, row)
      place = lax.full_like(best, 0, index_dtype)
      for k, image in reversed([*enumerate(row)]):
        place = jnp.where((image == best) | (image != image), np.array(k, index_dtype), place)
      return place

    self._spend(4 * images.size)
    return [*map(find, np.moveaxis(images, axes[0], -1).reshape(-1, images.shape[axes[0]]))]

  def _reduce(self, combine: Any, images: np.ndarray, axes: Sequence[int]) -> list[jax.Array]:
    self._spend(images.size)
    rows = np.moveaxis(images, axes, range(-len(axes), 0))
    rows = rows.reshape(-1, int(np.prod([images.shape[axis] for axis in axes])))
    return [functools.reduce(combine, row) for row in rows]

  def _dot(self, eqn: core.JaxprEqn, left: np.ndarray, right: np.ndarray) -> list[jax.Array]:
    (these, those), (batch, _) = eqn.params["dimension_numbers"]
    self._spend(2 * left.size * right.size // int(np.prod([left.shape[i] for i in these])))
    if batch:
      raise CannotUnroll
    dtype = eqn.outvars[0].aval.dtype  # type: ignore[attr-defined]
    left, right = (
      _objects([jnp.asarray(v, dtype) for v in a.flat], a.shape) for a in (left, right)
    )
    return [*np.tensordot(left, right, (these, those)).flat]

  def _spend(self, operations: int) -> None:
    self._operations += operations
    if self._operations > _MAX_OPERATIONS:
      raise CannotUnroll


def _is_computed(index: Any) -> bool:
  return isinstance(index, _Unrolled | jax.core.Tracer)


def _bind_now(eqn: core.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
  """Evaluates `eqn` at trace time if its operands are concrete, so results can serve as indices."""
  if any(isinstance(value, core.Jaxpr | core.ClosedJaxpr) for value in eqn.params.values()):
    raise CannotUnroll
  if any(jnp.issubdtype(v.aval.dtype, jax.dtypes.extended) for v in eqn.outvars):  # type: ignore[attr-defined]
    raise CannotUnroll
  if eqn.primitive.name == "pvary":  # In a `shard_map`, this only changes a type.
    return [eqn.primitive.bind(*operands, **eqn.params)]
  # Functions such as `jnp.var` hold a NaN that they do not use.
  with jax.ensure_compile_time_eval(), jax.debug_nans(False), jax.debug_infs(False):
    results = eqn.primitive.bind(*operands, **eqn.params)
  results = results if eqn.primitive.multiple_results else [results]
  return [v if isinstance(v, jax.core.Tracer) else np.asarray(v) for v in results]


def _objects(items: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
  return np.fromiter(items, object, len(items)).reshape(shape)
