"""The problems that a convolution and its gradients give to the schedules."""

import jax
import numpy as np

from im2jax._src.conv import planning
from im2jax._src.conv.primitives import Convolution
from im2jax._src.conv.schedules.axis_gathers import AxisGathers
from im2jax._src.conv.schedules.full import Full
from im2jax._src.conv.schedules.schedule import Zeros, uses
from im2jax._src.conv.schedules.xla import Xla
from im2jax._src.family import Context
from im2jax._src.options import Options
from im2jax._src.target import Target
from tests.support.cases import Case, make_case

# name: (case, type). Each has a stride, holes or a type that makes some copy larger than the data.
MEMORY_CASES = {
  "filter_bank": (make_case((20000,), 1024, batch=16, channels=1, features=64, stride=16), "f"),
  "holes": (make_case((40, 40), 3, batch=8, channels=64, features=2, holes=4, padding=2), "f"),
  "resampling": (make_case((4000,), 9, batch=8, channels=4, holes=16, stride=15, padding=2), "f"),
  "skipped_rows": (make_case((200, 200), (1, 9), channels=2, features=32, stride=(16, 1)), "f"),
  "bfloat16": (
    make_case((56, 56), 2, batch=16, channels=8, features=8, layout="first"),
    "bfloat16",
  ),
  "complex": (make_case((56, 56), 2, batch=8, groups=2, padding=1), "complex64"),
}


def problem_of(case, dtype="float32", result=None, platform="cpu", devices=1, **options):
  operands = [jax.ShapeDtypeStruct(shape, dtype) for shape in case.shapes]
  params = dict(case.arguments, precision=None, preferred_element_type=result)
  return Convolution.of(operands, params).problem(
    Options(**options), Context(), Target(platform, devices)
  )


def candidates(problem, splits=planning.SPLITTING):
  """Every legal schedule, also those that are never ranked. A split's parts are all alike."""
  if problem.is_empty:
    return [Zeros()]
  listed = [*planning.unsplit_candidates(problem), Full(), AxisGathers()]
  for i, split in enumerate(splits):
    if parts := split.subproblems(problem):
      largest = max(parts, key=lambda part: part.geometry.taps)
      listed += [split((c,) * len(parts)) for c in candidates(largest, splits[i + 1 :])]
  return [c for c in dict.fromkeys(listed) if c.supports(problem)]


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


def run_all(problem, chosen):
  return jax.jit(
    lambda x, w: [c.run(problem, x, w).astype(problem.numerics.result) for c in chosen]
  )


def one_of_each_kind(problem):
  """Our candidates, but for those that differ from another only in the size of their tiles."""

  def kind(c):
    parts = getattr(c, "parts", None)
    return c.name, kind(parts[0]) if parts else getattr(c, "order", getattr(c, "by_lines", None))

  return list({kind(c): c for c in candidates(problem) if not uses(c, Xla)}.values())


def assert_memory_is_bounded(problem):
  operands = problem.operand_types
  for candidate in one_of_each_kind(problem):
    memory = run_all(problem, [candidate]).lower(*operands).compile().memory_analysis()
    workspace = candidate.workspace(problem)
    assert workspace <= problem.max_column_bytes, candidate
    share = (memory.temp_size_in_bytes - workspace) / problem.data_bytes
    assert share <= 3, f"{candidate} needs its workspace and {share:.1f} times the data"


def assert_schedules_match(case, problem, chosen):
  """Against the definition, also in where NaNs and infinities go."""
  dtype = problem.numerics.operand
  x, w = case.operands(dtype)
  run, inputs = run_all(problem, chosen), [x]
  if dtype not in (np.int8, np.int32, np.bool_) and x.size:
    inputs.append(x.copy())
    inputs[1].flat[[0, -1]] = np.nan  # Clipped indices land on the ends.
    inputs[1].flat[x.size // 2] = np.nan if dtype == np.complex64 else np.inf
  for x in inputs:
    with np.errstate(invalid="ignore"):
      expected = case.expected(x, w).astype(problem.numerics.result)
    for candidate, y in zip(chosen, run(x, w), strict=True):
      assert y.dtype == expected.dtype, candidate
      wide = (np.asarray(v).astype(np.complex128) for v in (y, expected))
      np.testing.assert_array_equal(*wide, f"{candidate} on {case}", strict=True)
      assert candidate.workspace(problem) <= problem.max_column_bytes, candidate
