"""`tiled`: runs a function one strip of its input at a time."""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import functools
from typing import Any, Unpack

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from im2jax._src.arguments.caller import Caller
from im2jax._src.jax_compat import jaxprs, sources
from im2jax._src.jax_compat.primitives import on_device_of
from im2jax._src.options import OptionKeywords
from im2jax._src.strips import values
from im2jax._src.strips.follower import Follower, rate_between
from im2jax._src.strips.whole_input import Passes
from im2jax._src.transforms import tracing
from im2jax._src.transforms.families import Where
from im2jax._src.transforms.frameworks import modules, nnx_state
from im2jax._src.transforms.rewrite import Rewriter
from im2jax._src.windows.gathers import check_count
from im2jax._src.windows.sizes import is_static


def tiled(
  fn: Callable[..., Any],
  *,
  in_axes: Any,
  strip: int | None = None,
  max_bytes: int = 2**30,
  where: Where | None = None,
  pooling: bool | None = None,
  **options: Unpack[OptionKeywords],
) -> Callable[..., Any]:
  """Returns `rewrite(fn)`, run one strip at a time: the same result in a fraction of the memory.

  >>> def smooth(signal):
  ...   return jnp.convolve(signal, jnp.ones(3), "same") - signal.mean()
  >>> jax.jit(im2jax.tiled(smooth, in_axes=0, strip=2))(jnp.arange(5.0))
  Array([-1.,  1.,  4.,  7.,  5.], dtype=float32)

  Each layer keeps the few rows that the next strip needs, so there are no seams, and no overlap to
  choose. A sum, mean or extreme over the axis takes one more pass. Any other operation that mixes
  the whole axis gets its operands whole.

  Args:
    fn: a function that JAX can trace. It is traced on each call, so put `jax.jit` outside.
    in_axes: as in `jax.vmap`, the axis to walk along in each positional argument, or None.
    strip: how many positions of the first such argument one step takes. It is rounded up to the
      function's total stride. By default a step's temporaries stay under 32 MiB on a CPU.
    max_bytes: the most memory for arrays that are kept between passes, and off a CPU for a step.
    where: as for `rewrite`.
    pooling: as for `rewrite`.
    **options: as for `rewrite`.
  """
  caller, rewriter = Caller("tiled"), Rewriter.checked("tiled", options, pooling, where)
  tracing.check_callable("tiled", "fn", fn)
  in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
  if not [caller.integer("in_axes", axis, None) for axis in jax.tree.leaves(in_axes)]:
    raise caller.value_error(f"in_axes must name an axis to walk along, got {in_axes!r}.")
  strip = None if strip is None else caller.integer("strip", strip, 1)
  axes, tree = jax.tree.flatten(in_axes)
  tiler = _Tiler(
    rewriter, tuple(map(int, axes)), tree, strip, caller.integer("max_bytes", max_bytes, 0)
  )
  return modules.wrapped(fn, tiler)


@dataclasses.dataclass(frozen=True)
class _Tiler:
  """`axes` and `tree` are `in_axes`, flattened so that a module can hold them as a static field."""

  rewriter: Rewriter
  axes: tuple[int, ...]
  tree: Any
  strip: int | None
  max_bytes: int

  def call(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    in_axes = jax.tree.unflatten(self.tree, self.axes)
    walked, axes, refill = tracing.along_axes(Caller("tiled"), "in_axes", in_axes, tuple(args))
    inputs: list[jax.Array] = []

    def run(call: Callable[[], Any]) -> Any:
      def on(*arrays: jax.Array) -> Any:
        inputs[:] = arrays
        result, inputs[:] = call(), []  # No tracer may outlive its trace.
        return result

      return self._evaluate(jaxprs.trace(on, *walked), walked, axes, False)

    def on_inputs(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
      return fn(*refill(args, inputs), **kwargs)

    with tracing.protecting_models("tiled"), on_device_of(walked):
      return nnx_state.call_with_updates(run, (on_inputs, (fn, args, kwargs), {}), writes_back=True)

  def call_method(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`in_axes` is for the module's own call, so its other methods are only rewritten."""
    return self.rewriter.call_method(fn, args, kwargs)

  def _evaluate(
    self, traced: jaxprs.Traced, arrays: Sequence[Any], axes: Sequence[Any], is_derivative: bool
  ) -> Any:
    """The derivative is that of the whole function, run in strips, so custom rules still apply."""
    closed, constants = jaxprs.with_constants_as_arguments(traced.jaxpr)
    arrays, axes = [*constants, *arrays], [*[None] * len(constants), *axes]
    if is_derivative or closed.effects:  # From here on JAX differentiates the strips themselves.
      return traced.rebuild(self._run(closed, axes, True, *arrays))
    run = jax.custom_jvp(functools.partial(self._run, closed, axes, False))

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
      varied = [
        i
        for i, t in enumerate(tangents)
        if not isinstance(t, SymbolicZero) and t.dtype != jax.dtypes.float0
      ]

      def with_tangents(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        def of_varied(*arrays: jax.Array) -> list[jax.Array]:
          changed = dict(zip(varied, arrays, strict=True))
          return core.jaxpr_as_fun(closed)(*(changed.get(i, x) for i, x in enumerate(primals)))

        return jax.jvp(of_varied, [primals[i] for i in varied], tangents)

      given = [tangents[i] for i in varied]
      derivative = jaxprs.trace(with_tangents, [*primals], given)
      return self._evaluate(
        derivative, [*primals, *given], [*axes, *(axes[i] for i in varied)], True
      )

    run.defjvp(rule, symbolic_zeros=True)
    return traced.rebuild(run(*arrays))

  def _run(self, closed: Any, axes: Sequence[Any], is_derivative: bool, *arrays: Any) -> list[Any]:
    def rewritten(call: Callable[[], Any]) -> Any:
      return self.rewriter.call(call, (), {})

    def all_at_once() -> list[Any]:
      return core.jaxpr_as_fun(closed)(*arrays)

    walked = [(t, axis) for t, axis in zip(closed.in_avals, axes, strict=True) if axis is not None]
    length = walked[0][0].shape[walked[0][1]]
    if not all(is_static(*t.shape) and t.size and not t.sharding.spec[axis] for t, axis in walked):
      return rewritten(all_at_once)
    follower = Follower(length, is_derivative=is_derivative)
    passes = Passes(follower, self.strip, self.max_bytes, rewritten)
    inputs = list[Any](map(values.given, arrays))
    for i, axis in enumerate(axes):
      if axis is not None:
        inputs[i] = follower.source(inputs[i], axis, rate_between(length, arrays[i].shape[axis]))
    with jaxprs.wide_enough_throughout(closed):
      results = [follower.whole(value, None) for value in follower.follow(closed, inputs)]
      graph = values.behind([*results, *follower.effects])
      self._check(follower, graph)
      if passes.is_one_strip(graph):
        return rewritten(all_at_once)
      return rewritten(lambda: passes.run(graph, results))

  def _check(self, follower: Follower, graph: Sequence[values.Value]) -> None:
    check_count(
      "positions on the axis", max((v.length for v in values.walked_among(graph)), default=0)
    )
    for origin in dict.fromkeys(value.origin for value in graph):
      if (size := sum(v.bytes for v in follower.gathered.get(origin, ()))) > self.max_bytes:
        sources.warn(
          f"tiled: {origin} cannot run in strips, so its arrays exist whole. They take "
          f"{size:,} bytes, and max_bytes is {self.max_bytes:,}.",
          UserWarning,
        )
