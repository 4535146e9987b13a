"""lax's convolution, and the parameters of its primitive."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax import lax

from im2jax._src.windows.geometry import Axis, Geometry
from im2jax._src.windows.sizes import python_int

lax_convolve = lax.conv_general_dilated
"""Looked up once, because users may assign our drop-in to that name."""


def geometry_of(
  lhs_shape: Sequence[Any], rhs_shape: Sequence[Any], params: Mapping[str, Any]
) -> Geometry:
  """The geometry of lax's convolution primitive, from its operands' shapes and its parameters."""
  layout = params["dimension_numbers"]
  images, _, *sizes = (lhs_shape[axis] for axis in layout.lhs_spec)
  features, channels, *window = (rhs_shape[axis] for axis in layout.rhs_spec)
  batch_groups = python_int(params["batch_group_count"])
  groups = python_int(params["feature_group_count"]) * batch_groups
  axes = tuple(
    Axis(
      size=sizes[i],
      window=window[i],
      stride=int(params["window_strides"][i]),
      dilation=int(params["rhs_dilation"][i]),
      low=python_int(params["padding"][i][0]),
      high=python_int(params["padding"][i][1]),
      input_dilation=int(params["lhs_dilation"][i]),
    )
    for i in range(len(sizes))
  )
  return Geometry(
    axes=axes,
    batch=images // batch_groups,
    channels=channels,
    features=features // groups,
    groups=groups,
    groups_split_batch=batch_groups != 1,
    layout=layout,
  )
