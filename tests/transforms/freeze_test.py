"""`freeze`: the same results, with the work on the constants done once."""

import concurrent.futures
import contextlib
import copy
import dataclasses
import functools
import pickle
import re
import types
from unittest import mock

from absl.testing import absltest, parameterized
import cloudpickle
import equinox as eqx
import jax
from jax import lax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec
import numpy as np

import im2jax
from im2jax._src.jax_compat import jaxprs
from tests.support.cases import make_case, random_case
from tests.support.machines import as_on
from tests.support.meshes import devices, make_mesh, place
from tests.support.programs import frozen_program

CASE = make_case((12, 12), 3, batch=4, channels=24, features=16, padding=1, layout="first")
WIDE = make_case((28, 28), 3, batch=1, channels=128, features=128, padding=1, layout="first")


def model(params, x):
  kernel = jax.jit(lambda w, x: (jnp.flip(w, 2) * 2, x + 1))
  w, x = kernel(params["w"], x)
  return {"y": jax.nn.relu(CASE.lax()(x, w) + jnp.cumsum(params["b"])[:, None, None]), "kind": "y"}


def plain(params, x):
  return model(params, x)["y"]


def operands():
  x, w = CASE.operands()
  return {"w": w, "b": np.arange(16, dtype=np.float32)}, x


def lowered(serve, *args):
  return frozen_program(serve, *args).as_text()


class FreezeTest(parameterized.TestCase):
  @parameterized.parameters(range(800, 812))
  def test_random_geometry(self, seed):
    case, strategy = random_case(seed), ("auto", "im2col", "full")[seed % 3]
    x, w = case.operands()
    serve = im2jax.freeze(lambda w, x: case.lax()(x, w), w, strategy=strategy)
    np.testing.assert_array_equal(serve(x), case.expected(x, w))

  @parameterized.parameters(jnp.bfloat16, np.int8)
  def test_narrow_types(self, dtype):
    x, w = CASE.operands(dtype)
    zero = dict(x_zero_point=3) if dtype == np.int8 else {}
    conv = functools.partial(im2jax.conv, layout="NCHW", padding=1, **zero)
    np.testing.assert_array_equal(im2jax.freeze(lambda x: conv(x, w))(x), conv(x, w), strict=True)

  def test_work_on_the_constants_is_left_out_and_they_stay_arguments(self):
    params, x = operands()
    serve = im2jax.freeze(model, params)
    self.assertEqual(serve(x)["kind"], "y")
    np.testing.assert_array_equal(serve(x)["y"], plain(params, x))
    self.assertNotRegex(lowered(serve, x), r'stablehlo.reverse|reduce_window|16x24x3x3|dense<"0x')
    self.assertRegex(jax.jit(plain).lower(params, x).as_text(), "stablehlo.reverse")

  @as_on(instructions=())  # With AVX-512, tiles are estimated to be faster.
  def test_a_kernel_is_at_winograds_points_beforehand_and_explain_counts_it(self):
    x, w = WIDE.operands()
    serve = im2jax.freeze(lambda w, x: WIDE.lax()(x, w), w, strategy="im2col", fast_math=True)
    report = im2jax.explain(serve)(jax.ShapeDtypeStruct(x.shape, x.dtype))
    self.assertEqual(report[0].schedule, "winograd")
    self.assertEmpty(serve._prepared)
    np.testing.assert_allclose(serve(x), WIDE.expected(x, w), atol=0.01)
    self.assertNotRegex(lowered(serve, x), "128x128x3x3|3x3x128x128")
    stated = int(re.search(r"constants: ([\d,]+) bytes", str(report))[1].replace(",", ""))
    self.assertEqual(stated, sum(array.nbytes for array in serve._prepared.values()))
    self.assertGreater(stated, w.nbytes)

  def test_each_shape_is_traced_once_and_shapes_share_a_kernel(self):
    (x, w), calls = CASE.operands(), []
    serve = im2jax.freeze(
      lambda w, x: calls.append(x.shape) or CASE.lax()(x, 2 * w), w, strategy="full"
    )
    for images in (x, x[:2], x, x[:2]):
      np.testing.assert_array_equal(serve(images), CASE.lax()(images, 2 * w))
    self.assertLen(calls, 2)
    self.assertLen([array for array in serve._prepared.values() if array.size == w.size], 1)

  def test_constants_that_only_look_alike_are_not_shared(self):
    serve = im2jax.freeze(lambda w, x: (x / (w * 0.0), x / (w * -0.0)), jnp.ones(2))
    np.testing.assert_array_equal(serve(jnp.ones(2)), [[np.inf] * 2, [-np.inf] * 2])

  def test_it_holds_the_values_that_it_was_given(self):
    params, x = operands()
    expected, params["b"] = plain(params, x), jnp.asarray(params["b"])
    serve = im2jax.freeze(plain, params)
    params["w"][:] = 0
    params["b"].delete()
    np.testing.assert_array_equal(serve(x), expected)

  def test_transformations(self):
    params, x = operands()
    serve, theirs = im2jax.freeze(plain, params), functools.partial(plain, params)
    mesh = jax.make_mesh((2,), ("n",), devices=devices(2))
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 24, 12, 12"), x.dtype)
    for transform in (
      lambda f: jax.jit(f)(x),
      lambda f: jax.jit(lambda: f(x))(),
      lambda f: jax.vmap(f)(x.reshape(2, 2, *x.shape[1:])),
      lambda f: jax.grad(lambda x: (f(x) * 2).sum())(x),
      lambda f: jax.jvp(f, (x,), (x,))[1],
      lambda f: jax.export.export(jax.jit(f))(x).call(x),
      lambda f: jax.export.export(jax.jit(f))(symbolic).call(x),
      lambda f: f(jax.device_put(x, NamedSharding(mesh, PartitionSpec("n")))),
      lambda f: f(x),
    ):
      np.testing.assert_array_equal(transform(serve), transform(theirs))

  def test_settings_numbers_keys_and_effects(self):
    seen = []

    def fn(w, key, x, scale, *, negate):
      jax.debug.callback(seen.append, w.sum())
      return (-1 if negate else 1) * scale * x + jax.random.bits(key) % 2 * 0, w, 7.0

    serve = im2jax.freeze(fn, np.ones(3, np.float32), jax.random.key(0))
    results = [serve(np.float32(2), n, negate=b) for n, b in ((1, True), (3, True), (3, False))]
    self.assertEqual([(y, w.sum(), n) for y, w, n in results], [(-2, 3, 7), (-6, 3, 7), (6, 3, 7)])
    jax.effects_barrier()
    self.assertEqual((seen, sum(map(len, serve._specializations.values()))), ([3] * 3, 2))

  def test_a_module_from_several_threads(self):
    layer, x = eqx.nn.Conv2d(3, 4, 3, key=jax.random.key(0)), np.ones((3, 9, 8), np.float32)
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
      for y in threads.map(im2jax.freeze(layer), [x] * 4):
        np.testing.assert_allclose(y, layer(x), atol=1e-5)

  def test_a_tracer_is_no_constant(self):
    for misuse in (
      lambda w: im2jax.freeze(jnp.add, w),
      lambda w: im2jax.freeze(lambda x: x + w)(1.0),
    ):
      with self.assertRaisesRegex(TypeError, "freeze: a constant is a tracer.*im2jax.rewrite"):
        jax.jit(misuse)(1.0)


