"""`freeze`: compiles a model for serving, and preprocesses its weights only once."""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import functools
import threading
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from im2jax._src import nested
from im2jax._src.jax_compat import jaxprs, primitives
from im2jax._src.jax_compat.hoisting import Constant, Hoister
from im2jax._src.jax_compat.jaxprs import ClosedJaxpr, Equation
from im2jax._src.options import OptionKeywords
from im2jax._src.transforms import families, tracing
from im2jax._src.transforms.families import Where
from im2jax._src.transforms.rewriter import Rewriter
from im2jax._src.windows.sizes import is_static

_ARRAYS = (jax.Array, np.ndarray, np.generic)
_TRACER = (
  "freeze: a constant is a tracer, so its value is not known yet. Call freeze outside jit, grad "
  "and vmap, or use im2jax.rewrite."
)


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
    *constants: the first arguments of `fn`, as pytrees. Their arrays are copied.
    where: as for `rewrite`.
    pooling: as for `rewrite`.
    **options: as for `rewrite`.
  """
  rewriter = Rewriter.checked("freeze", options, pooling, where)
  tracing.check_callable("freeze", "fn", fn)
  arrays = nested.find((fn, constants), (jax.Array, np.ndarray))
  if any(isinstance(array, jax.core.Tracer) for array in arrays):
    raise TypeError(_TRACER)
  with jax.ensure_compile_time_eval():
    copies = {id(a): a.copy() if isinstance(a, jax.Array) else jnp.array(a) for a in arrays}
  copied = nested.refill((fn, constants), (jax.Array, np.ndarray), (copies[id(a)] for a in arrays))
  return Frozen(copied[0], copied[1], rewriter)


@dataclasses.dataclass(frozen=True)
class Program:
  """A frozen function, for one shape of its arguments.

  Attributes:
    traced: its rewritten jaxpr, which still has all the work on the constants.
    frozen: maps the `id` of each convolution equation in `traced` whose kernel is prepared once to
      a copy that is marked so for the planner.
    needs: the constants that `run` takes.
    run: takes the arrays for `needs` and those of the arguments, and returns the result's arrays.
  """

  traced: jaxprs.Traced
  frozen: Mapping[int, Equation]
  needs: Sequence[Constant]
  run: Callable[[Sequence[jax.Array], Sequence[Any]], Sequence[jax.Array]]

  @property
  def prepared_bytes(self) -> int:
    return sum(c.aval.size * c.aval.dtype.itemsize for c in self.needs if c.eqn is not None)


class Frozen:
  """What `freeze` returns."""

  def __init__(self, fn: Callable[..., Any], constants: Sequence[Any], rewriter: Rewriter):
    self.constants, self._fn = constants, functools.partial(fn, *constants)
    self._rewriter, self._hoister = rewriter, Hoister()
    self._programs: dict[Any, tuple[Program, list[jax.Array]]] = {}
    self._prepared: dict[Constant, jax.Array] = {}
    self._lock = threading.RLock()

  def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = [leaf for leaf in leaves if _is_traced(leaf)]
    types = [*map(jax.typeof, arrays)]
    if not all(is_static(*t.shape) and t.sharding.mesh.empty for t in types):
      return self._rewriter.call(self._fn, args, kwargs)  # Too early to choose the schedules.
    # Derivatives, batching and sharding need the primitives, and not what they expand into.
    expands = jaxprs.is_top_level() and not any(map(_is_sharded, arrays))
    others = [(i, type(leaf), leaf) for i, leaf in enumerate(leaves) if not _is_traced(leaf)]
    settings = (jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision)  # type: ignore[attr-defined]
    if (key := (tree, *types, *others, expands, settings)) not in self._programs:
      with self._lock, jaxprs.at_top_level():
        if key not in self._programs:  # Another thread may have built it meanwhile.
          program = self.program(args, kwargs, expands)
          new = [constant for constant in program.needs if constant not in self._prepared]
          self._prepared |= zip(new, self._hoister.compute(new), strict=True)
          self._programs[key] = program, [self._prepared[constant] for constant in program.needs]
    program, prepared = self._programs[key]
    return program.traced.rebuild(program.run(prepared, arrays))

  def program(self, args: Sequence[Any], kwargs: Mapping[str, Any], expands: bool) -> Program:
    """Builds the `Program` for these arguments. It reads only their types, and computes nothing."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    types = [jaxprs.plain_type(leaf) for leaf in leaves if _is_traced(leaf)]

    def call(*arrays: jax.Array) -> Any:
      unused = iter(arrays)
      filled = [next(unused) if _is_traced(leaf) else leaf for leaf in leaves]
      args, kwargs = jax.tree.unflatten(tree, filled)
      return self._fn(*args, **kwargs)

    with tracing.protecting_models("freeze"):
      traced = self._rewriter.rewritten(jaxprs.trace(call, *types))
    if jaxprs.closes_over_tracer(traced.jaxpr):
      raise TypeError(_TRACER)
    frozen: dict[int, Equation] = {}
    bodies: dict[int, tuple[Equation, ClosedJaxpr]] = {}

    def expand(eqn: Equation, is_constant: Sequence[bool]) -> ClosedJaxpr | None:
      family = families.family_of(eqn)
      is_layer = family is families.PICKED_BY_WHERE and primitives.is_ours(eqn.primitive)
      if not (expands and is_layer and is_constant[1]):
        return None
      if id(eqn) not in bodies:
        context = dataclasses.replace(eqn.params["context"], has_constant_kernel=True)
        frozen[id(eqn)] = eqn.replace(params={**eqn.params, "context": context})
        bodies[id(eqn)] = eqn, primitives.expanded(frozen[id(eqn)], is_compiling=True)
      return bodies[id(eqn)][1]

    needs: dict[Constant, None] = {}

    def note(constant: Constant) -> jax.Array:
      needs[constant] = None
      return jaxprs.placeholder(constant.aval)

    def run(prepared: Sequence[jax.Array], arrays: Sequence[Any]) -> Sequence[jax.Array]:
      values = dict(zip(needs, prepared, strict=True))
      with self._lock:
        return self._hoister.evaluate(traced.jaxpr, arrays, expand, values.__getitem__)

    with self._lock:
      jax.eval_shape(lambda *v: self._hoister.evaluate(traced.jaxpr, v, expand, note), *types)
    return Program(traced, frozen, [*needs], jax.jit(run))


def _is_traced(leaf: Any) -> bool:
  """Whether an argument is traced: as under `jit`, but a bool such as `train=False` is static."""
  return isinstance(leaf, (*_ARRAYS, jax.ShapeDtypeStruct)) or type(leaf) in (int, float, complex)


def _is_sharded(array: Any) -> bool:
  return isinstance(array, jax.Array) and len(array.sharding.device_set) > 1
