"""`explain` describes the column tensor that MLIR's img2col pass builds.

Equal maps can be spelled differently, so MLIR evaluates both on an input whose elements all differ.
"""

import functools
import math
import re

from absl.testing import absltest, parameterized
import numpy as np

import im2jax
from tests.support import mlir
from tests.support.conformance import assert_same, draw, output_sizes

_HWCF, _FHWC, _FCHW = "conv_2d_nhwc_hwcf", "conv_2d_nhwc_fhwc", "conv_2d_nchw_fchw"
_DEPTHWISE = "depthwise_conv_2d_nhwc_hwc"


def _operands(name, image, window, features, strides, dilations):
  """`image` is (N, H, W, C). The input holds its own flat indices."""
  n, *sizes, c = image
  outputs = output_sizes(sizes, window, strides, dilations)
  x, w, y = {
    _HWCF: (image, (*window, c, features), (n, *outputs, features)),
    _FHWC: (image, (features, *window, c), (n, *outputs, features)),
    _FCHW: ((n, c, *sizes), (features, c, *window), (n, features, *outputs)),
    _DEPTHWISE: (image, (*window, c), (n, *outputs, c)),
  }[name]
  # The names are those that MLIR prints.
  return dict(
    arg0=np.arange(math.prod(x), dtype=np.float32).reshape(x),
    arg1=draw(np.random.default_rng(0), w, np.float32),
    arg2=np.zeros(y, np.float32),
  )


def _explained_columns(name, operands, **attributes):
  """The input, gathered by MLIR with the shape and the map that `explain` reports."""
  operation = functools.partial(getattr(im2jax.linalg, name), **attributes)
  (record,) = im2jax.explain(operation)(*operands.values())
  x, columns = operands["arg0"], np.empty(record.column_shape, np.float32)
  body = f"""
    %empty = tensor.empty() : {mlir.type_of(columns)}
    %result = linalg.generic {{
      indexing_maps = [affine_map<{record.index_map}>, affine_map<(d0, d1, d2) -> (d0, d1, d2)>],
      iterator_types = ["parallel", "parallel", "parallel"]
    }} ins(%x : {mlir.type_of(x)}) outs(%empty : {mlir.type_of(columns)}) {{
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    }} -> {mlir.type_of(columns)}"""
  return mlir.execute(body, dict(x=x), columns)


def _columns_of_the_pass(name, operands, **attributes):
  """Runs what the pass emits up to its contraction, and returns that one's operand of rank 3."""
  source = mlir.function(mlir.linalg_op(name, operands, **attributes), operands, operands["arg2"])
  rewritten = mlir.img2col(name, source)
  contraction = re.search(
    r'^.*(?:"reduction"|batch_matvec).* ins\((.*?) : (.*?)\)', rewritten, re.M
  )
  assert contraction, f"The pass emitted no contraction:\n{rewritten}"
  inputs = zip(*(group.split(", ") for group in contraction.groups()), strict=True)
  ((value, tensor),) = [(value, tensor) for value, tensor in inputs if tensor.count("x") == 3]
  start = rewritten.index("\n", rewritten.index("func.func @subject"))
  body = rewritten[start : contraction.start()]
  body += f"%result = tensor.cast {value} : {tensor} to {tensor}"
  shape = [int(size) for size in re.findall(r"(\d+)x", tensor)]
  return mlir.execute(body, operands, np.empty(shape, np.float32))


class Img2ColTest(parameterized.TestCase):
  @parameterized.parameters(
    (_HWCF, (1, 16, 16, 4), (3, 3), 16, (1, 1)),
    (_FHWC, (1, 16, 16, 4), (3, 3), 16, (1, 1)),
    (_FCHW, (8, 16, 16, 4), (3, 3), 16, (1, 1)),
    *((name, (2, 12, 17, 5), (3, 4), 6, (2, 3)) for name in (_HWCF, _FHWC, _FCHW)),
    # Axes of size 1 drop terms from the map.
    *((name, (2, 7, 3, 1), (1, 3), 6, (3, 1)) for name in (_HWCF, _FCHW)),
    *((name, (2, 7, 9, 5), (1, 1), 6, (1, 2)) for name in (_HWCF, _FCHW)),
    # MLIR's depthwise rewrite is valid for one image only.
    (_DEPTHWISE, (1, 9, 12, 5), (3, 2), None, (1, 1)),
    (_DEPTHWISE, (1, 12, 17, 5), (3, 4), None, (2, 3)),
  )
  def test_same_columns_as_the_pass(self, name, image, window, features, strides):
    attributes = dict(strides=strides, dilations=(1, 1))
    operands = _operands(name, image, window, features, **attributes)
    assert_same(
      _explained_columns(name, operands, **attributes),
      _columns_of_the_pass(name, operands, **attributes),
    )

  @parameterized.parameters(_HWCF, _FHWC, _FCHW, _DEPTHWISE)
  def test_columns_give_the_convolution_where_the_pass_stops(self, name):
    """The pass refuses dilation, so the columns are contracted and compared with the operation."""
    attributes = dict(strides=(2, 3), dilations=(3, 2))
    operands = _operands(name, (2, 12, 17, 5), (3, 4), 6, **attributes)
    _, w, init = operands.values()
    columns = _explained_columns(name, operands, **attributes)
    if name == _HWCF:
      y = columns @ w.reshape(-1, 6)
    elif name == _FHWC:
      y = columns @ w.reshape(6, -1).T
    elif name == _FCHW:
      y = w.reshape(6, -1) @ columns
    else:
      y = np.einsum("ncmk,kc->nmc", columns.reshape(2, 5, -1, 12), w.reshape(12, 5))
    expected = mlir.execute(mlir.linalg_op(name, operands, **attributes), operands, init)
    assert_same(y.reshape(init.shape), expected)


if __name__ == "__main__":
  absltest.main()
