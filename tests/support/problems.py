"""The problems that a convolution and its gradients give to the schedules."""

import jax

from im2jax._src.convolution.operation import Convolution
from im2jax._src.options import Options
from im2jax._src.target import Target
from tests.support.cases import Case


def problem_of(case, dtype="float32", result=None, platform="cpu", devices=1, **options):
  operands = [jax.ShapeDtypeStruct(shape, dtype) for shape in case.shapes]
  params = dict(case.arguments, precision=None, preferred_element_type=result)
  return Convolution.of(operands, params).problem(Options(**options), Target(platform, devices))


def gradient_cases(case):
  """The convolutions that lax's rules emit for the input's gradient and for the kernel's."""

  def gradient(i):
    def pull_back(*operands):
      y, pullback = jax.vjp(lambda v: case.lax()(*operands[:i], v, *operands[i + 1 :]), operands[i])
      return pullback(y)

    eqns = jax.make_jaxpr(pull_back)(
      *(jax.ShapeDtypeStruct(s, "float32") for s in case.shapes)
    ).eqns
    eqn = [e for e in eqns if e.primitive is jax.lax.conv_general_dilated_p][-1]
    return Case(*(v.aval.shape for v in eqn.invars), {k: eqn.params[k] for k in case.arguments})

  return gradient(0), gradient(1)
