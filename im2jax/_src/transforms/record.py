"""The description of one convolution, as `explain` lists it and `where` receives it."""

from collections.abc import Callable
import dataclasses
import functools
from typing import TypeAlias

import jax
from jax.extend import core
import numpy as np

from im2jax._src import jaxprs
from im2jax._src.columns import Columns
from im2jax._src.geometry import Variant
from im2jax._src.options import Options
from im2jax._src.primitives import expansion
from im2jax._src.primitives.convolution import Convolution


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
  """One convolution.

  Attributes:
    variant: `"dense"`, `"grouped"`, `"depthwise"`, `"transposed"` or `"quantized"`.
    schedule: what will run on the default backend; `"xla"` where XLA's convolution is kept.
    reason: why, in a few words.
    input_shape: the input's shape, in its own layout.
    kernel_shape: the kernel's shape, in its own layout.
    output_shape: the result's shape.
    dtype: the input's type.
    window: the kernel's spatial sizes.
    strides: the step between windows on each spatial axis.
    dilation: the step between a window's taps on each spatial axis.
    input_dilation: the step between input pixels: a transposed convolution's strides.
    groups: the number of feature or batch groups.
    column_shape: the shape of the whole column tensor.
    column_bytes: the largest column buffer that the schedule makes.
    flops: two for each multiply-add.
    index_map: column index to padded input index, in MLIR's affine syntax.
    source: the calling file and line.
  """

  variant: Variant
  schedule: str
  reason: str
  input_shape: tuple[int, ...]
  kernel_shape: tuple[int, ...]
  output_shape: tuple[int, ...]
  dtype: np.dtype
  window: tuple[int, ...]
  strides: tuple[int, ...]
  dilation: tuple[int, ...]
  input_dilation: tuple[int, ...]
  groups: int
  column_shape: tuple[int, ...]
  column_bytes: int
  flops: int
  index_map: str
  source: str


Where: TypeAlias = Callable[[Record], bool]


def _expanded_column_bytes(eqn: core.JaxprEqn, options: Options) -> int:
  """Zero points expand into several convolutions, and a correction term's may be the largest."""
  expand = expansion.expansion(
    eqn.primitive, expansion.default_target(), eqn.outvars[0].aval, eqn.params
  )
  inner = (e for e, _ in jaxprs.equations(jaxprs.trace_in_place_of(eqn, expand)))
  sizes = (describe(e, options).column_bytes for e in inner if expansion.is_ours(e.primitive))
  return functools.reduce(jax.core.max_dim, sizes)


def describe(eqn: core.JaxprEqn, options: Options) -> Record:
  """Describes a convolution equation, lax's or ours, as it would run with `options`."""
  x, w, *zero_points = avals = jaxprs.operand_types(eqn)
  convolution = Convolution.of(avals, eqn.params)
  geometry, columns = convolution.geometry, Columns(convolution.geometry)
  plan = convolution.plan(options, expansion.default_target())
  return Record(
    variant=convolution.variant,
    schedule=plan.schedule,
    reason=plan.reason,
    input_shape=x.shape,
    kernel_shape=w.shape,
    output_shape=geometry.result_shape,
    dtype=x.dtype,
    window=geometry.window_shape,
    strides=tuple(axis.stride for axis in geometry.axes),
    dilation=tuple(axis.dilation for axis in geometry.axes),
    input_dilation=tuple(axis.input_dilation for axis in geometry.axes),
    groups=geometry.groups,
    column_shape=columns.shape,
    column_bytes=_expanded_column_bytes(eqn, options) if zero_points else plan.column_bytes,
    flops=geometry.flops,
    index_map=columns.index_map,
    source=jaxprs.source_of(eqn),
  )
