"""The functions that are SciPy's own, so that a script ports by its import."""

from absl.testing import absltest
import jax
import jax.numpy as jnp
import numpy as np
import scipy.ndimage

from im2jax import ndimage

MASK = np.array([[1, 1, 0, 0], [0, 0, 0, 1], [1, 0, 1, 1]], bool)


class HostTest(absltest.TestCase):
  def test_it_has_each_of_scipys_names(self):
    scope = {}
    exec("from im2jax.ndimage import *", scope)
    self.assertCountEqual(scope.keys() - {"__builtins__"}, {*scipy.ndimage.__all__})
    self.assertIn("label", dir(ndimage))
    self.assertFalse(hasattr(ndimage, "labels"))

  def test_a_script_gives_scipys_results(self):
    def script(m, image):
      labels, count = m.label(m.binary_dilation(image, [[1]]))
      index = range(1, count + 1)
      return labels, m.find_objects(labels), m.center_of_mass(image, labels=labels, index=index)

    np.testing.assert_equal(script(ndimage, jnp.asarray(MASK)), script(scipy.ndimage, MASK))
    ndimage.label(jnp.asarray(MASK), output=(labels := np.zeros(MASK.shape, int)))
    self.assertEqual(labels.max(), 3)

  def test_under_a_trace_it_points_to_the_callback(self):
    for fn in (ndimage.label, lambda x: ndimage.sum(MASK, MASK, index=[x[0, 0]])):
      self.assertRaisesRegex(TypeError, r"ndimage.\w+: .*jax.pure_callback", jax.jit(fn), MASK)


if __name__ == "__main__":
  absltest.main()
