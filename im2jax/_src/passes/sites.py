"""Where an equation stands: who calls it, and which dense layers share images with it."""

import collections
from collections.abc import Iterator, Sequence
import dataclasses
import functools
from typing import Any, Literal, TypeAlias, cast
import weakref

from jax import lax
from jax.extend import core, source_info_util

from im2jax._src.jax_compat import sources
from im2jax._src.jax_compat.inner import inner_jaxprs, within
from im2jax._src.jax_compat.lax_convolution import geometry_of
from im2jax._src.passes.interpreter import ELEMENTWISE
from im2jax._src.windows.sizes import known_or, surely_above

Layers: TypeAlias = frozenset[Any]
"""Dense layers, as pairs `(number of weights, n)`: at least `n` such layers run forward, up to 2.

Gradients give only `n = 0`, so that a layer and its gradients count as one.
"""

Fusion: TypeAlias = Literal["layer", "pool", None]
"""What XLA:CPU would fuse an operation with, since only work on single pixels lies between them.

For a dense layer it is a strided `"pool"` after it, perhaps past more layers, or else a `"layer"`
beside it. For such a pool it is the `"layer"` before it. A fused result is never stored whole.
"""

SOME_LAYER: Layers = frozenset([None])

_COSTLY = {"exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh", "erf", "erfc", "sin", "cos"}

_LOCAL = {*ELEMENTWISE, "jit", "custom_jvp_call", "broadcast_in_dim"}

_flows: weakref.WeakKeyDictionary[Any, "_Flow"] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Callers:
  """The chain of equations that call a jaxpr.

  Attributes:
    infos: their source information, innermost first.
    layers: the dense layers outside the jaxpr that share images with it.
    runs: how often it runs in each call of the program. A `while` loop counts once.
    in_loop: whether it is in a loop or a branch, which XLA compiles apart from the rest.
  """

  infos: tuple[Any, ...] = ()
  layers: Layers = frozenset()
  runs: int = 1
  in_loop: bool = False


TOP = Callers()


@dataclasses.dataclass(frozen=True)
class Site:
  """The location of an equation: the jaxpr that contains it, and the callers of that jaxpr."""

  jaxpr: Any
  callers: Callers = TOP

  def source_of(self, eqn: core.JaxprEqn) -> str:
    return sources.source_of(eqn.source_info, *self.callers.infos, source_info_util.current())

  def name_of(self, eqn: core.JaxprEqn) -> str:
    return sources.name_of(eqn.source_info, *self.callers.infos)

  def in_network(self, eqn: core.JaxprEqn) -> bool:
    own = {(weights, n) for weights, _ in _layers_in(eqn) for n in (0, 1)}
    return bool(self._layers_around(eqn) - own)

  @property
  def sees_neighbours(self) -> bool:
    return not self.callers.layers >= SOME_LAYER

  def follows_costly_function(self, eqn: core.JaxprEqn) -> bool:
    """Whether an exponential or the like lies between an equation's images and the layer before."""
    producers, waiting, seen = _flow_of(self.jaxpr).producers, _images(eqn)[:1], set()
    while waiting:
      if (image := waiting.pop()) in seen or image not in producers:
        continue
      seen.add(image)
      if any(inner.primitive.name in _COSTLY for inner in within(producers[image])):
        return True
      waiting += [] if _is_convolution(producers[image]) else _images(producers[image])
    return False

  def producer_of(self, image: Any) -> core.JaxprEqn | None:
    return _flow_of(self.jaxpr).producers.get(image) if isinstance(image, core.Var) else None

  def fusion_of(self, eqn: core.JaxprEqn) -> Fusion:
    if not self.sees_neighbours:
      return "layer"
    is_backward = sources.is_under("transpose", eqn.source_info, *self.callers.infos)
    return None if is_backward else _flow_of(self.jaxpr).fusions.get(eqn.outvars[0])

  def is_mapped(self, eqn: core.JaxprEqn) -> bool:
    return sources.is_under("vmap", eqn.source_info, *self.callers.infos)

  def inside(self, eqn: core.JaxprEqn) -> Callers:
    """The callers of the jaxprs that `eqn` holds."""
    name, outer = eqn.primitive.name, self.callers
    steps = known_or(eqn.params["length"], 1) if name == "scan" else 1
    in_loop = (
      outer.in_loop
      or name in ("while", "cond")
      or (name == "scan" and 0 < eqn.params["unroll"] < steps)
    )
    infos = (eqn.source_info, *outer.infos)
    return Callers(infos, self._layers_around(eqn), outer.runs * steps, in_loop)

  def _layers_around(self, eqn: core.JaxprEqn) -> Layers:
    """The dense layers that share images with `eqn`."""
    flow, images, outside = _flow_of(self.jaxpr), _images(eqn), self.callers.layers
    if not images or (group := flow.groups.get(images[0])) is None:
      return outside
    return flow.layers[group] | outside if group in flow.open else flow.layers[group]


def equations(jaxpr: Any, callers: Callers = TOP) -> Iterator[tuple[core.JaxprEqn, Site]]:
  """Every equation that a `Substitution` reaches without differentiating, in program order."""
  site = Site(jaxpr, callers)
  for eqn in jaxpr.eqns:
    yield eqn, site
    if eqn.primitive.name != "pallas_call":
      for inner in inner_jaxprs(eqn):
        yield from equations(inner, site.inside(eqn))