def donate(array):
  jax.jit(jnp.negative, donate_argnums=0)(array)
  assert array.is_deleted()


class Tensor:
  """An array of another library."""

  def __init__(self, values):
    self.values = np.float32(values)

  def __array__(self, dtype=None, copy=None):
    return self.values


@dataclasses.dataclass(frozen=True)
class Settings:
  scale: object


class ArgumentsTest(parameterized.TestCase):
  def test_another_librarys_array_is_read_in_each_call_and_compiles_once(self):
    calls, tensor = [], Tensor([1, 1, 1])
    serve = im2jax.freeze(lambda w, x: calls.append(1) or (w * jnp.asarray(x)).sum(), jnp.ones(3))
    self.assertEqual(serve(tensor), 3)
    tensor.values *= 2
    self.assertEqual((serve(tensor), serve(Tensor([1, 2, 4])), len(calls)), (6, 7, 1))

  @parameterized.parameters(
    (types.SimpleNamespace(scale=2), "SimpleNamespace"),
    ({2}, "set"),
    (bytearray(2), "bytearray"),
    (Settings([2]), "list"),
    (functools.partial(np.add, np.ones(2)), "ndarray"),
    (Tensor([1]).__array__, "Tensor"),
    (np.array(["a"]).view(np.recarray).flat, "flatiter"),
  )
  def test_a_value_that_may_change_is_refused(self, value, name):
    with self.assertRaisesRegex(TypeError, f"freeze: an argument .* {name}"):
      im2jax.freeze(lambda x, _: x)(1.0, value)

  def test_values_that_cannot_change_are_static_and_told_apart(self):
    serve = im2jax.freeze(lambda x, settings: x / settings.scale)
    results = [serve(1.0, Settings(scale)) for scale in (0.0, -0.0, 2, 0.0)]
    self.assertEqual(results, [np.inf, -np.inf, 0.5, np.inf])
    serve = im2jax.freeze(lambda x, fn, dtype, _: fn(x).astype(dtype))
    for fn in (jax.nn.relu, jnp.abs, jnp.negative, abs, functools.partial(jnp.maximum, 3)):
      y = serve(-2.0, fn, jnp.int8, ("a", None, lax.Precision.HIGH, slice(2), np.dtype(int)))
      np.testing.assert_array_equal(y, np.int8(fn(-2.0)), strict=True)

  def test_settings_around_a_call_count_as_for_jit(self):
    def bits(key):
      return jax.random.bits(key, (3,))

    def both(key):
      with jax.threefry_partitionable(False):
        old = bits(key)
      return old, bits(key)

    key, serve = jax.random.key(0), im2jax.freeze(bits)
    old, new = both(key)
    self.assertTrue((old != new).all())
    np.testing.assert_array_equal(im2jax.freeze(both, key)(), [old, new])
    for fn in (functools.partial(serve, key), im2jax.freeze(bits, key)):
      np.testing.assert_array_equal(both_ways(fn), [old, new])
    context = jax.make_user_context(1.0)
    serve = im2jax.freeze(lambda x: x * context.value)
    with context(3.0):
      self.assertEqual(serve(1.0), 3)
    self.assertEqual(serve(1.0), 1)

  def test_a_generator_with_hidden_state_draws_in_each_call(self):
    serve = im2jax.freeze(lambda: lax.rng_uniform(0.0, 1.0, (4,)))
    self.assertTrue((serve() != serve()).all())

  @parameterized.parameters(AxisType.Auto, AxisType.Explicit)
  def test_arguments_on_a_mesh_are_traced_once(self, axis_type):
    (params, x), calls = operands(), []
    serve = im2jax.freeze(lambda p, x: calls.append(1) or CASE.lax()(x, 2 * p["w"]), params)
    expected = CASE.lax()(x, 2 * params["w"])
    mesh = make_mesh(axis_type)
    for count, context in enumerate((contextlib.nullcontext, lambda: jax.set_mesh(mesh)), 1):
      with context():
        (images,) = place(mesh, [x], [PartitionSpec("data")])
        for _ in range(2):
          np.testing.assert_array_equal(y := serve(images), expected)
      self.assertEqual((len(calls), y.sharding.spec[0]), (count, "data"))


