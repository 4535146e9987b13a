"""Index arithmetic that prints itself in MLIR's affine syntax."""

from collections.abc import Sequence
import dataclasses

from im2jax._src.windows.sizes import Size


@dataclasses.dataclass(frozen=True)
class Expression:
  """Stands in for an index, and records what is done to it."""

  text: str

  def __add__(self, other: "Expression") -> "Expression":
    terms = [term.text for term in (self, other) if term != _ZERO]
    return Expression(" + ".join(terms)) if terms else _ZERO

  def __mul__(self, factor: Size) -> "Expression":
    return self if factor == 1 else self._apply("*", factor)

  def __floordiv__(self, divisor: Size) -> "Expression":
    return self if divisor == 1 else self._apply("floordiv", divisor)

  def __mod__(self, divisor: Size) -> "Expression":
    return _ZERO if divisor == 1 else self._apply("mod", divisor)

  def _apply(self, operator: str, constant: Size) -> "Expression":
    if self == _ZERO or constant == 0:
      return _ZERO
    return Expression(f"{_operand(self.text)} {operator} {_operand(str(constant))}")


_ZERO = Expression("0")


def _operand(text: str) -> str:
  return text if text.isalnum() else f"({text})"


def format_map(dimensions: Sequence[Expression], results: Sequence[Expression]) -> str:
  return " -> ".join(f"({', '.join(e.text for e in side)})" for side in (dimensions, results))
