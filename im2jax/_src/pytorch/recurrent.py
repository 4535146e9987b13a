"""LSTMs, GRUs and plain RNNs, as one operation of an export and one `scan` for each layer.

PyTorch would trace each time step, which takes minutes for a few seconds of sound.
"""

import functools
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import torch

from im2jax._src.pytorch.layers import linear

_KINDS = {getattr(torch, kind): kind for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")}


def _results(kind: str, x: Any, starts: Any, *settings: Any) -> list[torch.Tensor]:
  features = starts[0].shape[-1] * (2 if settings[-2] else 1)
  return [x.new_empty((*x.shape[:2], features)), *map(torch.empty_like, starts)]


_operation = torch.library.custom_op(
  "im2jax::recurrent",
  _results,
  mutates_args=(),
  schema="(str kind, Tensor x, Tensor[] starts, Tensor[] params, bool has_biases, int layers, "
  "bool is_two_way, bool is_batch_first) -> Tensor[]",
)
_operation.register_fake(_results)


class AsOneOperation(torch.overrides.TorchFunctionMode):
  """In this block a recurrent layer gives only the shapes of its results."""

  def __torch_function__(
    self, function: Any, types: Any, args: Any = (), kwargs: Any = None
  ) -> Any:
    if function not in _KINDS or len(args) != 9 or args[6] is not False:  # Packed, or training.
      return function(*args, **kwargs or {})
    x, starts, params, has_biases, layers, _, _, *flags = args
    return (
      *_operation(_KINDS[function], x, jax.tree.leaves(starts), params, has_biases, layers, *flags),
    )


def run(
  kind: str,
  x: Any,
  starts: Any,
  params: Any,
  has_biases: bool,
  layers: int,
  is_two_way: bool,
  is_batch_first: bool,
) -> Any:
  def step(own: Any, state: Any, row: Any) -> Any:
    past = linear(state[0], own[1], own[3] if has_biases else None)
    if kind == "lstm":
      i, f, g, o = jnp.split(row + past, 4, -1)
      cell = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
      h = jax.nn.sigmoid(o) * jnp.tanh(cell)
      state = [linear(h, own[-1]) if len(own) % 2 else h, cell]
    elif kind == "gru":
      (r, z, _), n = jnp.split(jax.nn.sigmoid(row + past), 3, -1), 2 * state[0].shape[-1]
      state = [(1 - z) * jnp.tanh(row[..., n:] + r * past[..., n:]) + z * state[0]]
    else:
      state = [(jnp.tanh if kind == "rnn_tanh" else jax.nn.relu)(row + past)]
    return state, state[0]

  x, ends = x.swapaxes(0, int(is_batch_first)), list[Any]()
  count = len(params) // len(starts[0])
  for _ in range(layers):
    outputs: list[Any] = []
    for reverse in (False, True)[: 1 + is_two_way]:
      own, state = params[count * len(ends) :][:count], [start[len(ends)] for start in starts]
      rows = linear(x, own[0], own[2] if has_biases else None)
      end, y = lax.scan(functools.partial(step, own), state, rows, reverse=reverse)
      ends, outputs = [*ends, end], [*outputs, y]
    x = jnp.concatenate(outputs, -1)
  return x.swapaxes(0, int(is_batch_first)), *map(jnp.stack, zip(*ends, strict=True))
