"""The table of ATen's operations in JAX. PyTorch decomposes all others into these.

A rule takes the operation's arguments, and first the result's example if it calls that `y`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
import inspect
import math
from typing import Any

import jax
from jax import lax, nn
import jax.numpy as jnp
import torch

from im2jax._src.pool.adaptive import adaptive_avg_pool, adaptive_max_pool
from im2jax._src.pool.functions import max_unpool
from im2jax._src.pytorch import layers, recurrent
from im2jax._src.pytorch.layers import (
  affine,
  along_last,
  interpolate,
  layout_of,
  normalized,
  require,
)
from im2jax._src.pytorch.values import dtype_of
from im2jax._src.windows.dtypes import accumulator_of, widened
from im2jax._src.windows.sizes import without_ones

# The result's example has the type, and the others do not change values.
_OF_STORAGE = {"dtype", "device", "layout", "pin_memory", "memory_format", "non_blocking"}


def _clamp(x: Any, low: Any = None, high: Any = None, keeps_slope: bool = True) -> Any:
  """At a bound `jnp.clip` has half the slope. PyTorch's `clamp` has all, and `hardtanh` none."""
  for bound, is_past in ((low, jnp.less), (high, jnp.greater)):
    if bound is not None:
      x = jnp.where(is_past(x, bound) | (bound != bound if keeps_slope else x == bound), bound, x)
  return x


def _divide(x: Any, z: Any, rounding_mode: Any = None) -> Any:
  if rounding_mode == "trunc":
    return jnp.trunc(x / z) if jnp.result_type(x, z).kind == "f" else (x - jnp.fmod(x, z)) // z
  return x // z if rounding_mode else x / z


def _axes(x: Any, axes: Any) -> Any:
  """No axes mean all, and a scalar may name an axis."""
  return None if axes in (None, []) or not x.ndim else axes


def _reduction(reduce: Any) -> Any:
  return lambda x, dim=None, keepdim=False: reduce(x, _axes(x, dim), keepdims=keepdim)


def _with_index(pick: Any, x: Any, dim: int, keepdim: bool = False) -> Any:
  index = pick(x := jnp.atleast_1d(x), dim, keepdims=True)
  return jnp.take_along_axis(x, index, dim), index


