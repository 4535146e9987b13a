"""Fails when JAX renames a parameter that holds a derivative rule, which `rewrite` would miss."""

from absl.testing import absltest, parameterized
import jax

from im2jax._src.jax_compat import inner
from tests.support.programs import equations
from tests.support.transforms import W, X, conv, with_custom_jvp, with_custom_vjp


def with_optimized_remat(x, w):
  return jax.vjp(with_custom_vjp(conv, optimize_remat=True), x, w)[0]


RULES = {
  "jvp_jaxpr_fun": with_custom_jvp(conv),
  "fwd_jaxpr_thunk": with_custom_vjp(conv),
  "fun_jaxpr_thunk": with_optimized_remat,
}


class InnerTest(parameterized.TestCase):
  @parameterized.parameters(*inner._LAZY_JAXPRS)
  def test_jax_still_has_the_parameter(self, name):
    jaxpr = jax.make_jaxpr(RULES[name])(X, W)
    self.assertIn(name, {key for eqn in equations(jaxpr) for key in eqn.params})


if __name__ == "__main__":
  absltest.main()
