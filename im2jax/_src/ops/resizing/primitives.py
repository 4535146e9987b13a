"""The linear primitive that resizes axis `at`. Its transpose is the same pass, on another band."""

from collections.abc import Mapping, Sequence
import dataclasses
from typing import Any

import jax
from jax import lax
from jax.image import ResizeMethod
import jax.numpy as jnp
import numpy as np

from im2jax._src.jax_compat import derivatives, experiments, primitives
from im2jax._src.ops.blockwise.primitives import Blockwise
from im2jax._src.ops.blockwise.programs import Device
from im2jax._src.ops.boundaries import shard_count
from im2jax._src.ops.resizing import passes
from im2jax._src.ops.resizing.bands import Resizing, band_of
from im2jax._src.target import Target
from im2jax._src.windows.geometry import Axis
from im2jax._src.windows.halos import Cut, Shards
from im2jax._src.windows.labels import Labels
from im2jax._src.windows.loops import Span

TABLE = Blockwise("im2jax_table_pass")


def by_any_table(x: jax.Array, at: int, sources: Any, weights: Any = None) -> jax.Array:
  """Runs `weighted_gathers` with tables that may be traced. Axis `at` is never sharded."""
  labels = tuple("" if i == at else str(i) for i in range(x.ndim))
  tables = [sources] if weights is None else [sources, weights]
  result = jax.ShapeDtypeStruct((*x.shape[:at], sources.shape[1], *x.shape[at + 1 :]), x.dtype)
  program = _TablePass(at, tuple(len(sources) if i == at else 1 for i in range(x.ndim)))
  return TABLE(program, [x, *tables], (labels, *[("", "")] * len(tables), labels), result)


@dataclasses.dataclass(frozen=True)
class _TablePass:
  at: int
  window: tuple[int, ...]

  def run(self, device: Device, /, *operands: jax.Array) -> jax.Array:
    return passes.weighted_gathers(device.target, operands[0], self.at, *operands[1:])


def _result_type(x: Any, *, resizing: Resizing, at: int) -> Any:
  shape, spec = [*x.shape], [*x.sharding.spec]
  shape[at] = resizing.rows
  spec[at] = None if shape[at] % shard_count(x, at) else spec[at]
  return x.update(shape=tuple(shape), sharding=x.sharding.update(spec=jax.P(*spec)))


def _expand(target: Target, x: jax.Array, *, resizing: Resizing, at: int) -> jax.Array:
  if resizing.fits_table:
    return passes.by_table(target, resizing, x, at, *band_of(resizing))
  if resizing.method == ResizeMethod.NEAREST:
    return passes.by_jax(resizing, x, at)
  return passes.in_tiles(target, resizing, x, at, Span(0, resizing.rows))


def _label(target: Target, x: Any, *, resizing: Resizing, at: int) -> Labels | None:
  if resizing.method == ResizeMethod.NEAREST and not resizing.fits_table:
    return None
  local = Target(target.platform)

  def run(shards: Mapping[str, Shards], x: jax.Array) -> jax.Array:
    if not (spread := shards.get(str(at))):
      return _expand(local, x, resizing=resizing, at=at)

    def fetched(starts: np.ndarray, ends: np.ndarray) -> jax.Array:
      axes = [Axis(int((ends - starts).max()), 1)]
      return Cut(spread, resizing.sources, starts.tolist(), axes).fetch(x, at)

    if not resizing.fits_table:
      count = spread.block(resizing.rows)
      rows = count * np.arange(spread.count)
      starts, lasts = (resizing.first_source(r) for r in (rows, rows + count - 1))
      span, start = Span(spread.own(rows.tolist()), count), spread.own(starts.tolist())
      return passes.in_tiles(
        local, resizing, fetched(starts, lasts + resizing.taps), at, span, start
      )
    extra = -resizing.rows % spread.count
    sources, weights = (
      np.stack(np.split(np.pad(table, [(0, 0), (0, extra)], "edge"), spread.count, 1))
      for table in band_of(resizing)
    )
    starts, own = sources.min((1, 2)), lax.axis_index(spread.names)
    tables = (jnp.asarray(table)[own] for table in (sources - starts[:, None, None], weights))
    return passes.by_table(local, resizing, fetched(starts, sources.max((1, 2)) + 1), at, *tables)

  return Labels.one_to_one(x.shape, 2, run)


def _batch(
  operands: Sequence[jax.Array], axes: Sequence[int], *, resizing: Resizing, at: int
) -> jax.Array:
  return resize_p.bind(jnp.moveaxis(operands[0], axes[0], 0), resizing=resizing, at=at + 1)


def _transpose(cotangent: jax.Array, _: Any, *, resizing: Resizing, at: int) -> jax.Array:
  return resize_p.bind(cotangent, resizing=resizing.transposed(), at=at)


resize_p = primitives.define("im2jax_resize", _result_type, _expand, _batch, _label)
derivatives.define_linear(resize_p, _transpose)
experiments.treat_as_linear(resize_p)
experiments.treat_as_copy(resize_p)
