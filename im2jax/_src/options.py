"""The options that every function that convolves takes."""

from collections.abc import Mapping
import dataclasses
import numbers
from typing import Any, Literal, Self, TypedDict, cast, get_args

import numpy as np

Strategy = Literal["full", "im2col", "auto", "tuned", "stored"]

# PyTorch's names for our arguments.
_SPELLINGS = {"stride": "strides", "padding_mode": "pad_mode"}


class OptionKeywords(TypedDict, total=False):
  """The type of `**options`."""

  strategy: Strategy
  max_column_bytes: int
  fast_math: bool
  onednn: bool


@dataclasses.dataclass(frozen=True)
class Options:
  """Checked options, as the primitives carry them."""

  strategy: Strategy = "im2col"
  max_column_bytes: int = 2**30
  fast_math: bool = False
  onednn: bool = False

  def updated(self, caller: str, keywords: Mapping[str, Any]) -> Self:
    """These options, overridden by the keywords that the function `caller` was given."""
    for name in keywords:
      if name not in OptionKeywords.__annotations__:
        hint = f" In im2jax.conv it is called {_SPELLINGS[name]}." if name in _SPELLINGS else ""
        raise TypeError(
          f"{caller}: unexpected keyword argument {name!r}. Besides its named arguments it takes "
          f"the options strategy, max_column_bytes, fast_math and onednn.{hint}"
        )
    strategy = keywords.get("strategy", self.strategy)
    if not isinstance(strategy, str) or strategy not in get_args(Strategy):
      raise ValueError(
        f'{caller}: strategy must be "auto", "tuned", "stored", "im2col" or "full", '
        f"got {strategy!r}."
      )
    limit = keywords.get("max_column_bytes", self.max_column_bytes)
    if isinstance(limit, bool) or not isinstance(limit, numbers.Integral):
      raise TypeError(f"{caller}: max_column_bytes must be an int, such as 2**30, got {limit!r}.")
    if int(limit) < 1:
      raise ValueError(f"{caller}: max_column_bytes must be positive, got {limit}.")
    checked: dict[str, Any] = dict(max_column_bytes=int(limit))
    for name in ("fast_math", "onednn"):
      flag = keywords.get(name, getattr(self, name))
      if not isinstance(flag, int | np.bool_ | np.integer) or flag not in (0, 1):
        raise TypeError(f"{caller}: {name} must be True or False, got {flag!r}.")
      checked[name] = bool(flag)
    if strategy in ("im2col", "full"):
      if keywords.get("onednn"):
        raise ValueError(
          f'{caller}: strategy="{strategy}" uses only gathers and contractions, so onednn=True '
          'cannot apply. Pass strategy="auto" with it.'
        )
      checked["onednn"] = False
    if strategy == "full" and keywords.get("fast_math"):
      raise ValueError(
        f'{caller}: strategy="full" is always one gather and one contraction, so fast_math=True '
        "cannot apply. Leave out one of them."
      )
    return dataclasses.replace(self, strategy=cast(Strategy, strategy), **checked)
