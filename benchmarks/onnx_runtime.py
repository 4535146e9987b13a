"""The benchmark's forward layers in ONNX Runtime, on the CPU.

It gets its best case: channels-first input, and a constant kernel that it can pack beforehand.
"""

import numpy as np
from onnx import helper, numpy_helper
import onnxruntime

from benchmarks.layers import Layer
from benchmarks.timing import Contender


def layer_contender(layer: Layer, x: np.ndarray, w: np.ndarray) -> Contender | None:
  if layer.mode != "forward" or layer.dtype not in ("float32", "int8"):
    return None
  if not layer.channels_first:
    x, w = np.moveaxis(x, -1, 1).copy(), np.moveaxis(w, (-1, -2), (0, 1))
  operator, result = ("ConvInteger", np.int32) if layer.dtype == "int8" else ("Conv", np.float32)
  if layer.transposed:
    operator, w = "ConvTranspose", np.flip(w, range(2, w.ndim)).swapaxes(0, 1)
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
  options = onnxruntime.SessionOptions()
  options.add_session_config_entry("session.force_spinning_stop", "1")
  session = onnxruntime.InferenceSession(
    model.SerializeToString(), options, ["CPUExecutionProvider"]
  )
  return Contender(
    lambda: session.run(None, {"x": x})[0],
    lambda y: [y if layer.channels_first else np.moveaxis(y, 1, -1)],
  )
