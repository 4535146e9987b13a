"""`tiled` on large images and volumes, and `stream` on signals."""

from collections.abc import Callable, Iterator, Mapping
import dataclasses
import functools
from typing import Any

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing, vocoder
from benchmarks.networks import Network, Operations
import im2jax

HEIGHT, WIDTH = 1080, 1920
VOLUME = (1, 192, 96, 96, 1)
SAMPLE_RATE = 22050
_DILATIONS, _CAUSAL_WIDTH = [2**i for i in range(10)], 32


def _layer(ops: Operations, name: str, x: Any, *sizes: int) -> Any:
  return ops.biased(name, ops.conv(name, x, *sizes))


def _unet(ops: Operations, x: Any) -> Any:
  def twice(name: str, x: Any, width: int) -> Any:
    for i in range(2):
      x = ops.relu(_layer(ops, f"{name}.{width}.{i}", x, width, 3))
    return x

  def level(x: Any, width: int) -> Any:
    x = twice("down", x, width)
    if width == 64:
      return x
    kernel = ops.weights(f"up.{width}.weight", (2, 2, 2 * width, width))
    return twice("mix", ops.upsample(level(ops.max_pool(x, 2), 2 * width), kernel, x), width)

  return _layer(ops, "head", level(x, 16), 3)


def _denoiser(ops: Operations, x: Any) -> Any:
  y = x
  for i in range(5):
    y = ops.relu(_layer(ops, f"conv{i}", y, 32, 3))
  return x - _layer(ops, "noise", y, 3, 3)


def _restorer(ops: Operations, x: Any) -> Any:
  y = _layer(ops, "stem", x, 24, 3)
  for i in range(2):
    z = ops.relu6(_layer(ops, f"{i}.expand", y, 96))
    z = ops.relu6(_layer(ops, f"{i}.depthwise", z, 96, 3, 1, 96))
    y = y + _layer(ops, f"{i}.project", z, 24)
  return x + _layer(ops, "head", y, 3, 3)


NETWORKS = (Network("unet", _unet), Network("denoiser", _denoiser), Network("restorer", _restorer))


def image_contenders(network: Network, libraries: Mapping[str, Any]) -> dict[str, timing.Contender]:
  params, axis = network.init(), 1 + network.channels_first
  shape = (1, 3, HEIGHT, WIDTH) if network.channels_first else (1, HEIGHT, WIDTH, 3)
  x = np.random.default_rng(0).random(shape, np.float32)
  tiled = functools.partial(im2jax.tiled, network.apply, in_axes=(None, axis))
  found = {
    "auto": timing.compiled(im2jax.rewrite(network.apply), params, x),
    "tiled": timing.compiled(tiled(), params, x),
    "tiled_fast": timing.compiled(tiled(fast_math=True), params, x),
  }
  taller = jax.ShapeDtypeStruct([n * 10 if i == axis else n for i, n in enumerate(shape)], x.dtype)
  memory = jax.jit(tiled()).lower(params, taller).compile().memory_analysis()
  print(f"{network.name} at ten times the height: {memory.temp_size_in_bytes / 2**20:.0f} MiB.")
  for name, library in libraries.items():
    found[name] = library.network_contender(network, False, params, x)
  if "onnxruntime" in found and not network.channels_first:
    found["onnxruntime"] = found["onnxruntime"].compared_by(lambda ys: [np.moveaxis(ys[0], 1, -1)])
  return found


def gradient_contenders(network: Network) -> dict[str, timing.Contender]:
  params, x = network.init(), np.random.default_rng(0).random((1, HEIGHT, WIDTH, 3), np.float32)
  forms = dict(
    auto=im2jax.rewrite(network.apply), tiled=im2jax.tiled(network.apply, in_axes=(None, 1))
  )
  return {name: timing.compiled(_gradient_of(fn), params, x) for name, fn in forms.items()}


def _gradient_of(fn: Callable[..., jax.Array]) -> Callable[..., Any]:
  return jax.grad(lambda params, x: jnp.mean(fn(params, x) ** 2))


def volume_unet(weights: Callable[[tuple[int, ...]], jax.Array], x: jax.Array) -> jax.Array:
  """Two levels with instance norms, as for medical volumes."""
  layout = ("NDHWC", "DHWIO", "NDHWC")

  def conv(x: jax.Array, features: int, window: int = 3, stride: int = 1) -> jax.Array:
    kernel = weights((*[window] * 3, x.shape[-1], features))
    return lax.conv_general_dilated(x, kernel, [stride] * 3, "SAME", None, None, layout)

  def block(x: jax.Array, features: int, stride: int = 1) -> jax.Array:
    return jax.nn.leaky_relu(jax.nn.standardize(conv(x, features, 3, stride), (1, 2, 3)))

  skipped = block(block(x, 16), 16)
  low = block(block(skipped, 32, 2), 32)
  up = lax.conv_transpose(low, weights((2, 2, 2, 32, 16)), (2, 2, 2), "VALID", None, layout)
  return conv(block(jnp.concatenate([up, skipped], -1), 16), 2, 1)


