"""Deformable convolution, `grid_sample` and adaptive pools, beside PyTorch and plain JAX.

PyTorch's deformable layer is `grid_sample` and a product, since torchvision's operator does not
load beside every build of PyTorch.
"""

from collections.abc import Callable, Iterator, Sequence
import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates
import numpy as np

from benchmarks import timing
import im2jax

Contenders = dict[str, timing.Contender]


def cases(
  has_torch: bool, device: str = "cpu"
) -> Iterator[tuple[str, str, Callable[[], Contenders]]]:
  """The name, the kind, and a function that gives the contenders. `device` is PyTorch's."""
  torch = importlib.import_module("torch") if has_torch else None
  if torch and device != "cpu":
    torch.set_default_device(device)
  for gradient in (False, True):
    suffix = " gradient" * gradient
    yield f"4x56x56x64{suffix}", "deformable", functools.partial(_deformable, torch, gradient)
    for channels in (64, 3):
      prepare = functools.partial(_grid_sample, torch, gradient, channels)
      yield f"4x128x128x{channels}{suffix}", "grid", prepare
  for reducer in ("avg", "max") * has_torch:
    for shape, output in (((8, 56, 56, 64), 7), ((8, 60, 45, 64), 7), ((32, 7, 7, 512), 1)):
      prepare = functools.partial(_adaptive, torch, reducer, shape, output)
      yield f"{reducer} {'x'.join(map(str, shape))} to {output}", "adaptive", prepare


def _contenders(
  functions: dict[str, Any], torch: Any, in_torch: Any, gradient: bool, arrays: Sequence[Any]
) -> Contenders:
  """All are channels-last. A gradient is that of the sum of squares, for every array."""

  def prepared(fn: Any) -> Any:
    return jax.grad(lambda *v: (fn(*v) ** 2).sum(), range(len(arrays))) if gradient else fn

  found = {name: timing.compiled(prepared(fn), *arrays) for name, fn in functions.items()}
  if not torch:
    return found
  tensors = [torch.tensor(array, requires_grad=gradient) for array in arrays]

  def run() -> Any:
    y = in_torch(*tensors)
    results = torch.autograd.grad(y.square().sum(), tensors) if gradient else [y]
    getattr(torch, y.device.type).synchronize()
    return results

  return found | {"torch": timing.Contender(run, lambda ys: [y.cpu().numpy() for y in ys])}


def _read_in_jax(x: jax.Array, places: jax.Array) -> jax.Array:
  """`places` is `[N, ..., 2]`, in pixels."""
  of_plane = functools.partial(map_coordinates, order=1)
  return jax.vmap(lambda x, p: jax.vmap(of_plane, (2, None), -1)(x, [p[..., 0], p[..., 1]]))(
    x, places
  )


def _off_the_pixels(shape: Sequence[int], reach: int) -> np.ndarray:
  """On a pixel the gradient jumps, and rounding would decide it."""
  rng = np.random.default_rng(1)
  return np.float32(rng.integers(-reach, reach, shape) + rng.uniform(0.01, 0.99, shape))


def _deformable(torch: Any, gradient: bool) -> Contenders:
  rng, pixels = np.random.default_rng(0), (4, 56, 56)
  x, w = (np.float32(rng.normal(size=shape)) for shape in ((*pixels, 64), (3, 3, 64, 64)))
  plain = np.float32(np.indices((56, 56, 3, 3)).reshape(2, 2, 1, 56, 56, 9).sum(0) - 1).transpose(
    1, 2, 3, 4, 0
  )

  def in_jax(x: jax.Array, w: jax.Array, offsets: jax.Array) -> jax.Array:
    columns = _read_in_jax(x, plain + offsets.reshape(*pixels, 9, 2))
    return columns.reshape(*pixels, -1) @ w.reshape(-1, 64)

  places = torch and torch.tensor(plain)

  def in_torch(x: Any, w: Any, offsets: Any) -> Any:
    grid = (places + offsets.reshape(*pixels, 9, 2)).flip(-1) / 27.5 - 1
    columns = _read_in_torch(torch, x, grid.reshape(4, -1, 9, 2))
    return columns.reshape(*pixels, -1) @ w.reshape(-1, 64)

  functions = {"jax.scipy": in_jax, "auto": functools.partial(im2jax.deform_conv, padding=1)}
  return _contenders(
    functions, torch, in_torch, gradient, [x, w, _off_the_pixels((*pixels, 18), 2)]
  )


def _read_in_torch(torch: Any, x: Any, grid: Any) -> Any:
  return torch.nn.functional.grid_sample(x.movedim(-1, 1), grid, align_corners=True).movedim(1, -1)


def _grid_sample(torch: Any, gradient: bool, channels: int) -> Contenders:
  x = np.random.default_rng(0).random((4, 128, 128, channels), np.float32)
  places = np.float32(np.indices((128, 128)).T) + _off_the_pixels((4, 128, 128, 2), 4)
  functions = {
    "jax.scipy": lambda x, grid: _read_in_jax(x, (jnp.flip(grid, -1) + 1) * 63.5),
    "auto": functools.partial(im2jax.grid_sample, align_corners=True),
  }
  in_torch = functools.partial(_read_in_torch, torch)
  return _contenders(functions, torch, in_torch, gradient, [x, places / np.float32(63.5) - 1])


def _adaptive(torch: Any, reducer: str, shape: Sequence[int], output: int) -> Contenders:
  def in_torch(x: Any) -> Any:
    pool = getattr(torch.nn.functional, f"adaptive_{reducer}_pool2d")
    return pool(x.movedim(-1, 1), output).movedim(1, -1)

  ours = functools.partial(getattr(im2jax, f"adaptive_{reducer}_pool"), output_shape=output)
  x = np.random.default_rng(0).random(shape, np.float32)
  return _contenders({"auto": ours}, torch, in_torch, False, [x])
