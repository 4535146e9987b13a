"""`stream`: runs a function on an input that arrives in chunks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
import functools
import math
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from im2jax._src.arguments.caller import Caller
from im2jax._src.jax_compat import jaxprs
from im2jax._src.options import OptionKeywords
from im2jax._src.strips.endless import Endless, NeedsWholeAxis
from im2jax._src.strips.follower import Follower
from im2jax._src.strips.step import ENDLESS, State
from im2jax._src.strips.values import replaced
from im2jax._src.transforms import tracing
from im2jax._src.transforms.families import Where
from im2jax._src.transforms.freeze import Frozen
from im2jax._src.transforms.rewrite import Rewriter

_CALLER = Caller("stream")

# The function is traced at a multiple of the first of these that it takes. Strides divide them.
_EXAMPLE_LENGTHS = (2**12 * 45, 2**8 * 15, 2**4 * 15, 2**5, 1)


def stream(
  fn: Callable[..., Any],
  *constants: Any,
  chunk: Any,
  axis: Any,
  where: Where | None = None,
  pooling: bool | None = None,
  **options: Unpack[OptionKeywords],
) -> "Stream":
  """Returns `fn` as a `Stream`, which takes its input a chunk at a time.

  >>> def echo(taps, signal):
  ...   return jnp.convolve(signal, taps)
  >>> live = im2jax.stream(echo, jnp.array([1.0, 10.0]), chunk=jnp.zeros(2), axis=0)
  >>> [y.tolist() for y in live([jnp.array([1.0, 2.0, 3.0]), jnp.array([4.0])])]
  [[1.0, 12.0], [23.0, 34.0], [40.0]]

  Args:
    fn: a function of the constants and of one input, which JAX can trace at any length.
    *constants: as for `freeze`.
    chunk: an example of what one step takes, or its `jax.ShapeDtypeStruct`. It may be a pytree.
    axis: the axis along which chunks follow each other, or one for each leaf of `chunk`.
    where: as for `rewrite`.
    pooling: as for `rewrite`.
    **options: as for `rewrite`.
  """
  rewriter = Rewriter.checked("stream", options, pooling, where)
  tracing.check_callable("stream", "fn", fn)
  arrays, axes, _ = tracing.along_axes(_CALLER, "axis", axis, chunk)
  if len(arrays) != len(jax.tree.leaves(chunk)) or not all(x.size for x in arrays):
    raise _CALLER.value_error("each array of chunk needs an axis, and must not be empty.")
  return Stream(Frozen(fn, constants, rewriter), rewriter, jax.tree.structure(chunk), arrays, axes)


class Stream:
  """A function that runs a chunk at a time. Call it on an iterable of chunks, or use `step`.

  Attributes:
    delay: by how many outputs the results of `step` lag. It is 0 for a causal function.
  """

  def __init__(self, whole: Frozen, rewriter: Rewriter, tree: Any, arrays: Any, axes: Any):
    types = [jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in arrays]
    self._whole, self._tree, self._types, self._axes = whole, tree, types, axes
    shardings = (getattr(x, "sharding", None) for x in arrays)
    self._shardings = [s if s and len(s.device_set) > 1 else None for s in shardings]
    self._sizes = [t.shape[axis] for t, axis in zip(types, axes, strict=True)]
    try:
      example, longer = self._examples()
      like = Follower(0, rewriter.options.fast_math, is_endless=True)
      self._plan = plan = Endless(example, types, axes, like)
      if plan.stride > 1:
        like.may_pad_end = True
        self._plan = plan = Endless(example, types, axes, like)
      other = Endless(longer, types, axes, like)
      other.check_same_step(plan)
      self._is_end = plan.ends == other.ends
      if not self._has_same_start(other):
        raise NeedsWholeAxis("the function cuts its axis at a fraction of its length.")
      for mark, origin in plan.sweep.origins.items():
        if self._is_end[mark] and plan.ends[mark] < 0:
          raise NeedsWholeAxis(f"{origin or 'a table'} is counted from the end of the axis.")
    except NeedsWholeAxis as error:
      message = f"{error} For an input that exists whole, use im2jax.tiled."
      raise _CALLER.value_error(message) from None
    self._frozen = Frozen(plan.advance, (), rewriter)
    self._ending = functools.lru_cache(64)(self._plan_for)
    self.delay: int = plan.delays[0]

  def init(self) -> State:
    """The state before the first chunk."""
    distances = self._plan.sweep.distances(0)
    return self._plan.start(np.where(self._is_end[: len(distances)], ENDLESS, distances))

  def step(self, state: State, chunk: Any) -> tuple[State, Any]:
    """The next state and outputs. It is pure and compiled. The first `delay` outputs are zeros."""
    if jaxprs.is_top_level():
      state, results = self._compiled(state, chunk)
    else:  # `vmap` and export need the primitives, and not what they expand into.
      state, results = self._frozen(state, self._checked(chunk))
    return state, self._plan.rebuild(results)

  def __call__(self, chunks: Iterable[Any]) -> Iterator[Any]:
    """Yields the outputs as whole steps fix them. Joined, they are `fn` of the joined chunks."""
    if hasattr(chunks, "shape"):
      raise _CALLER.type_error("call it on an iterable of chunks. For one array x, pass [x].")
    return map(self._plan.rebuild, self._outputs(iter(chunks)))

  def __repr__(self) -> str:
    state = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(self.init)))
    field = self._plan.receptive_field
    return (
      f"Stream(delay={self.delay}, stride={self._plan.stride}, "
      f"receptive_field={'unbounded' if math.isinf(field) else field}, state_bytes={state})"
    )

  @functools.cached_property
  def _compiled(self) -> Callable[[State, Any], Any]:
    """The step as one `jit`. A step may take microseconds, so no Python should run before it."""
    found, prepared = self._frozen.prepare((jax.eval_shape(self.init), self._types), {}, True)

    def step(prepared: Any, state: State, chunk: Any) -> Any:
      arrays = jax.tree.leaves((state, leaves := self._checked(chunk)))
      if not all(jax.typeof(x).sharding.mesh.empty for x in arrays):
        return self._frozen(state, leaves)
      return found.traced.rebuild(found.run(prepared, arrays))

    return functools.partial(jax.jit(step), prepared)

  def _checked(self, chunk: Any) -> list[jax.Array]:
    leaves = self._leaves_of(chunk, _CALLER.array)
    if [x.shape for x in leaves] != [t.shape for t in self._types]:
      raise _CALLER.value_error(
        f"step takes the shapes {[t.shape for t in self._types]}, got {[x.shape for x in leaves]}. "
        "For chunks of any length, call the stream on an iterable of them."
      )
    return leaves

  def _advance(self, state: State, block: Sequence[np.ndarray]) -> tuple[State, list[jax.Array]]:
    if any(self._shardings):
      block = jax.device_put(block, self._shardings)
    return self._compiled(state, self._tree.unflatten(block))

  def _leaves_of(self, chunk: Any, convert: Callable[[str, Any], Any]) -> list[Any]:
    try:
      leaves = [convert("a chunk", leaf) for leaf in self._tree.flatten_up_to(chunk)]
    except ValueError as error:
      raise _CALLER.value_error(f"a chunk must be like the example: {error}") from None
    for x, like, axis in zip(leaves, self._types, self._axes, strict=True):
      is_alike = x.ndim == like.ndim and replaced(x.shape, axis, 0) == replaced(like.shape, axis, 0)
      if not is_alike or jax.dtypes.canonicalize_dtype(x.dtype) != like.dtype:
        raise _CALLER.value_error(
          f"a chunk is {x.dtype}{list(x.shape)}, but the example is "
          f"{like.dtype}{list(like.shape)}. Only the size of axis {axis} may differ."
        )
    return leaves

  def _outputs(self, chunks: Iterator[Any]) -> Iterator[list[Any]]:
    plan, state, queue = self._plan, self.init(), _Queue(self._types, self._axes)
    early, settled = list[Any](), 2 + 2 * plan.lag  # What the first steps took and gave.
    for chunk in chunks:
      for block in queue.blocks(self._leaves_of(chunk, lambda _, leaf: np.asarray(leaf))):
        state, strips = self._advance(state, block)
        results = plan.trimmed(strips, queue.steps - 1, False)
        early = [*early, (block, results)] if queue.steps <= settled else []
        yield from filter(None, [results])
    if not any(queue.counts):
      return
    skipped = max(0, (queue.steps - plan.max_steps) // plan.steps) * plan.steps
    counts = (n - skipped * size for n, size in zip(queue.counts, self._sizes, strict=True))
    try:
      plan = self._ending(tuple(counts))
    except ValueError:
      if queue.steps > settled or not (rest := self._rest_of_whole(early, queue)):
        raise
      yield rest
      return
    if plan.sweep.marks:
      is_end, exact = self._is_end[: len(plan.sweep.marks)], plan.sweep.distances(plan.steps)
      state = state._replace(distances=np.where(is_end, exact, state.distances))
    last = max(Fraction(y.length, size) for y, size in zip(plan.outputs, plan.sizes, strict=True))
    for step in range(plan.steps, math.ceil(last + plan.lag)):
      state, strips = self._advance(state, queue.padded_block())
      yield from filter(None, [plan.trimmed(strips, step, True)])

  def _rest_of_whole(self, early: Sequence[Any], queue: "_Queue") -> list[Any] | None:
    """The last outputs for an input so short that its edges meet. None if it begins otherwise."""
    columns = zip(*(block for block, _ in early), queue.waiting, self._axes, strict=True)
    x = self._tree.unflatten(np.concatenate(parts, axis) for *parts, axis in columns)
    rest = jaxprs.split_leaves(jax.tree.leaves(self._whole(x)), jax.Array)[0]
    for i, axis in enumerate(y.axis for y in self._plan.outputs):
      for given in (results[i] for _, results in early if results):
        first, rest[i] = jnp.split(rest[i], [min(given.shape[axis], rest[i].shape[axis])], axis)
        size = jnp.abs(jnp.nan_to_num(1.0 * given, posinf=0, neginf=0)).max(initial=0)
        rounding = (size.dtype == given.dtype) * jnp.finfo(size.dtype).eps ** 0.5 * size
        if first.shape != given.shape or not jnp.allclose(first, given, 0, rounding, True):
          return None
    return rest

  def _examples(self) -> list[Any]:
    """Traces of the function at a long length, and at twice that."""
    for length in _EXAMPLE_LENGTHS:
      steps = max(2, length // math.gcd(length, self._sizes[0]))
      try:
        return [self._trace([k * steps * size for size in self._sizes]) for k in (1, 2)]
      except Exception as error:
        if str(cause := error).startswith("freeze: "):  # It has nothing to do with the length.
          raise _CALLER.value_error(str(error).removeprefix("freeze: ")) from error
    raise _CALLER.value_error(
      f"the function must take an input of any length, but for several chunks it raises: {cause}"
    ) from cause

  def _trace(self, lengths: Sequence[int]) -> Any:
    triples = zip(self._types, self._axes, lengths, strict=True)
    types = [t.update(shape=replaced(t.shape, axis, n)) for t, axis, n in triples]
    return self._whole.trace([self._tree.unflatten(types)], {})

  def _plan_for(self, lengths: Sequence[int]) -> Endless:
    """The plan for an input of these lengths, which says where each value ends."""
    try:
      plan = Endless(self._trace(lengths), self._types, self._axes, self._plan.follower)
      plan.check_same_step(self._plan)
      if not self._has_same_start(plan) or any((plan.ends < self._plan.ends) & self._is_end):
        raise NeedsWholeAxis("It would begin or end elsewhere.")
    except (NeedsWholeAxis, TypeError, ValueError) as error:
      stride = self._plan.stride
      advice = f" Pad the input to a multiple of its stride, {stride}." * bool(lengths[0] % stride)
      raise _CALLER.value_error(
        "the function computes something else for an input of this length, so the outputs may be "
        f"wrong.{advice} {error}"
      ) from error
    return plan

  def _has_same_start(self, other: Endless) -> bool:
    """Whether each position that does not move with the end is where our plan has it."""
    ours, theirs = ([*plan.sweep.marks, *plan.outputs] for plan in (self._plan, other))
    return all(a == b or is_end for a, b, is_end in zip(ours, theirs, self._is_end, strict=True))


class _Queue:
  """Cuts chunks of any length into the blocks of one step. `counts` are all that it has taken."""

  def __init__(self, types: Sequence[Any], axes: Sequence[int]):
    self._places = [(t, axis, t.shape[axis]) for t, axis in zip(types, axes, strict=True)]
    self.waiting = [np.zeros(replaced(t.shape, axis, 0), t.dtype) for t, axis, _ in self._places]
    self.steps, self.counts = 0, [0] * len(types)

  def blocks(self, chunk: list[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """It copies one block at a time, since a chunk may be a file that is larger than memory."""
    for i, (_, axis, _) in enumerate(self._places):
      self.counts[i] += chunk[i].shape[axis]
    while all(n >= (self.steps + 1) * p[2] for n, p in zip(self.counts, self._places, strict=True)):
      self.steps += 1
      yield self._block(chunk)
    self.waiting = [*map(_joined, self._places, self.waiting, chunk)]

  def padded_block(self) -> list[np.ndarray]:
    return self._block([np.zeros(t.shape, t.dtype) for t, _, _ in self._places])

  def _block(self, chunk: list[np.ndarray]) -> list[np.ndarray]:
    block = []
    for i, (t, axis, size) in enumerate(self._places):
      old, self.waiting[i] = np.split(self.waiting[i], [size], axis)
      new, chunk[i] = np.split(chunk[i], [size - old.shape[axis]], axis)
      block.append(_joined((t, axis), old, new))
    return block


def _joined(place: Sequence[Any], *parts: np.ndarray) -> np.ndarray:
  return np.concatenate(parts, place[1], dtype=place[0].dtype, casting="same_kind")
