"""`enable`, `disable` and `enabled` reach any program, and nothing that has its own options."""

import concurrent.futures
import logging
import tempfile
import threading
import warnings

from absl.testing import absltest, parameterized
import chex
import jax
from jax.sharding import AxisType
import numpy as np
import pytest

import im2jax
from tests.support import hiding
from tests.support.cases import make_case
from tests.support.machines import as_on
from tests.support.meshes import BATCH, DATA_PARALLEL, collectives, make_mesh, place
from tests.support.processes import finish, start_python
from tests.support.stores import empty_store
from tests.support.transforms import W, X, conv, grad, pair, scan, with_custom_vjp
from tests.support.variants import VARIANTS

# On two cores, `"auto"` leaves this one to XLA.
DENSE = make_case((28, 28), 3, batch=4, channels=32, features=32, padding=1)
SCALAR = make_case((1,), 1, batch=1, channels=1, features=1)

CACHED = """
import contextlib, sys, jax, im2jax
from tests.support.transforms import W, X, conv
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
for block in (contextlib.nullcontext(), im2jax.enabled(strategy="im2col")):
  events.clear()
  with block:
    text = jax.jit(conv).lower(X, W).compile().as_text()
  print(" convolution(" in text, "/jax/compilation_cache/cache_hits" in events)
"""


def count(fn, *args):
  """How many of XLA's convolutions a function compiles to."""
  return jax.jit(fn).lower(*(args or (X, W))).as_text().count("stablehlo.convolution")


def runs_ours(fn):
  """Tells by the numbers, since a call that is already compiled shows no program."""
  x = np.full((1, 1, 1), 1 + 1e-8j, np.complex64)  # lax's product loses the imaginary part.
  return bool(fn(x, np.ones_like(x)).imag != 0)


class SwitchTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.addCleanup(im2jax.disable)

  @parameterized.named_parameters(("jitted", jax.jit), ("eager", lambda f: f))
  def test_compiled_functions_follow_it_both_ways(self, compile):
    fn = compile(SCALAR.lax())
    for _ in range(2):
      self.assertFalse(runs_ours(fn))
      im2jax.enable()
      self.assertTrue(runs_ours(fn))
      im2jax.disable()
      with im2jax.enabled():
        self.assertTrue(runs_ours(fn))

  def test_entering_again_compiles_nothing(self):
    fn = jax.jit(conv)
    with im2jax.enabled():
      fn(X, W)
    with im2jax.enabled(), jax.log_compiles(), self.assertNoLogs("jax", logging.WARNING):
      fn(X, W)

  @parameterized.product(name=["dense", "depthwise", "transposed"], strategy=["auto", "full"])
  def test_gives_the_program_of_rewrite(self, name, strategy):
    variant = VARIANTS[name]
    fn, operands = variant.with_gradients(variant.lax), variant.operands()

    def operations(fn):
      text = jax.jit(fn).lower(*operands).as_text()
      return sorted(word for word in text.split() if word.lstrip('"').startswith("stablehlo."))

    expected, results = operations(im2jax.rewrite(fn, strategy=strategy)), jax.jit(fn)(*operands)
    with im2jax.enabled(strategy=strategy):
      self.assertEqual(operations(fn), expected)
      chex.assert_trees_all_equal(jax.jit(fn)(*operands), results, strict=True)

  @parameterized.named_parameters(
    ("custom_vmap", lambda: lambda x, w: jax.vmap(hiding.custom_vmap(conv))(pair(x), pair(w))),
    ("linear_call", lambda: jax.grad(lambda x, w: hiding.linear_call(conv)(x, w).sum())),
    ("hijax", lambda: grad(scan(with_custom_vjp(conv)))),
  )
  def test_reaches_what_rewrite_cannot(self, make):
    with hiding.flag_on("jax_custom_vjp3"):
      fn = make()
      expected = jax.jit(fn)(X, W)
      self.assertGreater(count(fn), 0)
      with im2jax.enabled(strategy="im2col"):
        self.assertEqual(count(fn), 0)
        chex.assert_trees_all_equal(jax.jit(fn)(X, W), expected)

  def test_leaves_pallas_kernels_alone(self):
    def fn(x, w):
      return conv(hiding.pallas_kernel(conv)(conv(x, w), w), w)

    expected = jax.jit(fn)(X, W)
    with im2jax.enabled(strategy="im2col"):
      self.assertEqual(count(fn), 1)
      np.testing.assert_array_equal(jax.jit(fn)(X, W), expected)

  @parameterized.parameters(False, True)
  @as_on(cores=2)
  def test_direct_calls_and_rewritten_functions_keep_their_options(self, reverse):
    fns = [DENSE.lax(), im2jax.rewrite(DENSE.lax()), DENSE.ours(strategy="auto")]

    def together(x, w):
      return [fn(x, w) for fn in (fns[::-1] if reverse else fns)]

    operands = DENSE.operands()
    self.assertEqual(count(together, *operands), 3)
    with im2jax.enabled(strategy="im2col"):
      self.assertEqual(count(together, *operands), 2)
    with im2jax.enabled():
      self.assertEqual(count(DENSE.ours(), *operands), 0)

  def test_tuning_times_xlas_own_convolution(self):
    case = make_case((48, 48), 3, batch=4, groups=32, channels=1, features=1)
    im2jax.enable(strategy="tuned")
    with empty_store() as folder:
      x, w = case.operands()
      np.testing.assert_array_equal(jax.jit(case.lax())(x, w), case.expected(x, w))
      self.assertLen(list(folder.rglob("*.json")), 1)

  def test_blocks_nest_and_survive_exceptions(self):
    with im2jax.enabled(strategy="im2col"):
      with self.assertRaises(KeyError), im2jax.enabled():
        self.assertEqual(count(DENSE.lax(), *DENSE.operands()), 1)
        raise KeyError
      im2jax.disable()
      self.assertEqual(count(DENSE.lax(), *DENSE.operands()), 0)
    self.assertEqual(count(conv), 1)

  def test_enable_is_for_all_threads_and_a_block_for_its_own(self):
    fn, together = jax.jit(SCALAR.lax()), threading.Barrier(2, timeout=60)

    def look():
      together.wait()
      seen = runs_ours(fn)
      together.wait()
      return seen

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
      looks = [threads.submit(look), threads.submit(im2jax.enabled()(look))]
      self.assertEqual([future.result() for future in looks], [False, True])
      im2jax.enable()
      self.assertTrue(threads.submit(runs_ours, fn).result())

  @parameterized.product(axis_type=[AxisType.Auto, AxisType.Explicit], mapped=[False, True])
  def test_a_sharded_batch_costs_only_the_kernels_all_reduce(self, axis_type, mapped):
    variant = VARIANTS["depthwise"]
    expected = jax.jit(variant.with_gradients(variant.lax))(*variant.operands())
    with jax.set_mesh(mesh := make_mesh(axis_type)), im2jax.enabled():
      fn = variant.lax
      if mapped:
        fn = jax.shard_map(fn, in_specs=DATA_PARALLEL, out_specs=BATCH)
      operands = place(mesh, variant.operands())
      compiled = jax.jit(variant.with_gradients(fn)).lower(*operands).compile()
      results = jax.device_get(compiled(*operands))
    chex.assert_trees_all_equal(results, expected)
    self.assertEqual(collectives(compiled), [("all-reduce", operands[1].size)])

  @pytest.mark.slow
  def test_the_persistent_cache_tells_on_from_off_and_hits(self):
    with tempfile.TemporaryDirectory() as folder:
      settings = dict(
        JAX_COMPILATION_CACHE_DIR=folder, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0"
      )
      first, second = (finish(start_python(CACHED, **settings))[0] for _ in range(2))
    self.assertEqual((first, second), ("True False\nFalse False\n", "True True\nFalse True\n"))

  def test_moving_it_during_another_threads_trace_leaves_nothing_behind(self):
    tracing, moved = threading.Event(), threading.Event()

    @jax.jit
    def fn(x, w):
      tracing.set()
      moved.wait(60)
      return SCALAR.lax()(x, w)

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
      first_call = thread.submit(runs_ours, fn)
      tracing.wait(60)
      im2jax.enable()
      moved.set()
      first_call.result()
    im2jax.disable()
    self.assertFalse(runs_ours(fn))

  def test_moving_it_back_compiles_nothing(self):
    fn = jax.jit(conv)
    fn(X, W)
    im2jax.enable()
    im2jax.disable()
    with jax.log_compiles(), self.assertNoLogs("jax", logging.WARNING):
      fn(X, W)

  @parameterized.parameters(
    jax.jit, grad, scan, lambda f: jax.jit(jax.vmap(f, (None, None), axis_size=1))
  )
  def test_a_block_that_ends_before_the_compiling_warns(self, transform):
    with self.assertWarnsRegex(UserWarning, "use im2jax.rewrite"):
      transform(im2jax.enabled()(conv))(X, W)
    with warnings.catch_warnings(action="error"), im2jax.enabled():
      transform(im2jax.enabled()(conv))(X, W)

  def test_bad_options_leave_it_off(self):
    with self.assertRaisesRegex(TypeError, "enable: .*where"):
      im2jax.enable(where=bool)
    self.assertFalse(runs_ours(SCALAR.lax()))


if __name__ == "__main__":
  absltest.main()
