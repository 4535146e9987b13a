"""The benchmark's layers and networks in PyTorch, on the CPU."""

from collections.abc import Mapping
import functools
from typing import Any

import jax
import numpy as np
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from benchmarks import dense, programs
from benchmarks.layers import SCAN_STEPS, Layer
from benchmarks.networks import Network, Operations
from benchmarks.pools import Pool
from benchmarks.timing import Contender


def layer_contender(layer: Layer, x: np.ndarray, w: np.ndarray) -> Contender | None:
  if layer.dtype not in ("float32", "float64") or layer.mode == "ensemble":
    return None
  rank = len(layer.window)
  image, kernel = torch.tensor(x), torch.tensor(w)
  if not layer.channels_first:  # Moving the axes of a channels-last array gives that memory format.
    image = image.movedim(-1, 1)
    kernel = kernel.movedim(-1, 0).contiguous().movedim(-1, 1)
  if layer.transposed:
    kernel = flip_and_swap(kernel, layer.groups)
    if not layer.channels_first:
      kernel = kernel.movedim(1, -1).contiguous().movedim(-1, 1)
  conv = functools.partial(
    getattr(functional, f"conv{'_transpose' * layer.transposed}{rank}d"),
    stride=layer.stride,
    padding=layer.padding,
    dilation=layer.dilation,
    groups=layer.groups,
  )

  def loss(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    if layer.mode != "scan":
      return conv(x, w).square().sum()
    for _ in range(SCAN_STEPS):
      x = torch.tanh(conv(x, w))
    return x.square().sum()

  def image_to_numpy(y: torch.Tensor) -> np.ndarray:
    return (y if layer.channels_first else y.movedim(1, -1)).numpy()

  def kernel_to_numpy(w: torch.Tensor) -> np.ndarray:
    w = flip_and_swap(w, layer.groups) if layer.transposed else w
    return (w if layer.channels_first else w.movedim((0, 1), (-1, -2))).numpy()

  if layer.mode == "forward":
    return Contender(lambda: conv(image, kernel), lambda y: [image_to_numpy(y)])
  if layer.mode == "per_example":
    gradients = torch.vmap(torch.func.grad(lambda x, w: loss(x[None], w), 1), (0, None))
    return Contender(
      lambda: gradients(image, kernel), lambda dws: [np.stack([kernel_to_numpy(dw) for dw in dws])]
    )
  inputs = (image.requires_grad_(), kernel.requires_grad_())
  return Contender(
    lambda: torch.autograd.grad(loss(*inputs), inputs),
    lambda grads: [image_to_numpy(grads[0]), kernel_to_numpy(grads[1])],
  )


def pool_contender(pool: Pool, x: np.ndarray) -> Contender:
  image = torch.tensor(x) if pool.channels_first else torch.tensor(x).movedim(-1, 1)
  function = getattr(functional, f"{'max' if pool.is_max else 'avg'}_pool{x.ndim - 2}d")

  def run() -> torch.Tensor:
    y = function(image.requires_grad_(pool.gradient), pool.window, pool.stride, pool.padding)
    return torch.autograd.grad(y, image, y.detach())[0] if pool.gradient else y

  return Contender(run, lambda y: [(y if pool.channels_first else y.movedim(1, -1)).numpy()])


def flip_and_swap(w: torch.Tensor, groups: int = 1) -> torch.Tensor:
  """Between the kernel of an input-dilated convolution and that of PyTorch's transposed one."""
  by_group = w.flip(tuple(range(2, w.ndim))).unflatten(0, (groups, -1))
  return by_group.transpose(1, 2).flatten(0, 1).contiguous()


class _Operations(Operations):
  """NHWC activations have NCHW views with the channels-last memory format."""

  relu = staticmethod(functional.relu)
  relu6 = staticmethod(functional.relu6)
  gelu = staticmethod(functools.partial(functional.gelu, approximate="tanh"))

  def convolve(self, x: Any, kernel: Any, stride: int, side: int, groups: int) -> Any:
    return self._with_channels_at(1, functional.conv2d, x, kernel, None, stride, side, 1, groups)

  def max_pool(self, x: Any, size: int = 3) -> Any:
    return self._with_channels_at(1, functional.max_pool2d, x, size, 2, size % 2)

  def rescale(self, x: Any, scale: Any, bias: Any, mean: Any, variance: Any) -> Any:
    statistics = (mean.detach(), variance.detach())
    return self._with_channels_at(1, functional.batch_norm, x, *statistics, scale, bias)

  def normalize(self, x: Any, scale: Any, bias: Any) -> Any:
    return self._with_channels_at(1, functional.batch_norm, x, None, None, scale, bias, True)

  def upsample(self, x: Any, kernel: Any, skipped: Any) -> Any:
    y = self._with_channels_at(1, functional.conv_transpose2d, x, flip_and_swap(kernel), None, 2)
    return torch.cat([y, skipped], self.channel_axis(x))

  def standardize(self, x: Any, scale: Any, bias: Any) -> Any:
    shape = (self.width(x),)
    return self._with_channels_at(x.ndim - 1, functional.layer_norm, x, shape, scale, bias, 1e-6)

  def _with_channels_at(self, axis: int, fn: Any, x: torch.Tensor, *args: Any) -> torch.Tensor:
    own = x.ndim + self.channel_axis(x)
    return fn(x, *args) if own == axis else fn(x.movedim(own, axis), *args).movedim(axis, own)


def _tensor(array: Any) -> torch.Tensor:
  return torch.tensor(np.asarray(array, np.float32), dtype=getattr(torch, array.dtype.name))


class Module(torch.nn.Module):
  """A network with its parameters, whose kernels are OIHW in the network's memory format."""

  def __init__(self, network: Network, params: Mapping[str, Any], trains: bool = False):
    super().__init__()
    self.network = network
    self.tensors = {name: _tensor(params[name]) for name in sorted(params)}
    for name, tensor in self.tensors.items():
      if tensor.ndim == 4 and not network.channels_first:
        tensor = tensor.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
      self.tensors[name] = tensor.requires_grad_(trains)

  def forward(self, images: torch.Tensor) -> torch.Tensor:
    operations = _Operations(lambda name, shape: self.tensors[name], self.network.channels_first)
    return self.network.forward(operations, images)


def module_contender(module: torch.nn.Module, x: np.ndarray) -> Contender:
  run = torch.inference_mode()(functools.partial(module, torch.as_tensor(x)))
  return Contender(run, lambda y: [tensor.numpy() for tensor in jax.tree.leaves(y)])


def network_contender(
  network: Network, gradient: bool, params: Mapping[str, Any], images: np.ndarray
) -> Contender:
  module = Module(network, params, trains=gradient)
  if not gradient:
    return module_contender(module, images)
  forward = functools.partial(module, torch.tensor(images))

  def to_numpy(g: torch.Tensor) -> np.ndarray:
    moves = g.ndim == 4 and not network.channels_first
    return (g.permute(2, 3, 1, 0) if moves else g).detach().numpy()

  tensors = [*module.tensors.values()]
  return Contender(
    lambda: torch.autograd.grad(forward().square().sum(), tensors, materialize_grads=True),
    lambda grads: [*map(to_numpy, grads)],
  )


def workload_contender(workload: dense.Workload, params: Any, *args: Any) -> Contender:
  module, images = Module(workload.network, params, workload.trains), _tensor(args[-1])
  tensors = [*module.tensors.values()]

  def to_numpy(results: Any) -> list[np.ndarray]:
    return [(t.permute(2, 3, 1, 0) if t.ndim == 4 else t).detach().float().numpy() for t in results]

  if not workload.trains:
    return Contender(lambda: [module(images)], to_numpy)
  optimizer = torch.optim.SGD(tensors, dense.RATE, dense.MOMENTUM)

  def step() -> list[torch.Tensor]:
    optimizer.zero_grad()
    loss = module(images).float().square().mean()
    loss.backward()
    optimizer.step()
    return [loss, *tensors, *(optimizer.state[t]["momentum_buffer"] for t in tensors)]

  return Contender(step, to_numpy)


def resize_contender(
  shape: tuple[int, ...], output: tuple[int, ...], method: str, x: np.ndarray, gradient: bool
) -> Contender:
  """With `gradient`, `x` is the cotangent, and only the backward pass is timed."""
  mode = {"nearest": "nearest-exact", "linear": "bilinear", "cubic": "bicubic"}[method]
  # For a linear enlargement antialiasing changes nothing, and PyTorch is faster without it.
  antialias = method == "cubic" or (method == "linear" and output[1] < shape[1])
  resize = functools.partial(
    functional.interpolate, size=output[1:3], mode=mode, antialias=antialias
  )
  given = torch.tensor(x).movedim(-1, 1)
  run = functools.partial(resize, given)
  if gradient:
    image = torch.zeros(shape).movedim(-1, 1).requires_grad_()
    y = resize(image)
    run = lambda: torch.autograd.grad(y, image, given, retain_graph=True)[0]  # noqa: E731
  return Contender(run, lambda y: [y.movedim(1, -1).numpy()])


class _ProgramOperations(programs.Operations):
  relu, silu = staticmethod(functional.relu), staticmethod(functional.silu)
  tanh, exp, concatenate, softmax = map(
    staticmethod, (torch.tanh, torch.exp, torch.cat, torch.softmax)
  )

  def checkpoint(self, fn: Any) -> Any:
    return functools.partial(checkpoint, fn, use_reentrant=False)

  def grad(self, loss: Any) -> Any:
    def gradient(params: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
      leaves = {name: p.detach().requires_grad_() for name, p in params.items()}
      return dict(zip(leaves, torch.autograd.grad(loss(leaves), [*leaves.values()]), strict=True))

    return gradient

  def conv(self, x: Any, kernel: Any, stride: int = 1, side: int | None = None) -> Any:
    side, groups = len(kernel) // 2 if side is None else side, x.shape[-1] // kernel.shape[-2]
    convolve, kernel = getattr(functional, f"conv{x.ndim - 2}d"), kernel.movedim((-1, -2), (0, 1))
    return convolve(x.movedim(-1, 1), kernel, None, stride, side, 1, groups).movedim(1, -1)

  def doubled(self, x: Any, kernel: Any) -> Any:
    convolve, side = getattr(functional, f"conv_transpose{x.ndim - 2}d"), len(kernel) // 2 - 1
    kernel = flip_and_swap(kernel.movedim((-1, -2), (0, 1)))
    return convolve(x.movedim(-1, 1), kernel, None, 2, side).movedim(1, -1)

  def group_norm(self, x: Any, groups: int) -> Any:
    return functional.group_norm(x.movedim(-1, 1), groups).movedim(1, -1)

  def scan(self, step: Any, carry: Any, rows: Any) -> Any:
    results = []
    for row in zip(*rows, strict=True):
      carry, result = step(carry, *row)
      results.append(result)
    return carry, None if results[0] is None else torch.stack(results)


def program_contender(program: programs.Program, params: Any, batches: np.ndarray) -> Contender:
  tensors = {name: _tensor(params[name]) for name in sorted(params)}
  run = functools.partial(program.run, _ProgramOperations(), tensors, _tensor(batches))
  return Contender(run, lambda results: [tensor.numpy() for tensor in results.values()])
