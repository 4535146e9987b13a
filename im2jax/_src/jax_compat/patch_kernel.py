"""Recognises the kernel of `lax.conv_general_dilated_patches` by the equations that build it."""

from collections.abc import Sequence
from typing import Any

from jax.extend import core
import numpy as np

from im2jax._src.windows.dtypes import has_zero


def is_patch_kernel(
  convolution: core.JaxprEqn, jaxpr: Any, order: Sequence[int], channels: int, taps: int
) -> bool:
  """Whether an equation's kernel, transposed to `order`, is an identity matrix for each channel.

  lax makes one identity matrix, repeats it, reshapes it, and moves two axes. Only that sequence
  of equations is recognised.
  """
  makers = {eqn.outvars[0]: eqn for eqn in jaxpr.eqns if len(eqn.outvars) == 1}

  def made_by(atom: Any, name: str, **params: Any) -> core.JaxprEqn | None:
    eqn = makers.get(atom) if isinstance(atom, core.Var) else None
    fits = eqn and eqn.primitive.name == name and all(eqn.params[k] == params[k] for k in params)
    return eqn if fits else None

  def before(atom: Any, name: str, **params: Any) -> Any:
    """The input of the `name` equation that produced `atom`, or `atom` if lax omitted that step."""
    return eqn.invars[0] if (eqn := made_by(atom, name, **params)) else atom

  kernel = before(convolution.invars[1], "pvary")
  if moved := made_by(kernel, "transpose"):
    kernel, order = moved.invars[0], [moved.params["permutation"][axis] for axis in order]
  repeated = made_by(
    before(kernel, "reshape", dimensions=None),
    "broadcast_in_dim",
    shape=(channels, taps, taps),
    broadcast_dimensions=(1, 2),
  )
  if not (repeated and [*order] == sorted(order) and has_zero(kernel.aval.dtype)):
    return False
  if not (diagonal := made_by(before(repeated.invars[0], "convert_element_type"), "eq")):
    return False
  rows, columns = diagonal.invars
  if (offset := made_by(rows, "add")) and getattr(offset.invars[1], "val", None) == 0:
    rows = offset.invars[0]
  return all(
    made_by(index, "iota", shape=(taps, taps), dimension=axis, dtype=np.int32)
    for axis, index in enumerate((rows, columns))
  )
