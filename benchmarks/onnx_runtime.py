"""The benchmark's forward layers and networks in ONNX Runtime, on the CPU.

It gets its best case: channels-first input, and a constant kernel that it can pack beforehand.
"""

from collections.abc import Mapping
import dataclasses
import io
import pathlib
import tempfile
import types
from typing import Any
import warnings

import numpy as np
import onnx
from onnx import helper, numpy_helper
import onnxruntime
from onnxruntime import quantization
import torch

from benchmarks import pytorch
from benchmarks.layers import Layer
from benchmarks.networks import Network
from benchmarks.timing import Contender


def layer_contender(layer: Layer, x: np.ndarray, w: np.ndarray) -> Contender | None:
  if layer.mode != "forward" or layer.dtype not in ("float32", "int8"):
    return None
  if not layer.channels_first:
    x, w = np.moveaxis(x, -1, 1).copy(), np.moveaxis(w, (-1, -2), (0, 1))
  operator, result = ("ConvInteger", np.int32) if layer.dtype == "int8" else ("Conv", np.float32)
  if layer.transposed:
    operator, w = "ConvTranspose", pytorch.flip_and_swap(torch.tensor(w), layer.groups).numpy()
  rank = len(layer.window)
  node = helper.make_node(
    operator,
    ["x", "w"],
    ["y"],
    strides=[layer.stride] * rank,
    dilations=[layer.dilation] * rank,
    pads=layer.padding * 2,
    group=layer.groups,
  )
  graph = helper.make_graph(
    [node],
    layer.name,
    [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
    [helper.make_tensor_value_info("y", helper.np_dtype_to_tensor_dtype(np.dtype(result)), None)],
    [numpy_helper.from_array(w.copy(), "w")],
  )
  model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
  session = _session(model.SerializeToString())
  return Contender(
    lambda: session.run(None, {"x": x})[0],
    lambda y: [y if layer.channels_first else np.moveaxis(y, 1, -1)],
  )


def network_contender(
  network: Network, gradient: bool, params: Mapping[str, Any], images: np.ndarray
) -> Contender | None:
  return None if gradient else module_contender(*_channels_first(network, params, images))


def module_contender(module: torch.nn.Module, x: np.ndarray) -> Contender:
  session = _session(_exported(module, x))
  return Contender(lambda: session.run(None, {"x": x}), list)


def int8_contender(network: Network, params: Mapping[str, Any], images: np.ndarray) -> Contender:
  """Quantized by ONNX Runtime's own tool: uint8 activations, and a scale for each feature."""
  module, images = _channels_first(network, params, images)
  batches = iter([{"x": images}])
  reader = types.SimpleNamespace(get_next=lambda: next(batches, None))
  with tempfile.TemporaryDirectory() as folder:
    path, uint8 = pathlib.Path(folder, "int8.onnx"), quantization.QuantType.QUInt8
    quantization.quantize_static(
      onnx.load_from_string(_exported(module, images)),
      path,
      reader,
      per_channel=True,
      activation_type=uint8,
      reduce_range=True,
    )
    session = _session(path.read_bytes())
  return Contender(lambda: session.run(None, {"x": images}), list)


def _channels_first(
  network: Network, params: Mapping[str, Any], images: np.ndarray
) -> tuple[torch.nn.Module, np.ndarray]:
  """The model, and its input."""
  if not network.channels_first:
    network = dataclasses.replace(network, channels_first=True)
    params = {name: p.transpose(3, 2, 0, 1) if p.ndim == 4 else p for name, p in params.items()}
    images = np.moveaxis(images, -1, 1).copy()
  return pytorch.Module(network, params), images


def _exported(module: torch.nn.Module, x: np.ndarray) -> bytes:
  model = io.BytesIO()
  with warnings.catch_warnings(action="ignore"):  # Of sizes that the trace takes as constants.
    torch.onnx.export(module, (torch.tensor(x),), model, input_names=["x"], dynamo=False)
  return model.getvalue()


def _session(model: bytes) -> onnxruntime.InferenceSession:
  options = onnxruntime.SessionOptions()
  options.add_session_config_entry("session.force_spinning_stop", "1")
  return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