def both_ways(fn):
  with jax.threefry_partitionable(False):
    old = fn()
  return old, fn()


class Holder:
  def __init__(self, w):
    self.w, self.unused = w, np.zeros(2**20)

  def __call__(self, x):
    return self.apply(x)

  def apply(self, x):
    return x * (2 * self.w)


def with_global(w):
  scope = {"w": w}
  exec("def helper(): return 2 * w\ndef fn(x): return x * helper()", scope)
  return scope["fn"]


HOLDERS = (
  ("closure", lambda w: lambda x: x * (2 * w)),
  ("global", with_global),
  ("dict", lambda w: (lambda params: lambda x: x * (2 * params["a"][0]))({"a": [w]})),
  ("default", lambda w: lambda x, w=w: x * (2 * w)),
  ("partial", lambda w: functools.partial(lambda w, x: x * (2 * w), w)),
  ("object", Holder),
  ("method", lambda w: Holder(w).apply),
  ("jit", lambda w: jax.jit(lambda x: x * (2 * w))),
)


class ConstantsTest(parameterized.TestCase):
  def test_containers_and_other_objects_are_copied(self):
    params = {"scale": 2.0, "more": [1], "box": types.SimpleNamespace(w=Tensor([1]))}

    def fn(params, x):
      return x * params["scale"] * sum(params["more"]) * jnp.asarray(params["box"].w)[0]

    serve = im2jax.freeze(fn, params)
    params["scale"] = 3.0
    params["more"].append(4)
    params["box"].w.values *= 7
    self.assertEqual(serve(1.0), 2)

  @parameterized.named_parameters(*HOLDERS)
  def test_a_numpy_array_that_is_closed_over_has_one_value_for_all_shapes(self, hold):
    serve = im2jax.freeze(hold(w := np.ones(3)))
    np.testing.assert_array_equal(serve(jnp.ones(3)), 2)
    w *= 5
    for x in (jnp.ones(3), jnp.ones((2, 3))):
      np.testing.assert_array_equal([serve(x), jax.jit(serve)(x)], 2)

  @parameterized.product(holder=HOLDERS, is_early=[False, True])
  def test_an_array_that_is_closed_over_may_be_donated(self, holder, is_early):
    serve = im2jax.freeze(holder[1](w := jnp.ones(3)))
    if not is_early:
      serve(jnp.ones(3))
    donate(w)
    for x in (jnp.ones(3), jnp.ones((2, 3))):
      np.testing.assert_array_equal(serve(x), 2)

  def test_a_variable_that_is_assigned_again_and_a_list_that_is_appended_to(self):
    w, log = jnp.ones(3), [np.zeros(1)]
    serve = im2jax.freeze(lambda x: log.append(x.shape) or x * w)
    serve(1.0)
    w = 5 * w
    np.testing.assert_array_equal(serve(jnp.ones(3)), 1)
    self.assertEqual(log[1:], [(), (3,)])

  def test_an_attribute_that_no_code_names_is_not_copied(self):
    serve = im2jax.freeze(Holder(np.ones(3)))
    serve(1.0)
    self.assertEqual([array.size for array in serve._snapshots._first_seen.values()], [3])

  def test_a_result_that_is_a_constant_may_be_donated(self):
    serve = im2jax.freeze(lambda w: (w, 2 * w), jnp.ones(3))
    for result in serve():
      donate(result)
    np.testing.assert_array_equal(serve(), [[1] * 3, [2] * 3])

  def test_a_ref_stays_a_variable(self):
    def count(ref, x):
      ref[...] += x
      return ref[...]

    ref = jax.new_ref(jnp.zeros(()))
    ways = im2jax.freeze(lambda x: count(ref, x)), im2jax.freeze(count, ref)
    ways += (functools.partial(im2jax.freeze(count), ref),)
    self.assertEqual([serve(1.0) for serve in ways for _ in range(2)], [1, 2, 3, 4, 5, 6])

  @parameterized.parameters(np, jnp)
  def test_a_value_of_the_constants_may_decide_a_shape(self, library):
    def fn(taps, x):
      return im2jax.ndimage.maximum_filter(x, footprint=taps > 0) * taps[x.argmin()]

    serve = im2jax.freeze(fn, library.array([2.0, 0.0, 1.0]))
    np.testing.assert_array_equal(serve(jnp.array([1.0, 5.0, 2.0, 3.0])), [10, 4, 10, 6])

  def test_it_leaks_no_tracer_and_can_be_copied(self):
    params, x = operands()
    with jax.checking_leaks():
      expected = (serve := im2jax.freeze(plain, params))(x)
    for twin in (copy.deepcopy(serve), pickle.loads(cloudpickle.dumps(serve))):
      np.testing.assert_array_equal(twin(x), expected)

  @parameterized.named_parameters(
    ("tile", lambda w, n: jnp.tile(w, (n, n // 8))),
    ("mask", lambda w, n: jnp.tril(jnp.ones((n, n)))),
    ("outer", lambda w, n: jnp.sin(jnp.einsum("i,j", jnp.arange(n) * w[1], jnp.arange(n)))),
    ("pad", lambda w, n: jnp.pad(w[None], [(0, n - 1), (0, n - 8)]).cumsum(0) + w.sum()),
    ("join", lambda w, n: jnp.concatenate([jnp.repeat(w, n * n // 64)] * 8).reshape(n, n)),
  )
  def test_a_large_value_that_is_made_from_little_is_not_kept(self, make):
    w = jnp.arange(8.0)
    serve = im2jax.freeze(lambda w, x: x + make(w, len(x)), w)
    for n in (512, 520):
      np.testing.assert_allclose(serve(jnp.zeros((n, n))), make(w, n), atol=1e-6)
    self.assertLess(sum(array.nbytes for array in serve._prepared.values()), 2**17)

  def test_a_large_product_of_constants_is_computed_once(self):
    serve = im2jax.freeze(lambda a, x: x + jnp.tanh(a @ a.T), jnp.ones((512, 2)))
    self.assertNotRegex(lowered(serve, jnp.ones(512)), "dot_general|tanh")

  def test_a_call_with_many_results_is_bound_once(self):
    w, doubled = [jnp.full(2, i) for i in range(30)], lambda w: [2 * v for v in w]
    serve = im2jax.freeze(lambda w, x: x + jnp.stack(jax.jit(doubled)(w)).sum(), w)
    with mock.patch.object(jaxprs, "bind", side_effect=jaxprs.bind) as bind:
      self.assertEqual(serve(0), 4 * sum(range(30)))
    calls = [call for call in bind.call_args_list if len(call.args[0].outvars) == 30]
    self.assertLen(calls, 1)


if __name__ == "__main__":
  absltest.main()
