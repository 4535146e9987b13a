"""Every candidate of every schedule against the definition: values, gradients, NaNs, sharding."""

import dataclasses
import importlib
import json
import pkgutil
import re

from absl.testing import absltest, parameterized
import jax
import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
import numpy as np
import pytest

from im2jax._src.conv import planning, schedules
from im2jax._src.conv.planning import CATALOG
from im2jax._src.conv.schedules.taps import Taps
from im2jax._src.planning import formats
from tests.support.cases import make_case, random_case
from tests.support.machines import as_on
from tests.support.meshes import COLLECTIVE, collectives, make_mesh, place
from tests.support.problems import (
  assert_schedules_match,
  candidates,
  gradient_cases,
  problem_of,
  run_all,
)
from tests.support.programs import assert_exponential_is_computed_once

_DEPTHWISE = dict(channels=1, features=1)
_WHOLE = 2**30

# name: (case, max_column_bytes). A small limit makes the schedules loop.
CASES = {
  "dense": (make_case((7, 6), (3, 2), channels=5, padding=1, stride=(2, 1)), _WHOLE),
  "grouped": (make_case((7, 5), (3, 2), features=2, groups=2, padding=1, layout="first"), 1500),
  "cropped": (make_case((9, 11), (2, 3), channels=2, padding=[(2, 1), (-1, 3)], stride=2), 200),
  "depthwise": (make_case((7, 6), (3, 2), **_DEPTHWISE, groups=9, padding=1, stride=2), _WHOLE),
  "pointwise": (make_case((5, 4), 1, groups=2), _WHOLE),
  "covered": (make_case((2, 1), (4, 3), groups=2, holes=(2, 1), padding=[1, 2]), _WHOLE),
  "transposed": (make_case((5,), 4, groups=2, holes=3, padding=[(2, 1)]), _WHOLE),
  "rational": (
    make_case((11,), 13, batch=3, channels=2, groups=2, holes=5, stride=3, padding=4),
    3000,
  ),
}
FORWARD_ONLY = {
  "long_window": (make_case((15, 20), (13, 7), **_DEPTHWISE, groups=2, dilation=(1, 2)), _WHOLE),
  "too_many_phases": (make_case((3,), 40, channels=1, holes=31, dilation=2, padding=50), _WHOLE),
  "phases_in_two_axes": (make_case((4, 3), (3, 2), holes=2, padding=[(2, 1), (0, 3)]), _WHOLE),
  "mostly_padding": (make_case((1, 2), (4, 3), padding=[3, (4, 1)]), _WHOLE),
  "crop_that_xla_gets_wrong": (make_case((15, 9), 3, channels=8, padding=[0, (-5, 1)]), _WHOLE),
  "empty": (make_case((5, 4), 3, channels=0), _WHOLE),
}


def kind_of(candidate):
  """Splits count as alike if their parts differ only in settings."""
  parts = getattr(candidate, "parts", None)
  return (
    (candidate.name, getattr(inner := kind_of(parts[0]), "name", inner)) if parts else candidate
  )


def all_candidates(problem, every_split=False):
  """With the planner's choices, whose settings and mixtures of parts may be their own."""
  chosen = (planning.choose(problem, strategy).schedule for strategy in ("im2col", "auto"))
  listed = {c if every_split else kind_of(c): c for c in candidates(problem)}
  return list(dict.fromkeys([*listed.values(), *chosen]))


def rows(cases):
  return [(name, *row) for name, row in cases.items()]


