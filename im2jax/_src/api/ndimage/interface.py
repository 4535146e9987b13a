"""The types and the descriptions of the arguments that many filters share."""

from collections.abc import Callable, Sequence
import inspect
import textwrap
from typing import Any, Literal, TypeAlias, TypeVar

from jax.typing import ArrayLike, DTypeLike

Values: TypeAlias = ArrayLike | Sequence[Any]
"""An array, or nested lists."""

Mode: TypeAlias = Literal[
  "reflect", "constant", "nearest", "mirror", "wrap", "grid-mirror", "grid-constant", "grid-wrap"
]
Modes: TypeAlias = Mode | Sequence[Mode]
Integers: TypeAlias = int | Sequence[int]
Output: TypeAlias = DTypeLike | None

F = TypeVar("F", bound=Callable[..., Any])

_MEANINGS = dict(
  input="an array with any number of axes.",
  weights="the window's weights, which may be traced.",
  sigma="the Gaussian's standard deviation, in pixels. With `radius` it may be traced.",
  truncate="the Gaussian ends after this many standard deviations.",
  radius="the Gaussian ends after this many pixels, whatever `truncate` is.",
  order="0 for the Gaussian itself, and n for its n-th derivative.",
  size="the window's length on the filtered axes.",
  footprint="an array that marks the window's pixels, in place of `size`. It cannot be traced.",
  structure="an offset for each pixel of the window, which dilation adds and erosion subtracts. "
  "It may be traced.",
  output="the result's type, by default the input's. It cannot be an array.",
  mode='how the input is extended. `a b c` continues with `c b` for "reflect", `b a` for "mirror", '
  '`c c` for "nearest", `a b` for "wrap", and `cval` for "constant".',
  cval='the value past the edge, with `mode="constant"`.',
  origin="shifts the window: a positive number towards the start of an axis.",
  axis="the axis to filter along.",
  axes="the axes to filter along, by default all. An argument that is a sequence has one "
  "value for each of these axes.",
)


def documented(**meanings: str) -> Callable[[F], F]:
  """Adds `Args` to a function's docstring: the given meanings, and otherwise the usual ones."""

  def add(function: F) -> F:
    names, known = inspect.signature(function).parameters, _MEANINGS | meanings
    indents: dict[str, Any] = dict(initial_indent="  ", subsequent_indent="    ")
    entries = (textwrap.fill(f"{name}: {known[name]}", 96, **indents) for name in names)
    function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Args:", *entries])
    return function

  return add
