"""Compares a converted module with the module."""

import copy

import jax
import jax.numpy as jnp
import numpy as np

import im2jax
from tests.support.conformance import require


def numpy_of(tensor):
  tensor = tensor.detach()
  name = str(tensor.dtype).removeprefix("torch.")
  array = (tensor.float() if name == "bfloat16" else tensor).numpy()
  return array.astype(jax.dtypes.canonicalize_dtype(jnp.dtype(name)))


def tensors_in(result):
  """In JAX's order, which sorts a plain dict."""
  if isinstance(result, dict):
    result = [result[key] for key in (sorted(result) if type(result) is dict else result)]
  if isinstance(result, tuple | list):
    return [tensor for item in result for tensor in tensors_in(item)]
  return [] if result is None else [result]


def error_of(actual, expected):
  """The norm of the difference over that of `expected`, for lists of arrays."""
  a, e = (np.concatenate([np.ravel(v).astype(float) for v in each]) for each in (actual, expected))
  return np.linalg.norm(a - e) / np.linalg.norm(e)


def _results(model, inputs, has_gradient):
  torch = require("torch")
  results, parameters = tensors_in(model(*inputs)), dict(model.named_parameters())
  floats = [y for y in results if y.requires_grad]
  # Fixed cotangents, with which no norm's gradient cancels.
  loss = sum((y * torch.arange(y.numel()).cos().view(y.shape)).sum() for y in floats)
  trained = {name: p for name, p in parameters.items() if p.requires_grad and has_gradient}
  gradients = trained and torch.autograd.grad(loss, [*trained.values()], materialize_grads=True)
  return [*map(numpy_of, results)], dict(zip(trained, map(numpy_of, gradients), strict=True))


def assert_converts(model, *inputs, dtype="float32", has_gradient=True):
  """Shapes, types, values and gradients. In bfloat16, we may be twice as far off as PyTorch."""
  torch = require("torch")
  expected, gradients = _results(model, inputs, has_gradient)
  typed, bounds = expected, [1e-4, 1e-2]  # A rounding at a ReLU's kink changes a whole derivative.
  if dtype == "bfloat16":
    copies = {
      id(v): v.detach() for m in model.modules() for v in vars(m).values() if torch.is_tensor(v)
    }
    model = copy.deepcopy(model, copies).bfloat16()
    inputs = [x.bfloat16() if x.is_floating_point() else x for x in inputs]
    typed, narrow = _results(model, inputs, has_gradient)
    bounds = [2 * error_of(typed, expected) + 2**-8]
    bounds.append(has_gradient and 2 * error_of(narrow.values(), gradients.values()) + 2**-8)
  apply, weights = im2jax.from_torch(model)

  def loss(trained, weights, *arrays):
    results = jax.tree.leaves(im2jax.rewrite(apply)(weights | trained, *arrays))
    floats = [y for y in results if jnp.issubdtype(y.dtype, jnp.floating)]
    return sum((y * jnp.cos(jnp.arange(y.size)).reshape(y.shape)).sum() for y in floats), results

  trained = {name: weights[name] for name in gradients}
  actual_gradients, actual = jax.jit(jax.grad(loss, has_aux=True))(
    trained, weights, *map(numpy_of, inputs)
  )
  np.testing.assert_equal(*([(y.shape, y.dtype) for y in each] for each in (actual, typed)))
  np.testing.assert_array_less(error_of(actual, expected), bounds[0], "values")
  if has_gradient:
    found = [actual_gradients[name] for name in gradients]
    np.testing.assert_array_less(error_of(found, gradients.values()), bounds[1], "gradients")