class CandidatesTest(parameterized.TestCase):
  def assert_all_match(self, case, dtype=np.float32, result=None, every_split=False, **keywords):
    problem = problem_of(case, dtype, result, **keywords)
    assert_schedules_match(case, problem, all_candidates(problem, every_split))

  @parameterized.named_parameters(rows(CASES | FORWARD_ONLY))
  def test_values_and_reach_of_nans(self, case, limit):
    self.assert_all_match(case, every_split=True, max_column_bytes=limit)

  @parameterized.product(name=list(CASES), operand=[0, 1])
  @pytest.mark.slow
  def test_gradients(self, name, operand):
    case, limit = CASES[name]
    self.assert_all_match(gradient_cases(case)[operand], max_column_bytes=limit)

  @parameterized.parameters(range(500, 503))
  @pytest.mark.slow
  def test_random_geometry(self, seed):
    self.assert_all_match(random_case(seed), max_column_bytes=(_WHOLE, 2000)[seed % 2])

  @parameterized.product(
    types=[(np.int8, np.int32), (jnp.bfloat16, None), (np.complex64, None), (np.float64, None)],
    groups=[1, 2],
  )
  @pytest.mark.slow
  def test_types(self, types, groups):
    with jax.enable_x64(types[0] == np.float64):
      self.assert_all_match(make_case((9,), 2, channels=2, features=2, groups=groups), *types)

  @as_on(multiplies_bfloat16=True)
  def test_real_bfloat16_products_add_up_in_float32(self):
    case = make_case((9, 8), 3, batch=3, channels=35, features=5, padding=1)
    for part in (case, gradient_cases(case)[1]):
      problem = problem_of(part, jnp.bfloat16)
      chosen = [c for c in candidates(problem) if c.name == "bfloat16"]
      assert_schedules_match(part, problem, chosen)
      text = run_all(problem, chosen).lower(*problem.operand_types).as_text()
      self.assertRegex(text, r"dot_general.*xbf16>, .*xbf16>\) -> .*xf32>")
    wide = problem_of(make_case((28, 28), 3, batch=7, channels=128, features=128), jnp.bfloat16)
    self.assertEqual(planning.choose(wide, "auto").schedule.name, "bfloat16")

  @as_on(multiplies_bfloat16=True)
  def test_bfloat16_kernel_gradients_avoid_the_product_that_xla_widens(self):
    part = gradient_cases(make_case((9, 8), 3, batch=3, channels=35, features=5))[1]
    inner = [c.parts[0] for c in candidates(problem_of(part, jnp.bfloat16)) if c.name == "bfloat16"]
    self.assertEqual({c.transposes for c in inner if c.name == "reduction"}, {True})

  @as_on(multiplies_bfloat16=True)
  def test_bfloat16_products_run_whatever_transposes_their_result(self):
    layer = make_case((8, 8), 1, batch=2, channels=128, features=128)
    for part in (layer, gradient_cases(layer)[1]):
      problem, (x, w) = problem_of(part, jnp.bfloat16, np.float32), part.operands(jnp.bfloat16)
      chosen = [c for c in candidates(problem) if c.name == "bfloat16"]
      run = run_all(problem, chosen)
      results = jax.jit(lambda x, w, run=run: [y.reshape(128, 128).T for y in run(x, w)])(x, w)
      expected = part.expected(np.float32(x), np.float32(w)).reshape(128, 128).T
      for candidate, y in zip(chosen, results, strict=True):
        np.testing.assert_array_equal(y, expected, str(candidate))

  @parameterized.parameters(1, 4)
  @as_on(multiplies_bfloat16=True)
  def test_bfloat16_products_run_with_both_operands_transposed(self, devices):
    layer = make_case((16,), 1, batch=1, channels=64, features=128, layout="first")
    for part in (layer, *gradient_cases(layer)):
      problem = problem_of(part, jnp.bfloat16, devices=devices)
      assert_schedules_match(
        part, problem, [c for c in candidates(problem) if c.name == "bfloat16"]
      )

  @parameterized.parameters(None, 200, 40, 8)
  @pytest.mark.slow
  def test_few_rows_read_and_write_an_oihw_kernel_in_place(self, tile_bytes):
    case = make_case((3, 2), (3, 2), batch=1, channels=5, features=7, padding=1, layout="first")
    orders = set()
    for part in (case, *gradient_cases(case)):
      problem = problem_of(part)
      tiled = [c for c in candidates(problem) if c.name in ("tiles", "reduction")]
      chosen = [dataclasses.replace(c, tile_bytes=tile_bytes) for c in tiled if not c.by_lines]
      assert_schedules_match(part, problem, chosen)
      orders |= {c.kernel_order if c.name == "tiles" else c.order for c in chosen}
    self.assertContainsSubset({"gfc*", "gc*f", "gf*c", "gfn*"}, orders)

  @parameterized.parameters(*(name for name in CASES if name != "pointwise"))
  @pytest.mark.slow
  def test_a_costly_input_is_computed_once(self, name):
    problem = problem_of(CASES[name][0])
    problem = dataclasses.replace(problem, in_network=True, has_costly_input=True)
    # MLIR's form stays literal.
    for schedule in {c.name: c for c in candidates(problem) if c.name != "full"}.values():
      run = jax.jit(lambda x, w, s=schedule: s.run(problem, jnp.exp(x), w))
      assert_exponential_is_computed_once(run.lower(*problem.operand_types), schedule)

  def test_taps_are_written_out_only_if_they_are_known_and_few(self):
    (window,) = jax.export.symbolic_shape("k", constraints=["k >= 2", "k <= 9"])
    for case in (make_case((9,), 3, channels=81), make_case((9,), (window,))):
      self.assertFalse(Taps().supports(problem_of(case)))

  def test_half_precision_adds_up_in_float32(self):
    case = make_case((2, 64), (2, 64), batch=1, channels=32, features=2)
    problem = problem_of(case, np.float16)
    chosen = all_candidates(problem)
    results = run_all(problem, chosen)(*(np.ones(shape, np.float16) for shape in case.shapes))
    for candidate, y in zip(chosen, results, strict=True):
      np.testing.assert_array_equal(y, 4096, str(candidate))

  def test_a_small_imaginary_part_survives(self):
    problem = problem_of(make_case((1,), 1, batch=1, **_DEPTHWISE), np.complex64)
    chosen = [c for c in all_candidates(problem) if c.name != "xla"]  # lax's own loses it.
    x = np.full((1, 1, 1), 1 + 1e-8j, np.complex64)
    for candidate, y in zip(chosen, run_all(problem, chosen)(x, np.ones_like(x)), strict=True):
      np.testing.assert_array_equal(y, x, str(candidate))

  @parameterized.named_parameters(rows(CASES))
  @pytest.mark.slow
  def test_a_sharded_batch_costs_only_the_kernels_all_reduce(self, case, limit):
    case = case.with_batch(8)
    for part, is_kernel_gradient in ((case, False), (gradient_cases(case)[1], True)):
      problem = problem_of(part, devices=4, max_column_bytes=4 * limit)
      chosen, (x, w) = all_candidates(problem), part.operands()
      batch = P("data")  # First in all these layouts.
      operands = place(
        make_mesh(AxisType.Auto), (x, w), (batch, batch if is_kernel_gradient else P())
      )
      compiled = run_all(problem, chosen).lower(*operands).compile()
      for candidate, y in zip(chosen, compiled(*operands), strict=True):
        np.testing.assert_array_equal(y, part.expected(x, w), str(candidate))
      kinds = {kind for kind, _ in collectives(compiled)}
      self.assertEqual(kinds, {"all-reduce"} if is_kernel_gradient else set())
      self.assertNotRegex(compiled.as_text().split("\nENTRY ")[0], COLLECTIVE)

  def test_the_cases_reach_every_schedule(self):
    modules = (
      importlib.import_module(f"{schedules.__name__}.{module.name}")
      for module in pkgutil.iter_modules(schedules.__path__)
    )
    defined = {
      v for m in modules for v in vars(m).values() if hasattr(v, "supports") and hasattr(v, "name")
    }
    problems = [problem_of(case) for case, _ in (CASES | FORWARD_ONLY).values()]
    problems.append(problem_of(CASES["dense"][0], np.complex64))
    problems.append(problem_of(gradient_cases(make_case((9,), 2))[1]))
    # These round, and so have tests of their own.
    for part in (CASES["grouped"][0], gradient_cases(CASES["grouped"][0])[1]):
      problems.append(problem_of(part, fast_math=True))
    problems.append(
      dataclasses.replace(problem_of(CASES["dense"][0], jnp.bfloat16), onednn=("float32",))
    )
    with as_on(multiplies_bfloat16=True):
      self.assertEqual({type(c) for problem in problems for c in candidates(problem)}, defined)

  def test_candidates_are_plain_data(self):
    case, _ = CASES["transposed"]
    listed, again = (list(candidates(problem_of(case))) for _ in range(2))
    self.assertEqual(listed, again)
    stored = [c for c in listed if not re.search("Full|AxisGathers", repr(c))]
    written = json.loads(json.dumps([formats.written_schedule(CATALOG.kinds, c) for c in stored]))
    self.assertEqual([formats.read_schedule(CATALOG.kinds, data) for data in written], stored)
    self.assertIn({"name": "phases", "parts": [{"name": "taps"}] * 2}, written)
    for kind, settings in CATALOG.kinds.values():
      self.assertLen(dataclasses.fields(kind), len(settings))
    self.assertIn("Phases(parts=(Tiles(", str(listed))


if __name__ == "__main__":
  absltest.main()