@dataclasses.dataclass(frozen=True)
class _Flow:
  """The images of a jaxpr, grouped into the components that its equations connect.

  A group is `open` if it contains a constant, an input or a result of the jaxpr.
  """

  groups: dict[Any, Any]
  layers: dict[Any, Layers]
  open: set[Any]
  producers: dict[Any, core.JaxprEqn]
  fusions: dict[Any, Fusion]


def _flow_of(jaxpr: Any) -> _Flow:
  jaxpr = jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr
  if jaxpr not in _flows:
    parents: dict[Any, Any] = {}

    def root(image: Any) -> Any:
      while (parent := parents.setdefault(image, image)) is not image:
        parents[image], image = parents[parent], parents[parent]
      return image

    linking = [(eqn, images) for eqn in jaxpr.eqns if (images := _images(eqn))]
    for _, images in linking:
      for image in images:
        parents[root(image)] = root(images[0])
    groups, layers = (
      {image: root(image) for image in [*parents]},
      collections.defaultdict[Any, Layers](frozenset),
    )
    for eqn, images in linking:
      layers[groups[images[0]]] = _together(layers[groups[images[0]]], _layers_in(eqn))
    ends = (v for v in (*jaxpr.constvars, *jaxpr.invars, *jaxpr.outvars) if isinstance(v, core.Var))
    producers = {result: eqn for eqn, _ in linking for result in eqn.outvars}
    open_groups = {groups[end] for end in ends if end in groups}
    _flows[jaxpr] = _Flow(groups, layers, open_groups, producers, _fusions(linking))
  return _flows[jaxpr]


def _fusions(linking: Sequence[tuple[core.JaxprEqn, list[core.Var]]]) -> dict[Any, Fusion]:
  """The `Fusion` of each dense layer and pool, by its result."""
  ends, summed = dict[Any, Fusion](), set[core.Var]()
  for eqn, images in reversed(linking):
    if images[-1] in summed:
      ends.pop(images[-1], None)
    if eqn.primitive.name == "reduce_sum" and not _is_local(eqn):
      summed.update(images)  # A batch norm needs its whole input first.
    elif _is_strided_pool(eqn):
      ends[images[0]] = "pool"
    elif _is_dense(eqn) or (images[-1] in ends and _is_local(eqn)):
      for image in images[:-1]:
        ends[image] = "pool" if "pool" in (ends.get(images[-1]), ends.get(image)) else "layer"
  fusions: dict[Any, Fusion] = {}
  for eqn, images in linking:
    follows = not fusions.keys().isdisjoint(images)
    if images[-1] in ends and (_is_dense(eqn) or (follows and _is_local(eqn))):
      fusions[images[-1]] = ends[images[-1]]
    elif follows and (_is_dense(eqn) or _is_strided_pool(eqn)):
      fusions[images[-1]] = "layer"
  return fusions


def _is_local(eqn: core.JaxprEqn) -> bool:
  """Whether it works on each pixel alone: elementwise, or as a norm over the channels."""
  return all(
    len(inner.params["axes"]) == 1
    if inner.primitive.name == "reduce_sum"
    else inner.primitive.name in _LOCAL
    for inner in within(eqn)
  )


def _is_strided_pool(eqn: core.JaxprEqn) -> bool:
  """Whether it is a pool whose windows hardly overlap."""
  if not eqn.primitive.name.startswith("reduce_window"):
    return False
  steps = zip(eqn.params["window_dimensions"], eqn.params["window_strides"], strict=True)
  return all(surely_above(2 * stride, window) for window, stride in steps)


def _is_dense(eqn: core.JaxprEqn) -> bool:
  """Whether it is a convolution without groups that gives images."""
  return _is_convolution(eqn) and (1,) in {layer[1:] for layer in _layers_in(eqn)}


def _images(eqn: core.JaxprEqn) -> list[core.Var]:
  """An equation's operands and results of rank 3 or more, except for a convolution's kernel."""
  atoms = [*eqn.invars, *eqn.outvars]
  if _is_convolution(eqn):
    atoms = atoms[:2] if _is_kernel_gradient(eqn) else [atoms[0], atoms[-1]]
  return [v for v in atoms if isinstance(v, core.Var) and getattr(v.aval, "ndim", 0) >= 3]


def _layers_in(eqn: core.JaxprEqn) -> Layers:
  if not _is_convolution(eqn):
    inner = (flow.layers[group] for flow in map(_flow_of, inner_jaxprs(eqn)) for group in flow.open)
    layers = functools.reduce(_together, inner, frozenset[Any]())
  elif eqn.params["feature_group_count"] != 1 or eqn.params["batch_group_count"] != 1:
    return frozenset()
  elif _is_kernel_gradient(eqn):
    return frozenset([(cast(Any, eqn.outvars[0].aval).size, 0)])
  else:
    layers = frozenset((cast(Any, eqn.invars[1].aval).size, n) for n in (0, 1))
  is_backward = layers and sources.is_under("transpose", eqn.source_info)
  return frozenset((weights, 0) for weights, _ in layers) if is_backward else layers


def _together(these: Layers, those: Layers) -> Layers:
  return these | those | {(weights, 2) for weights, n in these & those if n == 1}


def _is_convolution(eqn: core.JaxprEqn) -> bool:
  return isinstance(eqn.params.get("dimension_numbers"), lax.ConvDimensionNumbers)


def _is_kernel_gradient(eqn: core.JaxprEqn) -> bool:
  x, w = (cast(Any, atom.aval).shape for atom in eqn.invars[:2])
  return geometry_of(x, w, eqn.params).is_kernel_gradient
