"""Deformable convolutions, as the transforms see them. They replace nothing of lax's."""

from typing import Any

from im2jax._src.jax_compat import primitives
from im2jax._src.jax_compat.jaxprs import Equation, Site
from im2jax._src.ops.blockwise.programs import Device, nested_in
from im2jax._src.ops.convolution.columns import Columns
from im2jax._src.ops.convolution.record import Record
from im2jax._src.ops.convolution.schedules.full import Full
from im2jax._src.ops.convolution.schedules.tiles import Tiles
from im2jax._src.ops.family import Family
from im2jax._src.ops.record import shared_fields
from im2jax._src.ops.sampling.sampling import DEFORM_CONV
from im2jax._src.options import Options
from im2jax._src.planning.plan import Plan

_REASON = "its columns are read between pixels"


def _replace(eqn: Equation, _: Site, options: Options) -> Equation:
  return eqn.replace(params={**eqn.params, "options": options})


def _describe(eqn: Equation, site: Site, options: Any) -> Record:
  program, dtype = nested_in(eqn.params["program"])[-1], eqn.params["dtype"]
  geometry, is_whole = program.geometry, options.strategy == "full"
  terms, device = geometry.groups * geometry.terms, Device(primitives.default_target(), {}, options)
  fields = shared_fields(eqn, site, geometry, Plan(Full if is_whole else Tiles, _REASON))
  fields |= dict(input_shape=geometry.operand_shapes[0], output_shape=geometry.result_shape)
  return Record(
    **fields | dict(dtype=dtype),
    variant="deformable",
    kernel_shape=geometry.operand_shapes[1],
    groups=geometry.groups,
    column_shape=Columns(geometry).shape,
    column_bytes=program.tile(device, geometry.rows, terms, dtype) * terms * dtype.itemsize,
    flops=geometry.flops,
    index_map=Columns(geometry).index_map,
  )


DEFORMABLE = Family((), {DEFORM_CONV.primitive}, _replace, _describe)
