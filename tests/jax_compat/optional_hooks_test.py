"""im2jax works with a JAX that has dropped the hooks that only speed depends on."""

from absl.testing import absltest
import pytest

from tests.support.processes import finish, start_python

pytestmark = pytest.mark.slow

WITHOUT_HOOKS = """
import sys
import jax
from jax.interpreters import partial_eval

for name in ("xla_metadata", "jet", "sparse", "roofline"):
  sys.modules[f"jax.experimental.{name}"] = None
del partial_eval.partial_eval_jaxpr_custom_rules

from tests.support.cases import assert_matches_definition, make_case

case = make_case((7, 6), 3, channels=16, padding=1)
assert_matches_definition(case)
loss = lambda f: jax.jit(jax.grad(jax.checkpoint(lambda x, w: (f(x, w) ** 2).sum())))
assert (loss(case.ours())(*case.operands()) == loss(case.lax())(*case.operands())).all()
print(jax.jit(case.ours()).lower(*case.operands()).as_text())
"""

TOOLS_IMPORTED_LATE = """
import jax, jax.numpy as jnp, im2jax

conv = jax.jit(im2jax.rewrite(lambda x: jnp.convolve(x, jnp.ones(2), "valid")))
x = jnp.arange(4.0)
conv(x)
from jax.experimental import jet, roofline, sparse

print(sparse.sparsify(conv)(sparse.BCOO.fromdense(x)).todense())
print(jet.jet(conv, (x,), ([x],))[1][0], roofline.roofline(conv)(x)[1].unfused_flops > 0)
"""


class OptionalHooksTest(absltest.TestCase):
  def test_results_survive(self):
    program, _ = finish(start_python(WITHOUT_HOOKS))
    self.assertIn("dot_general", program)
    self.assertNotIn("inlineable", program)

  def test_tools_get_their_rules_when_they_are_imported(self):
    self.assertEqual(finish(start_python(TOOLS_IMPORTED_LATE))[0], "[1. 3. 5.]\n[1. 3. 5.] True\n")


if __name__ == "__main__":
  absltest.main()
