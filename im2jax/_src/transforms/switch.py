"""`enable`, `disable` and `enabled`: im2jax for code in which a library calls `jax.jit`."""

from collections.abc import Iterator, Mapping
import contextlib
from typing import Any, Unpack

from im2jax._src.jax_compat import sources, switch
from im2jax._src.options import OptionKeywords
from im2jax._src.transforms import families
from im2jax._src.transforms.rewrite import Rewriter


def enable(*, pooling: bool | None = None, **options: Unpack[OptionKeywords]) -> None:
  """Uses im2jax for every convolution that JAX compiles from now on, in any thread.

  >>> im2jax.enable()
  >>> jnp.convolve(jnp.arange(4.0), jnp.ones(2), "valid")
  Array([1., 3., 5.], dtype=float32)
  >>> im2jax.disable()

  Functions that were compiled before are compiled again when they are next called. Direct im2jax
  calls and rewritten functions keep their own options.

  Args:
    pooling: whether to replace window maxima, minima and sums too. None means yes.
    **options: as for `rewrite`.
  """
  switch.set_for_process(_wired("enable", options, pooling))


def disable() -> None:
  """Undoes `enable`. A `with enabled():` block that is running stays enabled until it ends."""
  switch.set_for_process(None)


def enabled(
  *, pooling: bool | None = None, **options: Unpack[OptionKeywords]
) -> contextlib._GeneratorContextManager[None]:
  """As `enable`, but for this thread and one `with` block, or one decorated function.

  >>> with im2jax.enabled(strategy="im2col"):
  ...   program = jax.jit(jnp.convolve).lower(jnp.ones(8), jnp.ones(3)).as_text()
  >>> "stablehlo.convolution" in program
  False

  The block must contain the call that triggers compilation. Inside `jit` or `grad` it ends too
  early, and warns; use `rewrite` there.
  """
  return _block(_wired("enabled", options, pooling))


@contextlib.contextmanager
def _block(rewriter: Rewriter) -> Iterator[None]:
  if switch.comes_too_late(rewriter):
    sources.warn(
      "im2jax.enabled acts when JAX compiles, but this block is inside jit, grad or a loop, and "
      "ends before that. Put the block around the outermost call, or use im2jax.rewrite here.",
      UserWarning,
    )
  with switch.set_for_block(rewriter):
    yield


def _wired(caller: str, options: Mapping[str, Any], pooling: bool | None) -> Rewriter:
  rewriter = Rewriter.checked(caller, options, pooling)
  switch.wire(families.switched())
  return rewriter
