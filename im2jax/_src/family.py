"""What the transforms know of a kind of operation."""

from collections.abc import Callable, Collection
import dataclasses
from typing import Any
import weakref

from jax import lax

from im2jax._src.jax_compat import jaxprs
from im2jax._src.jax_compat.jaxprs import ClosedJaxpr, Equation, Primitive, Site
from im2jax._src.jax_compat.lax_convolution import geometry_of
from im2jax._src.options import Options
from im2jax._src.windows.geometry import Geometry

_dense_layers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Family:
  """Some of lax's primitives, and ours that stand in for them.

  Attributes:
    originals: lax's primitives.
    replacements: ours, which have an `options` parameter.
    replace: gives our equation with the given options, or a jaxpr to put inline, for one of
      either kind.
    describe: gives the record of one of either kind, as it would run with the given options. With
      None, it is one that stays lax's.
    has: whether an equation with one of these primitives is of the family.
  """

  originals: Collection[Primitive]
  replacements: Collection[Primitive]
  replace: Callable[[Equation, Site, Options], Equation | ClosedJaxpr]
  describe: Callable[[Equation, Site, Options | None], Any]
  has: Callable[[Equation], bool] = lambda eqn: True


def options_at(eqn: Equation, site: Site, options: Options) -> Options:
  """Notes whether dense layers stand beside an equation, as they do in a network."""
  if site.jaxpr not in _dense_layers:
    # A layer and its input's gradient have the same number of weights, and count once.
    layers = (e for e in site.jaxpr.eqns if _is_dense(e) and not _is_kernel_gradient(e))
    _dense_layers[site.jaxpr] = len({jaxprs.operand_types(e)[1].size for e in layers})
  has_neighbours = _dense_layers[site.jaxpr] > _is_dense(eqn)
  return dataclasses.replace(options, in_network=True) if has_neighbours else options


def _is_dense(eqn: Equation) -> bool:
  return eqn.primitive is lax.conv_general_dilated_p and _geometry(eqn).groups == 1


def _is_kernel_gradient(eqn: Equation) -> bool:
  return _geometry(eqn).channels_lead_batch


def _geometry(eqn: Equation) -> Geometry:
  x, w = jaxprs.operand_types(eqn)
  return geometry_of(x.shape, w.shape, eqn.params)
