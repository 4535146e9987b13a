"""The values of the methods for accelerators, and what their arithmetic must not change."""

from unittest import mock

from absl.testing import absltest, parameterized
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np
import scipy.ndimage

import im2jax
from im2jax import ndimage
from im2jax._src.jax_compat import jaxprs
from im2jax._src.passes.substitution import Substitution
from tests.support.machines import with_a_gpus_methods

_RANDOM = np.random.default_rng(0)
_IMAGE = np.float32(_RANDOM.integers(0, 256, (37, 45)))
_RING = abs(np.hypot(*np.indices((15, 15)) - 7) - 5) < 2


def approximately(fn, *args, sign):
  """`fn(*args)`, with divisions and roots that are off by two units in the last place."""

  def perturbed(eqn, _):
    is_float = eqn.outvars and jaxprs.result_type(eqn).dtype == np.float32
    if eqn.primitive not in (lax.div_p, lax.sqrt_p) or not is_float:
      return eqn

    def compute(*operands):  # Not the same primitive, which would be replaced again.
      wide = [jnp.broadcast_to(v, jaxprs.result_type(eqn).shape) for v in operands]
      exact = np.divide if eqn.primitive is lax.div_p else np.sqrt
      y = jax.pure_callback(exact, wide[0], *wide, vmap_method="broadcast_all")
      return y * np.float32(1 + sign * 2.0**-22)

    return jaxprs.trace_in_place_of(eqn, compute)

  closed = Substitution(perturbed).apply(im2jax.decompose(fn)(*args))
  return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *args)[0]


class MethodsTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.enter_context(with_a_gpus_methods())

  @parameterized.parameters(
    ("median_filter", np.uint8, dict(size=21)),
    ("median_filter", np.float32, dict(footprint=_RING)),
    ("correlate", np.uint8, dict(weights=np.arange(225).reshape(15, 15) + 1, output=np.int32)),
    ("correlate", np.int16, dict(weights=3 * _RING, mode="wrap")),
    ("grey_erosion", np.float32, dict(structure=np.float32(_RING))),
  )
  def test_filters(self, name, dtype, keywords):
    actual, expected = (
      getattr(m, name)(dtype(_IMAGE), **keywords) for m in (ndimage, scipy.ndimage)
    )
    np.testing.assert_array_equal(actual, expected)

  @parameterized.parameters(((300,),), ((170, 180),), ((9, 8, 7),))
  def test_distances(self, shape):
    mask, spacing = np.ones(shape, bool), (1, 0.5, 3)[: len(shape)]
    mask.flat[[1, 5, 30]] = False
    expected = scipy.ndimage.distance_transform_edt(mask, spacing)
    np.testing.assert_allclose(ndimage.distance_transform_edt(mask, spacing), expected, 1e-6)
    indices = ndimage.distance_transform_edt(mask, spacing, False, True)
    steps = np.moveaxis(indices - np.indices(shape), 0, -1) * np.array(spacing)
    np.testing.assert_allclose(np.linalg.norm(steps, axis=-1), expected, 1e-6)
    self.assertFalse(mask[tuple(indices)].any())

  def test_a_medians_derivative_is_that_of_the_pixel_that_it_picks(self):
    x = np.float32(_RANDOM.permutation(400).reshape(20, 20))
    y, tangent = jax.jvp(lambda x: ndimage.median_filter(x, 11), [x], [2 * x])
    np.testing.assert_array_equal(tangent, 2 * y)

  def test_rational_resampling(self):
    x, w = _IMAGE.reshape(5, 1, -1), _IMAGE[:1, None]
    results = (m.conv_general_dilated(x, w, (7,), [(9, 9)], (5,)) for m in (im2jax, lax))
    np.testing.assert_array_equal(*results)

  @parameterized.parameters(
    ("binary_fill_holes", np.random.default_rng(1).random((512, 512)) < 0.41),
    ("binary_fill_holes", np.eye(512, dtype=bool)),
    ("distance_transform_edt", np.arange(200**2).reshape(200, 200) > 0),
  )
  def test_loops_that_wait_for_the_host_take_a_few_dozen_steps(self, name, mask):
    steps, while_loop = [], lax.while_loop

    def counting(goes_on, body, start):
      def counted(state):
        jax.debug.callback(lambda: steps.append(1))
        return body(state)

      return while_loop(goes_on, counted, start)

    function = getattr(ndimage, name)
    with mock.patch.object(lax, "while_loop", counting):
      closed = im2jax.decompose(function)(mask)
    (y,) = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, mask)
    np.testing.assert_allclose(y, getattr(scipy.ndimage, name)(mask), 1e-6)
    jax.effects_barrier()
    self.assertBetween(len(steps), 1, 48)


class ArithmeticTest(parameterized.TestCase):
  @parameterized.product(
    mean=[
      lambda x: im2jax.avg_pool(x, 7),
      lambda x: im2jax.avg_pool(x, 3, padding=1, count_padding=False),
      lambda x: im2jax.adaptive_avg_pool(x, 1),
      lambda x: im2jax.col2im(im2jax.im2col(x, 3), (7, 7), 3, reduce="mean"),
      lambda x: ndimage.uniform_filter(x, (1, 7, 3, 1)),
      lambda x: ndimage.uniform_filter(x, (1, 7, 3, 1), np.int16),
    ],
    sign=[-1, 1],
  )
  def test_the_mean_of_equal_whole_numbers_is_exact(self, mean, sign):
    numbers = np.arange(-100, 300, dtype=np.float32)
    y = approximately(mean, np.broadcast_to(numbers, (1, 7, 7, 400)), sign=sign)
    np.testing.assert_array_equal(y, np.broadcast_to(numbers, y.shape))

  @parameterized.parameters(-1, 1)
  def test_whole_distances_are_exact(self, sign):
    y = approximately(ndimage.distance_transform_edt, np.arange(900).reshape(30, 30) > 0, sign=sign)
    expected = np.hypot(*np.indices((30, 30)))
    np.testing.assert_array_equal(y[expected % 1 == 0], expected[expected % 1 == 0])
    self.assertTrue((y != np.float32(expected))[expected % 1 > 0].all())


class DeviceTest(parameterized.TestCase):
  @parameterized.parameters("arguments", "constants", "default_device")
  def test_cpu_arrays_on_a_gpu_host_get_a_cpus_schedules(self, placed):
    cpu = jax.devices("cpu")[0]
    x, w = np.zeros((1, 16, 16, 4), "float16"), np.ones((3, 3, 1, 4), "float16")
    x[0, 8, 8, 0] = np.nan
    x = jax.device_put(x, cpu) if placed == "arguments" else x
    w = jax.device_put(w, cpu) if placed == "constants" else w

    def layer(w, x):
      return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 4)

    with mock.patch.object(jax, "default_backend", lambda: "gpu"):
      self.assertEqual(im2jax.explain(layer)(np.array(w), np.array(x))[0].schedule, "xla")
      with jax.default_device(cpu if placed == "default_device" else None):
        self.assertNotEqual(im2jax.explain(layer)(w, x)[0].schedule, "xla")
        self.assertEqual(np.isnan(im2jax.freeze(layer, w)(x)).sum(), 9)


if __name__ == "__main__":
  absltest.main()
