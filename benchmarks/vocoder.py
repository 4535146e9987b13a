"""A HiFi-GAN decoder of the size that Piper's voices have: 23 channels-first 1-D layers."""

from collections.abc import Mapping
import types
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

FRAMES, CHANNELS = 86, 192  # A second of speech.
_RATES = (8, 8, 4)
_DILATIONS = {3: (1, 2), 7: (2, 6), 11: (3, 12)}


def _conv1d(x: Any, w: Any, bias: Any, stride: int, padding: int, dilation: int) -> jax.Array:
  y = lax.conv_general_dilated(x, w, (stride,), [(padding, padding)], None, (dilation,))
  return y + bias[:, None]


def _conv_transpose1d(x: Any, w: Any, bias: Any, stride: int, padding: int) -> jax.Array:
  sides, layout = [(w.shape[-1] - 1 - padding,) * 2], ("NCW", "IOW", "NCW")
  y = lax.conv_general_dilated(x, jnp.flip(w, -1), (1,), sides, (stride,), None, layout)
  return y + bias[:, None]


_JAX = types.SimpleNamespace(
  conv1d=_conv1d, conv_transpose1d=_conv_transpose1d, leaky_relu=jax.nn.leaky_relu, tanh=jnp.tanh
)


def apply(params: Mapping[str, Any], x: Any, functional: Any = _JAX) -> Any:
  """`functional` may be `torch.nn.functional`."""

  def conv(name: str, x: Any, dilation: int = 1) -> Any:
    w, bias = params[f"{name}.weight"], params[f"{name}.bias"]
    return functional.conv1d(x, w, bias, 1, int(w.shape[-1]) // 2 * dilation, dilation)

  def block(stage: int, taps: int, x: Any) -> Any:
    for dilation in _DILATIONS[taps]:
      x = x + conv(f"{stage}.{taps}.{dilation}", functional.leaky_relu(x, 0.1), dilation)
    return x

  x = conv("first", x)
  for stage, rate in enumerate(_RATES):
    w, bias = params[f"{stage}.up.weight"], params[f"{stage}.up.bias"]
    x = functional.conv_transpose1d(functional.leaky_relu(x, 0.1), w, bias, rate, rate // 2)
    x = sum(block(stage, taps, x) for taps in _DILATIONS) / len(_DILATIONS)
  return functional.tanh(conv("last", functional.leaky_relu(x, 0.01)))


def init() -> dict[str, np.ndarray]:
  """Seeded parameters, in PyTorch's layout."""
  shapes, width = {"first": (256, CHANNELS, 7), "last": (1, 32, 7)}, 256
  for stage, rate in enumerate(_RATES):
    shapes[f"{stage}.up"], width = (width, width // 2, 2 * rate), width // 2
    shapes |= {f"{stage}.{k}.{d}": (width, width, k) for k in _DILATIONS for d in _DILATIONS[k]}
  rng, params = np.random.default_rng(0), {}
  for name, shape in shapes.items():
    params[f"{name}.weight"] = rng.normal(0, (shape[1] * shape[2]) ** -0.5, shape)
    params[f"{name}.bias"] = rng.uniform(-0.1, 0.1, shape[name.endswith("up")])
  return jax.tree.map(np.float32, params)
