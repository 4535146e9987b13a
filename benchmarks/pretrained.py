"""Trained weights for the benchmark's ResNets, from Hugging Face."""

import re

import huggingface_hub
import numpy as np
import safetensors.numpy

REPOSITORIES = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "microsoft/resnet-50"}

# From the names of Transformers to those of timm.
_RENAMES = (
  (r"resnet\.embedder\.embedder\.convolution", "conv1"),
  (r"resnet\.embedder\.embedder\.normalization", "bn1"),
  (r"resnet\.encoder\.stages\.(\d)\.layers", lambda m: f"layer{int(m[1]) + 1}"),
  (r"layer\.(\d)\.convolution", lambda m: f"conv{int(m[1]) + 1}"),
  (r"layer\.(\d)\.normalization", lambda m: f"bn{int(m[1]) + 1}"),
  (r"shortcut\.convolution", "downsample.0"),
  (r"shortcut\.normalization", "downsample.1"),
  (r"classifier\.1", "fc"),
)


def parameters(network: str) -> dict[str, np.ndarray]:
  """For the channels-first network of that name."""
  path, params = huggingface_hub.hf_hub_download(REPOSITORIES[network], "model.safetensors"), {}
  for name, array in safetensors.numpy.load_file(path).items():
    for pattern, replacement in _RENAMES:
      name = re.sub(pattern, replacement, name)
    if not name.endswith("num_batches_tracked"):
      params[name] = array.T.copy() if array.ndim == 2 else array
  return params
