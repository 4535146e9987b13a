"""`freeze`: compiles a model for serving, and preprocesses its weights only once."""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import inspect
import threading
from typing import Any, Unpack
import weakref

import jax
from jax.extend import core
import jax.numpy as jnp
import numpy as np

from im2jax._src.conv.family import CONVOLUTIONS
from im2jax._src.jax_compat import jaxprs, primitives
from im2jax._src.options import OptionKeywords
from im2jax._src.passes import hoisting
from im2jax._src.passes.hoisting import Constant, Hoister
from im2jax._src.transforms import families, snapshots, tracing
from im2jax._src.transforms.families import Where
from im2jax._src.transforms.frameworks import nnx_state
from im2jax._src.transforms.rewrite import Rewriter
from im2jax._src.transforms.snapshots import Snapshots
from im2jax._src.windows.sizes import is_static

_ARRAYS = (jax.Array, jax.Ref, np.ndarray, np.number, np.bool_, jax.ShapeDtypeStruct)


def freeze(
  fn: Callable[..., Any],
  *constants: Any,
  where: Where | None = None,
  pooling: bool | None = None,
  **options: Unpack[OptionKeywords],
) -> Callable[..., Any]:
  """Returns `fn` with its first arguments fixed, rewritten and compiled.

  >>> def smooth(taps, signal):
  ...   return jnp.convolve(signal, taps / taps.sum(), "valid")
  >>> serve = im2jax.freeze(smooth, jnp.ones(2))
  >>> serve(jnp.arange(4.0))
  Array([0.5, 1.5, 2.5], dtype=float32)

  Everything that depends only on the constants is computed once, not in each call. That includes
  your own arithmetic on them, and converting each kernel to the form that its schedule reads. Like
  `jax.jit`, the result compiles once for each shape of its arguments.

  Args:
    fn: a function that JAX can trace. The arrays that it holds or closes over are constants too.
    *constants: the first arguments of `fn`, as pytrees. They are copied.
    where: as for `rewrite`.
    pooling: as for `rewrite`.
    **options: as for `rewrite`.
  """
  rewriter = Rewriter.checked("freeze", options, pooling, where)
  tracing.check_callable("freeze", "fn", fn)
  return Frozen(fn, constants, rewriter)


@dataclasses.dataclass(frozen=True)
class Specialization:
  """A frozen function, for one shape of its arguments.

  Attributes:
    traced: its rewritten jaxpr, which still has all the work on the constants.
    frozen: maps the `id` of each convolution equation in `traced` whose kernel is prepared once to
      a copy that is marked so for the planner.
    needs: the constants that `run` takes.
    run: takes the arrays for `needs` and those of the arguments, and returns the result's arrays.
    run_in_same_settings: the same, but it returns None if JAX's settings have changed.
  """

  traced: jaxprs.Traced
  frozen: Mapping[int, core.JaxprEqn]
  needs: Sequence[Constant]
  run: Callable[[Sequence[jax.Array], Sequence[Any]], Sequence[jax.Array]]
  run_in_same_settings: Callable[..., Sequence[jax.Array] | None]

  @property
  def prepared_bytes(self) -> int:
    return sum(c.aval.size * c.aval.dtype.itemsize for c in self.needs if c.step)