def volume_contenders(gradient: bool) -> dict[str, timing.Contender]:
  rng, params = np.random.default_rng(0), []

  def drawn(shape: tuple[int, ...]) -> np.ndarray:
    params.append(np.float32(rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape)))
    return params[-1]

  def apply(params: list[jax.Array], x: jax.Array) -> jax.Array:
    unused = iter(params)
    return volume_unet(lambda _: next(unused), x)

  def contender(fn: Callable[..., jax.Array]) -> timing.Contender:
    return timing.compiled(_gradient_of(fn) if gradient else fn, params, x)

  x = np.float32(rng.normal(size=VOLUME))
  jax.eval_shape(functools.partial(volume_unet, drawn), x)
  tiled = functools.partial(im2jax.tiled, apply, in_axes=(None, 1))
  found = {"auto": contender(im2jax.rewrite(apply)), "tiled": contender(tiled())}
  return found if gradient else found | {"tiled_64_mib": contender(tiled(max_bytes=2**26))}


def _causal_layer(kernel: jax.Array, x: jax.Array, with_past: jax.Array, dilation: int) -> Any:
  layout = ("NWC", "WIO", "NWC")
  y = lax.conv_general_dilated(with_past, kernel, [1], "VALID", None, [dilation], layout)
  return x + jnp.tanh(y)


def causal(kernels: list[jax.Array], x: jax.Array) -> jax.Array:
  for kernel, dilation in zip(kernels, _DILATIONS, strict=True):
    x = _causal_layer(kernel, x, jnp.pad(x, [(0, 0), (2 * dilation, 0), (0, 0)]), dilation)
  return x


def _causal_by_hand(kernels: list[jax.Array], state: list[jax.Array], x: jax.Array) -> Any:
  new = []
  for kernel, dilation, past in zip(kernels, _DILATIONS, state, strict=True):
    with_past = jnp.concatenate([past, x], 1)
    new.append(with_past[:, x.shape[1] :])
    x = _causal_layer(kernel, x, with_past, dilation)
  return new, x


def _stepping(step: Callable[..., Any], state: Any, x: jax.Array) -> timing.Contender:
  """Each run is the next step, on the same chunk."""
  states = [state]

  def run() -> jax.Array:
    states[0], y = step(states[0], x)
    return y.block_until_ready()

  return timing.Contender(run, lambda y: [np.asarray(y)])


def causal_contenders(size: int) -> dict[str, timing.Contender]:
  rng, field = np.random.default_rng(0), 2 * sum(_DILATIONS)
  kernels = [*jnp.float32(rng.normal(0, 0.1, (len(_DILATIONS), 3, _CAUSAL_WIDTH, _CAUSAL_WIDTH)))]
  x = jnp.float32(rng.normal(size=(1, size, _CAUSAL_WIDTH)))
  live = im2jax.stream(causal, kernels, chunk=x, axis=1)
  by_hand = functools.partial(jax.jit(im2jax.rewrite(_causal_by_hand)), kernels)
  found = {
    "by_hand": _stepping(by_hand, [jnp.zeros((1, 2 * d, _CAUSAL_WIDTH)) for d in _DILATIONS], x),
    "stream": _stepping(live.step, live.init(), x),
  }
  for _ in range(field // size + 1):  # From here on each step gives the same.
    for contender in found.values():
      contender.run()
  recent = jnp.tile(x, (1, field // size + 2, 1))[:, -field - size :]
  again = im2jax.rewrite(lambda kernels, x: causal(kernels, x)[:, -size:])
  return {"again": timing.compiled(again, kernels, recent)} | found


def vocoder_contenders() -> dict[str, timing.Contender]:
  """Ten seconds of speech, whole and in chunks of 8 frames."""
  params, frames = vocoder.init(), 10 * vocoder.FRAMES
  x = np.float32(np.random.default_rng(0).normal(size=(1, vocoder.CHANNELS, frames)))
  live = im2jax.stream(vocoder.apply, params, chunk=x[..., :8], axis=2)
  print(f"The vocoder gives {frames * 256 / SAMPLE_RATE:.1f} s of sound, and is {live}.")
  streamed = timing.plain(lambda: np.concatenate([*live([x])], 2))
  return {"auto": timing.compiled(im2jax.rewrite(vocoder.apply), params, x), "stream": streamed}


@dataclasses.dataclass(frozen=True)
class Job:
  name: str
  kind: str
  contenders: Callable[[], dict[str, timing.Contender]]
  tolerance: float = 1e-4


def jobs(libraries: Mapping[str, Any]) -> Iterator[Job]:
  for network in (*NETWORKS, NETWORKS[2].in_pytorch_layout()):
    yield Job(
      f"{network.name}_1080p", "image", functools.partial(image_contenders, network, libraries)
    )
  yield Job("unet_3d", "volume", functools.partial(volume_contenders, False), 1e-3)
  # An activation that rounds to the other side of a ReLU's kink changes its whole gradient.
  yield Job("unet_3d_grad", "gradient", functools.partial(volume_contenders, True), 2e-2)
  yield Job("restorer_grad", "gradient", functools.partial(gradient_contenders, NETWORKS[2]), 2e-2)
  for size in (128, 1):
    yield Job(f"causal_{size}", "stream", functools.partial(causal_contenders, size))
  yield Job("vocoder_10s", "stream", vocoder_contenders)
