"""The description of one pool, as `explain` lists it."""

import dataclasses

import numpy as np

from im2jax._src.jax_compat.lax_pooling import Operation, Reducer
from im2jax._src.ops.record import BaseRecord, Summary

_OPERATIONS = {"reduce": "pool", "gather": "jvp", "scatter": "grad"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolRecord(BaseRecord):
  """One pool. Fields shared with `Record` mean the same, with one number for each array axis.

  Attributes:
    reducer: `"max"`, `"min"` or `"sum"`.
    operation: `"reduce"` for the pool itself, `"gather"` for its derivative in forward mode, and
      `"scatter"` for that in reverse mode. The derivatives of a sum are sums.
  """

  reducer: Reducer
  operation: Operation
  schedule: str
  reason: str
  input_shape: tuple[int, ...]
  output_shape: tuple[int, ...]
  dtype: np.dtype
  window: tuple[int, ...]
  strides: tuple[int, ...]
  dilation: tuple[int, ...]
  input_dilation: tuple[int, ...]
  source: str
  name: str
  milliseconds: float | None = None
  xla_milliseconds: float | None = None

  def _summary(self) -> Summary:
    return Summary(f"{self.reducer} {_OPERATIONS[self.operation]}", self.reason)