class Frozen:
  """What `freeze` returns."""

  def __init__(self, fn: Callable[..., Any], constants: Sequence[Any], rewriter: Rewriter):
    if inspect.ismethod(fn) and nnx_state.is_module(fn.__self__):
      constants, fn = (fn.__self__, *constants), fn.__func__
    self._rewriter, self._snapshots = rewriter, Snapshots()
    self._fn, self.constants = self._snapshots.fixed((fn, constants))
    self._snapshots.guard((self._fn, self.constants))
    self._hoister = Hoister(self._snapshots.copy_of)
    # By JAX's settings, and then by the arguments' types and static values.
    self._specializations: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = (
      weakref.WeakKeyDictionary()
    )
    self._served: dict[Any, Any] = {}  # The last one for each `_outline`.
    self._prepared: dict[Constant, jax.Array] = {}
    self._lock = threading.RLock()

  def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
    # Finding the program can take a tenth of a small model's time, so a repeated call skips that.
    leaves, tree = jax.tree.flatten((args, kwargs))
    outline = jaxprs.is_top_level() and _outline(leaves, tree)
    if served := self._served.get(outline):
      found, prepared = served
      if (results := found.run_in_same_settings(prepared, leaves)) is not None:
        return found.traced.rebuild(results)
    leaves, tree = _arguments(args, kwargs)
    arrays = [leaf for leaf in leaves if _is_traced(leaf)]
    types, statics = [*map(jax.typeof, arrays)], _static_keys(leaves)
    is_known = is_static(*(size for t in types for size in t.shape))
    if not is_known or jax.sharding.get_abstract_mesh().manual_axes:  # No program would be reused.
      fn, constants = self._restored()
      args, kwargs = jax.tree.unflatten(tree, leaves)
      return self._rewriter.call(fn, (*constants, *args), kwargs)
    # Derivatives, batching and sharding need the primitives, and not what they expand into.
    expands = jaxprs.is_top_level() and not any(map(_is_sharded, arrays))
    known = self._specializations.setdefault(jaxprs.current_settings(), {})
    if (key := (tree, *types, *statics, expands, *_placements(arrays))) not in known:
      with self._lock:
        if key not in known:  # Another thread may have built it meanwhile.
          known[key] = self.prepare(args, kwargs, expands)
    found, prepared = known[key]
    if expands and (results := found.run_in_same_settings(prepared, arrays)) is not None:
      if outline:
        self._served[outline] = found, prepared
      return found.traced.rebuild(results)
    return found.traced.rebuild(found.run(prepared, arrays))

  def __reduce__(self) -> tuple[Any, ...]:
    return Frozen, (*self._restored(), self._rewriter)

  def __deepcopy__(self, memo: Any) -> "Frozen":
    return self  # Like a function, it never changes.

  def specialize(
    self, args: Sequence[Any], kwargs: Mapping[str, Any], expands: bool, settings: object = None
  ) -> Specialization:
    """Specializes to the types of these arguments. It prepares nothing."""
    traced = self._rewriter.rewritten(self.trace(args, kwargs))
    frozen: dict[int, core.JaxprEqn] = {}
    bodies: dict[Any, core.ClosedJaxpr] = {}

    def expand(eqn: core.JaxprEqn, is_constant: Sequence[bool]) -> core.ClosedJaxpr | None:
      family = families.family_of(eqn)
      is_layer = family is CONVOLUTIONS and primitives.is_ours(eqn.primitive)
      if not (expands and is_layer and is_constant[1]):
        return None
      context = dataclasses.replace(eqn.params["context"], has_constant_kernel=True)
      frozen[id(eqn)] = eqn.replace(params={**eqn.params, "context": context})
      if (layer := (*eqn.params.values(), *jaxprs.operand_types(eqn), eqn.ctx)) not in bodies:
        bodies[layer] = primitives.expanded(frozen[id(eqn)], is_compiling=True)
      return bodies[layer]

    with self._lock:
      needs, run = self._hoister.split(traced.jaxpr, expand)
    return Specialization(traced, frozen, needs, jax.jit(run), jaxprs.jit_only_in(settings, run))

  def prepare(
    self, args: Sequence[Any], kwargs: Mapping[str, Any], expands: bool
  ) -> tuple[Specialization, list[jax.Array]]:
    """The `Specialization` for these arguments, and the arrays that it needs."""
    device = primitives.on_device_of((args, kwargs, self.constants, self._fn))
    settings = jaxprs.current_settings()
    with self._lock, jax.core.eval_context(), device:
      found = self.specialize(args, kwargs, expands, settings)
      new = [constant for constant in found.needs if constant not in self._prepared]
      self._prepared |= zip(new, hoisting.compute(new), strict=True)
    return found, [self._prepared[constant] for constant in found.needs]

  def _restored(self) -> tuple[Callable[..., Any], Sequence[Any]]:
    with self._lock:
      return self._snapshots.restored((self._fn, self.constants))

  def trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> jaxprs.Traced:
    (leaves, tree), (fn, constants) = _arguments(args, kwargs), self._restored()
    types = [jax.typeof(leaf) for leaf in leaves if _is_traced(leaf)]

    updated: dict[Any, Any] = {}

    def call_on_copies(*arrays: jax.Array) -> tuple[Any, dict[Any, Any]]:
      unused = iter(arrays)
      filled = [next(unused) if _is_traced(leaf) else leaf for leaf in leaves]
      args, kwargs = jax.tree.unflatten(tree, filled)
      return nnx_state.call_on_copies((lambda f, c: f(*c, *args, **kwargs), (fn, constants), {}))

    def call(*arrays: jax.Array) -> Any:
      result, updates = call_on_copies(*arrays)
      updated.update(dict.fromkeys(updates))
      return result

    with tracing.protecting_models("freeze"):
      try:
        traced = jaxprs.trace(call, *types)
      except (TypeError, IndexError):
        # It may need a value that only depends on the constants, such as a filter's footprint.
        traced = jaxprs.trace(jax.ensure_compile_time_eval()(call), *types)
    # NNX's loops and checkpoints set every variable, if only to the value that it had.
    if updated:
      before = [*map(nnx_state.variables_of((fn, constants)).get, updated)]
      after = jax.make_jaxpr(lambda *arrays: [*call_on_copies(*arrays)[1].values()])(*types)
      if not jaxprs.always_gives(after, jax.tree.leaves(before)):
        raise ValueError(
          "freeze: the function updates the variables of a Flax NNX module (BatchNorm statistics "
          "or dropout keys, say), but a frozen function keeps no state. For inference call "
          "model.eval() first. To keep the updates, use im2jax.rewrite."
        )
    return traced


