"""Each rule of `from_torch`, on the sample inputs with which PyTorch tests that operation."""

import functools
import os
import random

from absl.testing import absltest, parameterized
import jax
import numpy as np

import im2jax
from tests.support.conformance import require
from tests.support.torch_checks import numpy_of, tensors_in

# `make torch` takes up to 400 float32 samples, and some of each other type. CI takes a few.
_IS_WHOLE = "ALL_OF_TORCH" in os.environ

_FUNCTIONAL = """
  adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
  adaptive_max_pool2d adaptive_max_pool3d avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d
  max_pool3d max_unpool2d max_unpool3d conv1d conv2d conv3d conv_transpose1d conv_transpose2d
  conv_transpose3d batch_norm group_norm instance_norm layer_norm local_response_norm rms_norm
  normalize elu selu celu gelu glu hardsigmoid hardswish hardtanh leaky_relu mish prelu relu relu6
  silu softplus embedding grid_sample interpolate linear pad pixel_shuffle pixel_unshuffle unfold
  scaled_dot_product_attention
"""
_PLAIN = """
  abs acos acosh add addmm all amax amin any arange argmax argmin asin asinh atan atan2 atanh
  bitwise_and bitwise_not bitwise_or bitwise_xor bmm cat ceil clamp clone constant_pad_nd cos cosh
  cumsum diagonal div einsum eq erf erfc exp exp2 expand expm1 flip floor fmod full full_like
  gather ge gt index_put index_select isinf isnan le linalg.vector_norm log log10 log1p log2
  log_softmax logical_and logical_not logical_or logical_xor lt masked_fill matmul max maximum
  mean min minimum mm mul ne neg permute pow prod reciprocal remainder repeat roll round rsqrt
  scalar_tensor scatter scatter_add select select_scatter sigmoid sign sin sinh slice_scatter
  softmax sort split_with_sizes sqrt squeeze stack std sub sum tan tanh to topk tril triu trunc
  unfold unsqueeze var view where __getitem__
"""
_NAMES = (*_PLAIN.split(), *(f"nn.functional.{name}" for name in _FUNCTIONAL.split()))
# What the docs say that `from_torch` refuses.
_REFUSED = (
  "training|rand|dropout|changes|antialias|scale_grad|with reduce|a mask as|depend on|renorm"
)


@functools.cache
def _operations():
  return require("torch.testing._internal.common_methods_invocations").op_db


def _check(operation, samples):
  """Converts all the samples as one module, or if that is refused, each half."""
  torch, pytree = require("torch"), require("torch.utils._pytree")
  leaves, tree = pytree.tree_flatten([(s.input, s.args, s.kwargs) for s in samples])

  class Calls(torch.nn.Module):
    def forward(self, *tensors):
      unused = iter(tensors)
      calls = pytree.tree_unflatten(
        [next(unused) if torch.is_tensor(v) else v for v in leaves], tree
      )
      return [operation.op(x, *args, **kwargs) for x, args, kwargs in calls]

  tensors = [leaf.detach().clone() for leaf in leaves if torch.is_tensor(leaf)]
  apply, weights = im2jax.from_torch(Calls().eval())
  try:
    actual = apply(weights, *map(numpy_of, tensors))
  except (NotImplementedError, ValueError) as error:
    if len(samples) > 1:
      return sum(_check(operation, half) for half in (samples[::2], samples[1::2]))
    absltest.TestCase().assertRegex(str(error), f"(?s)^from_torch.*({_REFUSED})")
    return 0
  # In bfloat16 PyTorch may round after each step, so there float32 gives the values.
  exact = Calls()(*(t.float() if t.dtype == torch.bfloat16 else t for t in tensors))
  for sample, ours, *theirs in zip(samples, actual, Calls()(*tensors), exact, strict=True):
    theirs = (map(numpy_of, tensors_in(result)) for result in theirs)
    for a, typed, e in zip(jax.tree.leaves(ours), *theirs, strict=True):
      np.testing.assert_equal((a.shape, a.dtype), (typed.shape, typed.dtype), sample.summary())
      rounding = {"bfloat16": 2**-6, "float16": 2**-9, "float32": 2e-5}.get(a.dtype.name, 0)
      a, e = (np.asarray(v).astype(complex if e.dtype.kind == "c" else float) for v in (a, e))
      scale = np.median(abs(e[np.isfinite(e)])) if np.isfinite(e).any() else 0
      np.testing.assert_allclose(a, e, rounding, rounding * max(scale, 1), err_msg=sample.summary())
  return len(samples)


class RulesTest(parameterized.TestCase):
  @parameterized.named_parameters((f" {name}", name) for name in _NAMES)
  def test(self, name):
    torch, checked = require("torch"), 0
    for operation in (op for op in _operations() if op.name == name):
      # The order of ties in `topk` is not defined.
      for dtype in (torch.float32, torch.int64, torch.bfloat16)[: 1 if name == "topk" else 3]:
        if dtype in operation.supported_dtypes("cpu") and (_IS_WHOLE or not checked):
          samples = [*operation.sample_inputs("cpu", dtype)]
          random.Random(0).shuffle(samples)
          count = 400 if _IS_WHOLE and dtype == torch.float32 else 6
          checked += _check(operation, samples[:count]) or _check(operation, samples[count:][:6])
    self.assertGreater(checked, 0)


if __name__ == "__main__":
  absltest.main()
