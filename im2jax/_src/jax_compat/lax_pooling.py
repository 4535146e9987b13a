"""lax's primitives for window reductions, and their parameters."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
from jax import lax
from jax.extend import core
import numpy as np

from im2jax._src.jax_compat.jaxprs import operand_types
from im2jax._src.windows.dtypes import extreme_of
from im2jax._src.windows.geometry import Axis, Windows
from im2jax._src.windows.sizes import is_static, python_int

Reducer = Literal["sum", "max", "min"]
Operation = Literal["reduce", "gather", "scatter"]
"""A pool, its JVP, and the transpose of that JVP. The last two take `(source, x)`."""

_REDUCE: Mapping[Reducer, core.Primitive] = {
  "sum": lax.reduce_window_sum_p,
  "max": lax.reduce_window_max_p,
  "min": lax.reduce_window_min_p,
}
_SELECT: Mapping[core.Primitive, Operation] = {
  lax.select_and_gather_add_p: "gather",
  lax.select_and_scatter_add_p: "scatter",
}
_COMBINERS: Mapping[core.Primitive, Reducer] = {
  lax.add_p: "sum",
  lax.max_p: "max",
  lax.min_p: "min",
}
PRIMITIVES = {*_REDUCE.values(), *_SELECT, lax.reduce_window_p}


def identity_of(reducer: Reducer, dtype: Any) -> Any:
  return 0 if reducer == "sum" else extreme_of(dtype, greatest=reducer == "min")


def meaning_of(eqn: core.JaxprEqn) -> tuple[Operation, Reducer] | None:
  """The operation and reducer of a lax pool, or None for other reducers and symbolic windows."""
  if not is_static(*eqn.params["window_dimensions"], *eqn.params["window_strides"]):
    return None
  if eqn.primitive in _SELECT:
    return _SELECT[eqn.primitive], "max" if eqn.params["select_prim"] is lax.ge_p else "min"
  reducer = next((r for r, p in _REDUCE.items() if p is eqn.primitive), None) or _spelled_out(eqn)
  return reducer and ("reduce", reducer)


def _spelled_out(eqn: core.JaxprEqn) -> Reducer | None:
  """The reducer of a generic `reduce_window` that is a plain sum, maximum or minimum, or None.

  lax does not recognise `jnp.maximum` and similar functions, and keeps them as a jaxpr.
  """
  body, (_, start, *others) = eqn.params["jaxpr"], eqn.invars
  if others or len(body.eqns) != 1 or not isinstance(start, core.Literal):
    return None
  (step,) = body.eqns
  reducer = _COMBINERS.get(step.primitive)
  combines = {*map(id, step.invars)} == {*map(id, body.invars)} and step.outvars == body.outvars
  is_pool = (
    reducer and combines and np.equal(start.val, identity_of(reducer, operand_types(eqn)[0].dtype))
  )
  return reducer if is_pool else None


def windows_of(shape: Sequence[Any], params: Mapping[str, Any]) -> Windows:
  """The `Windows` that lax's parameters describe, with an `Axis` for unpooled axes too."""
  ones = (1,) * len(shape)
  fields = (
    params["window_dimensions"],
    params["window_strides"],
    params.get("window_dilation", ones),
    *zip(*params["padding"], strict=True),
    params.get("base_dilation", ones),
  )
  numbers = (map(python_int, field) for field in fields)
  return Windows(tuple(map(Axis, shape, *numbers)))


def result_type(x: Any, windows: Windows) -> Any:
  return lax.reduce_window_max_p.abstract_eval(x, **params_of(windows))[0]


def reduce(reducer: Reducer, windows: Windows, x: jax.Array) -> jax.Array:
  return _REDUCE[reducer].bind(x, **params_of(windows))


def scatter(reducer: Reducer, windows: Windows, source: jax.Array, x: jax.Array) -> jax.Array:
  """lax's `select_and_scatter_add`, which supports neither window dilation nor input dilation."""
  params = {name: value for name, value in params_of(windows).items() if "dilation" not in name}
  select = lax.ge_p if reducer == "max" else lax.le_p
  return lax.select_and_scatter_add_p.bind(source, x, select_prim=select, **params)


def params_of(windows: Windows) -> dict[str, Any]:
  return dict(
    window_dimensions=windows.window_shape,
    window_strides=tuple(axis.stride for axis in windows.axes),
    padding=tuple((axis.low, axis.high) for axis in windows.axes),
    base_dilation=tuple(axis.input_dilation for axis in windows.axes),
    window_dilation=tuple(axis.dilation for axis in windows.axes),
  )