def _outline(leaves: Sequence[Any], tree: Any) -> tuple[Any, ...] | None:
  """With JAX's settings, this decides which program runs. It is None unless all are arrays."""
  outline = [tree]
  for leaf in leaves:
    if type(leaf) is np.ndarray:
      outline.append((leaf.shape, leaf.dtype))
    elif isinstance(leaf, jax.Array):
      outline.append((jax.typeof(leaf), leaf.committed and leaf.sharding))
    else:
      return None
  return (*outline,)


def _arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], Any]:
  """The leaves of the arguments, with other libraries' arrays converted, and their tree."""
  leaves, tree = jax.tree.flatten((args, kwargs))
  return [leaf if _is_traced(leaf) else _converted(leaf) for leaf in leaves], tree


def _converted(leaf: Any) -> Any:
  protocols = ("__array__", "__array_interface__", "__jax_array__")
  if isinstance(leaf, type | str | bytes) or not any(hasattr(leaf, name) for name in protocols):
    return leaf
  try:
    return jnp.array(leaf)
  except Exception as error:
    raise TypeError(
      f"freeze: an argument of type {type(leaf).__name__} cannot become a JAX array: {error}"
    ) from error


def _static_keys(leaves: Sequence[Any]) -> list[Any]:
  try:
    return [(i, snapshots.static_key_of(v)) for i, v in enumerate(leaves) if not _is_traced(v)]
  except snapshots.Mutable as error:
    raise TypeError(
      f"freeze: an argument is or holds a {type(error.args[0]).__name__}, which is no array and "
      "could change after its program is compiled. Pass arrays and numbers in tuples, lists, dicts "
      "or other pytrees, and settings as strings, bools, enums or frozen dataclasses."
    ) from None


def _is_traced(leaf: Any) -> bool:
  """Whether an argument is traced: as under `jit`, but a bool such as `train=False` is static."""
  return isinstance(leaf, _ARRAYS) or type(leaf) in (int, float, complex)


def _placements(arrays: Sequence[Any]) -> list[Any]:
  """The devices that arrays are committed to. Each has schedules of its own."""
  return [array.sharding for array in arrays if primitives.is_committed(array)]


def _is_sharded(array: Any) -> bool:
  return len(getattr(getattr(array, "sharding", None), "device_set", ())) > 1