def _norm(x: Any, order: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:
  if order in (0, math.inf, -math.inf):
    return jnp.linalg.vector_norm(x, axis=_axes(x, dim and tuple(dim)), keepdims=keepdim, ord=order)
  total = (abs(x) ** order).sum(_axes(x, dim), keepdims=keepdim)
  return jnp.where(
    total == 0, 0 if order > 0 else math.inf, jnp.where(total == 0, 1, total) ** (1 / order)
  )


def _sorted(x: Any, dim: int, descending: bool, count: Any = None) -> Any:
  order = jnp.argsort(x := jnp.atleast_1d(x), dim, descending=descending)
  order = lax.slice_in_dim(order, 0, count, axis=dim)
  return jnp.take_along_axis(x, order, dim), order


def _at(x: Any, dim: int, index: Any) -> Any:
  return (*[slice(None)] * (dim % x.ndim), index)


def _indices(indices: Sequence[Any]) -> Any:
  require(not any(i is not None and i.dtype == bool for i in indices), "a mask as an index")
  return tuple(slice(None) if index is None else index for index in indices)


def _put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
  if len(indices) == 1 and indices[0].dtype == bool and values.size == 1:
    mask = lax.expand_dims(indices[0], range(indices[0].ndim, x.ndim))
    return jnp.where(mask, values.reshape(()) + (x if accumulate else 0), x)
  return getattr(x.at[_indices(indices)], "add" if accumulate else "set")(values.astype(x.dtype))


def _along(x: Any, dim: int, index: Any) -> Any:
  """The places that `gather` reads and `scatter` writes."""
  places = [*jnp.indices(index.shape if x.ndim == index.ndim else (index.size,), sparse=True)]
  places[dim] = index
  return tuple(places)


def _scatter(how: str, x: Any, dim: int, index: Any, values: Any, reduce: Any = None) -> Any:
  require(reduce is None, "reduce")
  values = values[tuple(map(slice, index.shape))] if jnp.ndim(values) else values
  x = jnp.atleast_1d(x)
  return (
    getattr(x.at[_along(x, dim, index)], how)(jnp.asarray(values).astype(x.dtype))
    if index.size
    else x
  )


def _frames(x: Any, dim: int, size: int, step: int) -> Any:
  starts = jnp.arange(0, (x := jnp.atleast_1d(x)).shape[dim] - size + 1, step)
  return jnp.moveaxis(jnp.take(x, starts[:, None] + jnp.arange(size), dim), dim % x.ndim + 1, -1)


def _adaptive_mean(rank: int, y: Any, x: Any, size: Any) -> Any:
  if math.prod(size) == 1:
    return widened(x).mean(range(-rank, 0), keepdims=True)
  return adaptive_avg_pool(x, y.shape[-rank:], layout=layout_of(x, rank))


def _reshaped(y: Any, x: Any, *_: Any) -> Any:
  return x.reshape(y.shape)


def _same(x: Any, *_: Any) -> Any:
  return x


_AS_IN_NUMPY = """acos acosh asin asinh atan atanh atan2 ceil cos cosh exp exp2 expm1 floor fmod log
log10 log1p log2 maximum minimum reciprocal remainder sign sin sinh sqrt tan tanh trunc bitwise_and
bitwise_not bitwise_or bitwise_xor"""

# Their operands first get the result's type, with at least 32 bits if that is a float.
_ARITHMETIC: dict[str, Any] = {
  **{name: getattr(jnp, name) for name in _AS_IN_NUMPY.split()},
  **dict(erf=lax.erf, erfc=lax.erfc, rsqrt=lax.rsqrt, neg=jnp.negative, mul=jnp.multiply),
  **dict(relu=nn.relu, silu=nn.silu, sigmoid=nn.sigmoid, clamp=_clamp, div=_divide),
  **dict(pow=jnp.power, round=lambda x, decimals=0: jnp.round(x, decimals)),
  "add": lambda x, z, alpha=1: x + (z if alpha == 1 else alpha * z),
  "sub": lambda x, z, alpha=1: x - (z if alpha == 1 else alpha * z),
  "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high, keeps_slope=False),
  "gelu": lambda x, approximate="none": (
    nn.gelu(x) if approximate == "tanh" else x * (0.5 + 0.5 * lax.erf(x * 0.5**0.5))
  ),
  "leaky_relu": lambda x, slope=0.01: jnp.where(x > 0, x, slope * x),
  "elu": lambda x, alpha=1, scale=1, inner=1: (
    scale * jnp.where(x > 0, x, alpha * jnp.expm1(inner * jnp.where(x > 0, 0, x)))
  ),
  "softplus": lambda x, beta=1, limit=20: jnp.where(
    beta * x > limit, x, nn.softplus(beta * x) / beta
  ),
  "mish": nn.mish,
  "_softmax": lambda x, dim, _: nn.softmax(x, _axes(x, dim)) if x.size else x,
  "_log_softmax": lambda x, dim, _: nn.log_softmax(x, _axes(x, dim)) if x.size else x,
  "cumsum": lambda x, dim: jnp.cumsum(x, _axes(x, dim)),
  **dict(sum=_reduction(jnp.sum), mean=_reduction(jnp.mean), prod=_reduction(jnp.prod)),
  "var": lambda x, dim=None, correction=None, keepdim=False: jnp.var(
    x, _axes(x, dim), ddof=1 if correction is None else correction, keepdims=keepdim
  ),
  "linalg_vector_norm": _norm,
}
# Their operands first get one type, by PyTorch's rules.
_COMPARISONS: dict[str, Any] = dict(
  eq=lax.eq, ne=lax.ne, lt=lax.lt, le=lax.le, gt=lax.gt, ge=lax.ge
)

_OTHERS: dict[str, Any] = {
  **{
    name: getattr(jnp, name)
    for name in ["diagonal", "isinf", "isnan", "matmul", "tril", "triu", "where"]
  },
  **{f"logical_{name}": getattr(jnp, f"logical_{name}") for name in ("and", "not", "or", "xor")},
  **{
    name: _reduction(getattr(jnp, name))
    for name in ["all", "amax", "amin", "any", "argmax", "argmin"]
  },
  **dict.fromkeys(("view", "squeeze", "unsqueeze"), _reshaped),
  **dict.fromkeys(("alias", "clone", "_to_copy", "lift_fresh_copy"), _same),
  **dict(mm=jnp.matmul, bmm=jnp.matmul, linear=layers.linear, permute=jnp.transpose),
  **dict(detach_copy=lax.stop_gradient, repeat=jnp.tile, unfold=_frames, index_put=_put),
  **dict(scatter=partial(_scatter, "set"), scatter_add=partial(_scatter, "add")),
  **dict(max=partial(_with_index, jnp.argmax), min=partial(_with_index, jnp.argmin)),
  "abs": lambda x: (
    x * lax.stop_gradient(jnp.sign(x)) if jnp.issubdtype(x.dtype, jnp.floating) else abs(x)
  ),
  "addmm": lambda c, a, b, beta=1, alpha=1: alpha * (a @ b) + (beta * c if beta else 0),
  "arange": lambda y, start, end, step=1: (
    start + step * jnp.arange(len(y), dtype=type(start + step))
  ),
  "cat": lambda xs, dim=0: jnp.concatenate([x for x in xs if x.shape != (0,)] or xs, dim),
  "copy": lambda x, source, _=False: jnp.broadcast_to(source, x.shape),
  "embedding": layers.embedding,
  "empty": lambda y, *_: jnp.zeros(y.shape),
  "expand": lambda y, x, _, implicit=False: jnp.broadcast_to(x, y.shape),
  "flip": lambda x, dims: jnp.flip(x, dims) if x.ndim else x,
  "full": lambda y, _, value: jnp.full(y.shape, value, dtype_of(y.dtype)),
  "full_like": lambda y, _, value: jnp.full(y.shape, value, dtype_of(y.dtype)),
  "scalar_tensor": lambda y, value: jnp.full((), value, dtype_of(y.dtype)),
  "gather": lambda y, x, dim, i, sparse_grad=False: (
    (x := jnp.atleast_1d(x))[_along(x, dim, i)] if i.size else jnp.zeros(y.shape)
  ),
  "index": lambda x, indices: x[_indices(indices)],
  "index_select": lambda x, dim, i: jnp.take(jnp.atleast_1d(x), i, dim),
  "select": lambda x, dim, i: lax.index_in_dim(x, i, dim % x.ndim, False),
  "select_scatter": lambda x, z, dim, i: x.at[_at(x, dim, i)].set(z.astype(x.dtype)),
  "slice": lambda x, dim=0, start=None, end=None, step=1: x[_at(x, dim, slice(start, end, step))],
  "slice_scatter": lambda x, z, dim=0, start=None, end=None, step=1: x.at[
    _at(x, dim, slice(start, end, step))
  ].set(z.astype(x.dtype)),
  "split_with_sizes": lambda x, sizes, dim=0: lax.split(x, sizes, dim % x.ndim),
  "sort": lambda x, dim=-1, descending=False, stable=True: _sorted(x, dim, descending),
  "topk": lambda x, k, dim=-1, largest=True, _=True: _sorted(x, dim, largest, k),
  **dict(convolution=layers.convolution, pad=layers.pad, im2col=layers.patches),
  **dict(group_norm=layers.group_norm, _native_batch_norm_legit_no_training=layers.batch_norm),
  **dict(grid_sampler=layers.sample, grid_sampler_2d=layers.sample, grid_sampler_3d=layers.sample),
  "constant_pad_nd": lambda x, amounts, value=0: layers.pad(x, amounts, value=value),
  "col2im": lambda x, size, *settings: layers.patches(x, *(*settings, size)),
  "layer_norm": lambda x, shape, w=None, b=None, eps=1e-5, _=True: affine(
    normalized(x, range(-len(shape), 0), eps), w, b, along_last
  ),
  "_native_batch_norm_legit.no_stats": lambda x, w, b, _, __, eps: [
    affine(normalized(x, (0, *range(2, x.ndim)), eps), w, b)
  ],
  "im2jax.recurrent": recurrent.run,
}
for _n, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
  _OTHERS |= {
    f"avg_pool{_n}d": partial(layers.avg_pool, _n),
    f"max_pool{_n}d": partial(layers.max_pool, _n),
    f"max_pool{_n}d_with_indices": partial(layers.max_pool, _n),
    f"adaptive_avg_pool{_n}d": partial(_adaptive_mean, _n),
    f"adaptive_max_pool{_n}d": lambda x, size: adaptive_max_pool(
      x, size, layout=layout_of(x, len(size)), return_indices=True
    ),
    f"max_unpool{_n}d": lambda x, i, size, *_: max_unpool(
      x, i, size, layout=layout_of(x, len(size))
    ),
    f"upsample_nearest{_n}d.vec": lambda y, x, _, scales: interpolate(
      "nearest", y, x, False, scales
    ),
    f"_upsample_nearest_exact{_n}d.vec": lambda y, x, _, scales: interpolate(
      "nearest-exact", y, x, False, scales
    ),
    f"upsample_{_linear}{_n}d.vec": lambda y, x, _, *rest: interpolate("linear", y, x, *rest),
  }
_OTHERS |= {
  "upsample_bicubic2d.vec": lambda y, x, _, *rest: interpolate("cubic", y, x, *rest),
  "_upsample_bilinear2d_aa.vec": lambda y, x, _, *rest: interpolate("linear", y, x, *(*rest, True)),
  "_upsample_bicubic2d_aa.vec": lambda y, x, _, *rest: interpolate("cubic", y, x, *(*rest, True)),
  **{f"{name}.dim": _OTHERS.pop(name) for name in ("max", "min")},
  **{f"{name}.default": _OTHERS[f"a{name}"] for name in ("max", "min")},
}
RULES: Mapping[str, Callable[..., Any]] = _ARITHMETIC | _COMPARISONS | _OTHERS

# Overloads that mean something else than the rule of their name, and so are decomposed or refused.
_OTHER_MEANINGS = {
  *("view.dtype", "arange.default", "arange.start", "var.default", "var.dim", "where.default"),
  *("where.Scalar", "where.ScalarSelf", "where.ScalarOther"),
}


def name_of(operation: Any) -> str | None:
  """Its key in `RULES`."""
  overload = str(operation).removeprefix("aten.")
  names = () if overload in _OTHER_MEANINGS else (overload, overload.rpartition(".")[0])
  return next((name for name in names if name in RULES), None)


def has_rule(operation: Any) -> bool:
  return name_of(operation) is not None


def run(node: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
  """A node's result, with PyTorch's shapes and types."""
  if str(node.target).startswith("aten._assert_tensor_metadata"):  # The export has checked it.
    return None
  if not (name := name_of(node.target)):
    raise NotImplementedError()
  y, rule = node.meta["val"], RULES[name]
  examples = [y] if isinstance(y, torch.Tensor) else [*y]
  require(all(isinstance(n, int) for v in examples for n in v.shape), "sizes that depend on values")
  if name in _COMPARISONS:
    common = torch.result_type(*torch.fx.node.map_arg(node.args, lambda v: v.meta["val"]))
    args = jnp.broadcast_arrays(*(jnp.asarray(v).astype(dtype_of(common)) for v in args))
  elif name in _ARITHMETIC:
    wide = dtype_of(y.dtype) if not y.is_floating_point() else accumulator_of(dtype_of(y.dtype))
    require(
      y.is_complex() or not any(map(jnp.iscomplexobj, jax.tree.leaves(args))), "complex numbers"
    )
    args = [v.astype(wide) if isinstance(v, jax.Array) else v for v in args]
  signature, kwargs = (
    inspect.signature(rule),
    {k: v for k, v in kwargs.items() if k not in _OF_STORAGE},
  )
  args = [y, *args] if [*signature.parameters][:1] == ["y"] else args
  try:
    signature.bind(*args, **kwargs)
  except TypeError as error:
    raise NotImplementedError(f" with these arguments ({error})") from None
  with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
    results = jax.tree.leaves(rule(*args, **kwargs))
  # A norm's rule leaves out its statistics, which only PyTorch's own gradient reads.
  results = [*map(_like, results, examples)]
  return results[0] if isinstance(y, torch.Tensor) else results


def _like(result: Any, example: torch.Tensor) -> jax.Array:
  """Rules treat a scalar as a vector, and so may differ by axes of size 1, but by no more."""
  require(without_ones(jnp.shape(result)) == without_ones(example.shape), "these shapes")
  return jnp.asarray(result).astype(dtype_of(example.dtype)).reshape(tuple(example.shape))
