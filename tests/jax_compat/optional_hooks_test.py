"""im2jax works with a JAX that has dropped the hooks that only speed depends on."""

from absl.testing import absltest

from tests.support.processes import finish, start_python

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


class OptionalHooksTest(absltest.TestCase):
  def test_results_survive(self):
    program, _ = finish(start_python(WITHOUT_HOOKS))
    self.assertIn("dot_general", program)
    self.assertNotIn("inlineable", program)


if __name__ == "__main__":
  absltest.main()
