"""PyTorch's models as their libraries define them, and two that none of those has."""

import importlib
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from benchmarks import vocoder

# torchvision describes these operators when it is imported. Beside a build of PyTorch without CUDA
# they do not load, though its models need none of them.
if not torch.version.cuda:
  for _name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{_name}", "(Tensor a, Tensor b, float c) -> Tensor")

timm, torchvision = map(importlib.import_module, ("timm", "torchvision"))


class UNet(nn.Module):
  def __init__(self, widths: tuple[int, ...] = (32, 64, 128)):
    super().__init__()

    def block(channels: int, width: int) -> nn.Module:
      layers = [nn.Conv2d(n, width, 3, padding="same", bias=False) for n in (channels, width)]
      return nn.Sequential(
        *(m for conv in layers for m in (conv, nn.BatchNorm2d(width), nn.ReLU()))
      )

    self.down = nn.ModuleList(map(block, (3, *widths), widths))
    self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
    self.mix = nn.ModuleList(block(2 * n, n) for n in widths[-2::-1])
    self.head = nn.Conv2d(widths[0], 2, 1)

  def forward(self, x: torch.Tensor) -> torch.Tensor:
    skipped = []
    for block in self.down[:-1]:
      skipped.append(block(x))
      x = functional.max_pool2d(skipped[-1], 2)
    x = self.down[-1](x)
    for up, mix in zip(self.up, self.mix, strict=True):
      x = mix(torch.cat([up(x), skipped.pop()], 1))
    return self.head(x)


class Vocoder(nn.Module):
  def __init__(self) -> None:
    super().__init__()
    self.names, arrays = zip(*vocoder.init().items(), strict=True)
    self.tensors = nn.ParameterList(map(torch.from_numpy, arrays))

  def forward(self, frames: torch.Tensor) -> torch.Tensor:
    return vocoder.apply(dict(zip(self.names, self.tensors, strict=True)), frames, functional)


def served(name: str, example: torch.Tensor, is_trained: bool) -> nn.Module:
  """A model of the benchmark. With `is_trained` the ResNets' weights come from Hugging Face."""
  if is_trained and name.startswith("resnet"):
    return timm.create_model(f"{name}.a1_in1k", pretrained=True).eval()
  if name == "lraspp":
    model = torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)
  elif name in ("unet", "vocoder"):
    model = UNet() if name == "unet" else Vocoder()
  else:
    model = (timm.create_model if timm.is_model(name) else torchvision.models.get_model)(name)
  return with_statistics(model, example)


def with_statistics(model: nn.Module, *example: Any) -> nn.Module:
  """The model, ready to serve. Untrained norms get values with which every layer matters."""
  for name, parameter in model.named_parameters():
    if parameter.ndim == 1 and parameter.detach().std().nan_to_num() == 0:
      is_scale = not name.endswith("bias") and parameter.abs().max() < 1e-3
      parameter.data += 0.1 * torch.randn_like(parameter) + 0.3 * is_scale
  norms = [m for m in model.eval().modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]

  def measure(norm: Any, inputs: Any) -> None:
    norm.running_mean.normal_(inputs[0].mean(), 0.1 * inputs[0].std())
    norm.running_var.uniform_(1, 2).mul_(inputs[0].var())

  hooks = [norm.register_forward_pre_hook(measure) for norm in norms]
  with torch.no_grad():
    model(*example) if norms else None
  for hook in hooks:
    hook.remove()
  return model
