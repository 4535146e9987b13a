"""Where an axis goes in an equation that treats each of its positions on its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core
import numpy as np

from im2jax._src.jax_compat import jaxprs
from im2jax._src.passes.interpreter import ELEMENTWISE
from im2jax._src.strips.values import Unsupported

PER_ELEMENT = ELEMENTWISE | {
  *("real", "imag", "complex", "conj", "nextafter", "digamma", "log2", "one_minus_square"),
  *("lt_to", "le_to", "eq_to", "name", "pvary", "reshard", "sharding_constraint", "stage"),
  *("im2jax_rescale_sum", "bitcast_convert_type"),
}
REDUCTIONS = {f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or")}
CUMULATIVE = {f"cum{name}" for name in ("sum", "prod", "max", "min", "logsumexp")}

# By primitive, the parameter that names the axes that it drops, or that it mixes and keeps.
_DROPS = dict.fromkeys((*REDUCTIONS, "argmax", "argmin"), "axes")
_DROPS |= dict(squeeze="dimensions", unstack="axis")
_MIXES = dict.fromkeys((*CUMULATIVE, "split", "top_k"), "axis")
_MIXES |= dict(concatenate="dimension", sort="dimension", rev="dimensions", im2jax_resize="at")


class Route(NamedTuple):
  """The axis in each operand (None where it has none) and in the results.

  `sized` is a parameter that holds the axis's size, and its place there.
  """

  operands: Sequence[int | None]
  result: int
  sized: tuple[str, int] | None = None


def route_of(eqn: core.JaxprEqn, operand: int, axis: int, name: str = "") -> Route:
  """Follows an `axis` of one operand. Raises `Unsupported` if the equation mixes its positions."""
  name, params, result = name or eqn.primitive.name, eqn.params, jaxprs.result_type(eqn)
  shapes = [t.shape for t in jaxprs.operand_types(eqn)]
  size, rank, only = shapes[operand][axis], len(shapes[operand]), [None] * (len(shapes) - 1)
  is_kept = operand == 0 and result.shape[axis : axis + 1] == (size,)
  if name in PER_ELEMENT and result.shape[axis : axis + 1] == (size,):
    return Route([axis if shape[axis : axis + 1] == (size,) else None for shape in shapes], axis)
  if name in _DROPS and axis not in (dropped := np.atleast_1d(params[_DROPS[name]])):
    return Route([axis], axis - int(sum(dropped < axis)))
  if name in _MIXES and axis not in np.atleast_1d(params[_MIXES[name]]):
    return Route([axis] * len(shapes), axis)
  match name:
    case "transpose":
      return Route([axis], params["permutation"].index(axis))
    case "broadcast_in_dim" if result.shape[at := params["broadcast_dimensions"][axis]] == size:
      return Route([axis], at, ("shape", at))
    case "stack":
      return Route([axis] * len(shapes), axis + (params["axis"] <= axis))
    case "tile" if is_kept:
      return Route([axis], axis)
    case "pad" if is_kept and not any(params["padding_config"][axis]):
      return Route([axis, None], axis)
    case "fft" if axis < rank - len(params["fft_lengths"]):
      return Route([axis], axis)
    case "slice" if is_kept:
      return Route([axis], axis, ("limit_indices", axis))
    case "dynamic_slice" if is_kept:
      return Route([axis, *only], axis, ("slice_sizes", axis))
    case "dynamic_update_slice" if shapes[0][axis] == shapes[1][axis]:
      return Route([axis, axis, *only[1:]], axis)
    case "dot_general":
      return _of_product(params["dimension_numbers"], [*map(len, shapes)], operand, axis)
    case "gather":
      return _of_gather(eqn, operand, axis)
  if name.startswith("scatter"):
    return _of_scatter(params["dimension_numbers"], shapes, operand, axis)
  numbers: Any = params.get("dimension_numbers")
  is_layer = isinstance(numbers, lax.ConvDimensionNumbers) and params["batch_group_count"] == 1
  if is_layer and (operand, axis) == (0, numbers.lhs_spec[0]):
    return Route([axis, *only], numbers.out_spec[0])
  raise Unsupported


def _of_product(numbers: Any, ranks: Sequence[int], operand: int, axis: int) -> Route:
  contracted, batch = numbers
  if axis in batch[operand]:
    at = batch[operand].index(axis)
    return Route([axes[at] for axes in batch], at)
  free = [(i, a) for i in (0, 1) for a in range(ranks[i]) if a not in (*contracted[i], *batch[i])]
  if (operand, axis) not in free:
    raise Unsupported
  at = len(batch[0]) + free.index((operand, axis))
  return Route([None, axis] if operand else [axis, None], at)


def _of_gather(eqn: core.JaxprEqn, operand: int, axis: int) -> Route:
  numbers, (x, indices) = eqn.params["dimension_numbers"], jaxprs.operand_types(eqn)
  by_index = [a for a in range(jaxprs.result_type(eqn).ndim) if a not in numbers.offset_dims]
  pairs = [*zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)]
  if pair := next((pair for pair in pairs if pair[operand] == axis), None):
    return Route(pair, by_index[pair[1]])
  if operand == 1 and axis < indices.ndim - 1:
    return Route([None, axis], by_index[axis])
  dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
  if operand or axis in (*dropped, *numbers.start_index_map):
    raise Unsupported
  if eqn.params["slice_sizes"][axis] != x.shape[axis]:
    raise Unsupported
  at = numbers.offset_dims[axis - sum(a < axis for a in dropped)]
  return Route([axis, None], at, ("slice_sizes", axis))


def _of_scatter(numbers: Any, shapes: Sequence[Any], operand: int, axis: int) -> Route:
  dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
  kept = [a for a in range(len(shapes[0])) if a not in dropped]
  for ours, theirs in zip(kept, numbers.update_window_dims, strict=True):
    is_whole = shapes[0][ours] == shapes[2][theirs]
    is_indexed = ours in numbers.scatter_dims_to_operand_dims
    if (ours, None, theirs)[operand] == axis and is_whole and not is_indexed:
      return Route([ours, None, theirs], ours)
  raise Unsupported
