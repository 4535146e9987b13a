"""`explain`: what `rewrite` would do to a function, without running it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

import jax
import numpy as np

from im2jax._src.conv.family import CONVOLUTIONS, Advice, Record, advice_for
from im2jax._src.jax_compat import jaxprs
from im2jax._src.jax_compat.hiding_places import hiding_places
from im2jax._src.jax_compat.primitives import on_device_of
from im2jax._src.ndimage.family import FilterRecord
from im2jax._src.options import OptionKeywords
from im2jax._src.passes import sites
from im2jax._src.passes.temporaries import MAX_REUSED_BYTES, temporary_bytes
from im2jax._src.pool.primitives import PoolRecord
from im2jax._src.transforms import families, tracing
from im2jax._src.transforms.families import Where
from im2jax._src.transforms.freeze import Frozen
from im2jax._src.transforms.report import Remarks, Report
from im2jax._src.transforms.rewrite import Rewriter


def explain(
  fn: Callable[..., Any],
  *,
  where: Where | None = None,
  pooling: bool | None = None,
  **options: Unpack[OptionKeywords],
) -> Callable[..., Report]:
  """Returns a function that takes `fn`'s arguments and lists its convolutions.

  >>> x, w = jnp.ones((1, 16, 16, 4)), jnp.ones((3, 3, 4, 16))
  >>> (record,) = im2jax.explain(im2jax.conv)(x, w)
  >>> record.variant, record.column_shape
  ('dense', (1, 196, 36))

  It only traces `fn`, so a `jax.ShapeDtypeStruct` can stand for any array. With
  `strategy="tuned"` it times the layers that have no stored choice yet, on arrays of its own.

  Args:
    fn: a function that JAX can trace. A function from `freeze` keeps its own options.
    where: as for `rewrite`.
    pooling: as for `rewrite`.
    **options: as for `rewrite`, so direct im2jax calls keep their own.
  """
  rewriter = Rewriter.checked("explain", options, pooling, where)
  tracing.check_callable("explain", "fn", fn)

  def report(*args: Any, **kwargs: Any) -> Report:
    with on_device_of((args, kwargs, fn.constants if isinstance(fn, Frozen) else fn)):
      return described(args, kwargs)

  def described(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Report:
    if isinstance(fn, Frozen):
      found = fn.specialize(args, kwargs, expands=True)
      jaxpr, frozen = found.traced.jaxpr, found.frozen
      notes = [f"Prepared once from the constants: {found.prepared_bytes:,} bytes."]
    else:
      jaxpr = tracing.trace_as_rewrite_does("explain", (fn, args, kwargs))
      frozen, notes = {}, []
    records, advice, kernels, times = [], [], [], []
    for eqn, site in sites.equations(jaxpr):
      if family := families.family_of(eqn):
        eqn = (
          frozen.get(id(eqn), eqn) if isinstance(fn, Frozen) else rewriter.eqn_with_fast_math(eqn)
        )
        used = eqn.params.get("options")
        if rewriter.chooses(eqn, site) and not isinstance(fn, Frozen):
          family.replace(eqn, site, used := rewriter.options)  # Raises if `rewrite` would.
        records.append(family.describe(eqn, site, used))
        if seconds := family.seconds(eqn, site, used):
          times.append(np.multiply(seconds, site.callers.runs))
        if isinstance(records[-1], Record):
          is_layer = family is CONVOLUTIONS
          advice.append(advice_for(eqn, site, used) if is_layer else [])
          kernels.append(jaxprs.constant_operands(eqn, jaxpr)[1] if is_layer else None)
    if rewriter.options.fast_math and any(Advice.FFT in kinds for kinds in advice):
      notes.append("A direct call keeps its own options, so give fast_math=True to that call.")
    layers = tuple(record for record in records if isinstance(record, Record))
    if any(layer.schedule == "xla" and (layer.gain or 0) > 2 for layer in layers):
      notes.append("An xla layer gains in a loop because rewrite gives it a fast layout.")
    if trains := any(layer.is_kernel_gradient for layer in layers):
      advice = [[kind for kind in kinds if kind is not Advice.FREEZE] for kinds in advice]
    notes += _verdict(times, jaxpr, trains)
    arguments = (*fn.constants, *args) if isinstance(fn, Frozen) else args
    return Report(
      layers,
      hiding_places(jaxpr),
      tuple(record for record in records if isinstance(record, PoolRecord)),
      tuple(record for record in records if isinstance(record, FilterRecord)),
      Remarks(notes, advice, _paths_of(kernels, arguments)),
    )

  return report


def _verdict(times: Sequence[np.ndarray], jaxpr: Any, trains: bool) -> list[str]:
  """What the function will gain, and what its temporaries call for."""
  if not times:
    return []
  gain = np.divide(*np.sum(times, 0))
  sentence = "Together, its convolutions and pools should run "
  sentence += f"{gain:.{int(gain < 10)}f} times as fast as lax's"
  if (size := temporary_bytes(jaxpr)) > MAX_REUSED_BYTES:
    sentence += f"; its temporaries, about {size >> 20:,} MiB, page-fault in each call unless you "
    sentence += "call im2jax.keep_memory() first" + ", or use im2jax.tiled" * (not trains)
  return [f"{sentence}."]


def _paths_of(kernels: Sequence[Any], arguments: Sequence[Any]) -> list[str]:
  """A name for each kernel, or "": `layer1.0.conv1` for `params["layer1.0.conv1.weight"]`."""
  paths = {
    id(leaf): jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".weight")
    for argument in arguments
    if isinstance(argument, Mapping) and all(isinstance(key, str) for key in argument)
    for path, leaf in jax.tree.leaves_with_path(argument)
  }
  return [paths.get(id(kernel), "") for kernel in kernels]
