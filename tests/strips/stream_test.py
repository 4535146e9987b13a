"""`stream`: delays, steps, laziness, and what it refuses."""

import itertools
from unittest import mock

from absl.testing import absltest, parameterized
import jax
from jax import lax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding
import numpy as np

import im2jax
from im2jax import ndimage
from im2jax._src.strips import endless
from tests.support.arrays import whole_numbers

X, W = whole_numbers((2, 37, 2), np.float32), whole_numbers((3, 2, 2), np.float32)
TABLE = whole_numbers((100, 2), np.float32)


def conv(x, padding="SAME", stride=1, dilation=1, w=W):
  return lax.conv_general_dilated(x, w, [stride], padding, None, [dilation], ("NWC", "WIO", "NWC"))


def pad(x, low, high=0, mode="constant"):
  return jnp.pad(x, [(0, 0), (low, high), (0, 0)], mode)


def sampled(x):
  def step(key, row):
    key, own = jax.random.split(key)
    return key, row + jax.random.normal(own)

  return lax.scan(step, jax.random.key(0), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def stream(fn, *constants, size=4):
  return im2jax.stream(fn, *constants, chunk=X[:, :size], axis=1)


def joined(live, x=X):
  return np.concatenate([*live(np.split(x, [1, 1, 12], 1))], 1)


class StreamTest(parameterized.TestCase):
  @parameterized.named_parameters(
    ("causal", lambda x: conv(conv(x, [(2, 0)]), [(16, 0)], dilation=8), 0, 19),
    ("padded_first", lambda x: conv(pad(x, 2)[None].astype("f4")[0] + 1, "VALID"), 0, 3),
    ("edge", lambda x: conv(pad(x, 2, mode="edge"), "VALID"), 0, 3),
    ("reflected", lambda x: conv(pad(x, 2, mode="reflect"), "VALID"), 2, 3),
    ("chomped", lambda x: conv(x, [(2, 2)])[:, :-2], 0, 3),
    ("shifted_slices", lambda x: sum(pad(x, 2)[:, i : i + x.shape[1]] for i in range(3)), 0, 3),
    ("centred", lambda x: conv(conv(x)), 2, 5),
    ("cropped_end", lambda x: conv(x[:, :-3]), 4, 3),
    ("strided", lambda x: conv(x, [(1, 1)], 2), 0, 3),
    ("padded_to_a_stride", lambda x: conv(pad(x, 1, x.shape[1] % 2), "VALID", 2), 0, 3),
    ("counts_alone", lambda x: x / conv(jnp.ones_like(x), w=W * W + 1), 1, 1),
    ("fade_out", lambda x: x * jnp.append(jnp.ones(x.shape[1] - 3), jnp.arange(3))[:, None], 3, 1),
    ("fade_in", lambda x: x * jnp.append(jnp.arange(3), jnp.ones(x.shape[1] - 3))[:, None], 0, 1),
    ("silent_end", lambda x: x * pad(jnp.ones((1, x.shape[1] - 3, 1)), 0, 3), 3, 1),
    ("sampling", sampled, 0, "unbounded"),
    ("cumulative", lambda x: x.cumsum(1), 0, "unbounded"),
    ("sliced_table", lambda x: x + jnp.asarray(TABLE)[: x.shape[1]], 0, 1),
    ("average", lambda x: im2jax.avg_pool(6 * x, 3, padding=1, count_padding=False), 1, 3),
    ("float64_inside", lambda x: ndimage.gaussian_filter1d(x.astype("i4") << 25, 0.5, 1), 2, 5),
    ("own_filter", lambda x: ndimage.generic_filter(x, jnp.ptp, 3, axes=[1]), 1, 3),
  )
  def test_delay_and_receptive_field(self, fn, delay, field):
    live = stream(fn)
    self.assertEqual(live.delay, delay)
    self.assertRegex(
      str(live), rf"delay={delay}, stride=\d, receptive_field={field}, state_bytes=\d"
    )
    np.testing.assert_allclose(joined(live), jax.jit(fn)(X), 1e-6)

  def test_a_step_is_pure_under_scan_vmap_and_export(self):
    live, chunks = stream(lambda w, x: conv(conv(x, w=w)), W), np.stack(np.split(X[:, :36], 9, 1))
    expected = np.stack(np.split(pad(conv(conv(X)), 2)[:, :36], 9, 1))

    def run(chunks):
      return lax.scan(live.step, live.init(), chunks)[1]

    np.testing.assert_array_equal(jax.vmap(run)(np.stack([chunks, -chunks])), [expected, -expected])
    np.testing.assert_array_equal(jax.export.export(jax.jit(run))(chunks).call(chunks), expected)
    state, _ = live.step(live.init(), chunks[0])
    np.testing.assert_array_equal([live.step(state, chunks[1])[1] for _ in "ab"], [expected[1]] * 2)

  def test_it_reads_no_more_than_it_needs(self):
    numbers = itertools.count()
    outputs = stream(conv)(np.full((2, 2, 2), n, np.float64) for n in numbers)
    self.assertEqual([next(outputs).shape[1] for _ in range(3)], [3, 4, 4])
    self.assertEqual(next(numbers), 6)
    self.assertEmpty([*stream(conv)([])])

  def test_the_edges_stay_right_after_billions_of_samples(self):
    live = stream(conv)
    state, _ = live.step(live.init(), X[:, :4])
    state = state._replace(
      distances=jnp.where(state.distances < 0, -(2**31) + 2**28, state.distances)
    )
    for i in (4, 8):
      state, y = live.step(state, X[:, i : i + 4])
    np.testing.assert_array_equal(y, conv(X)[:, 7:11])
    self.assertGreater(state.distances.min(), -(2**31) + 2**27)

  def test_an_input_too_long_to_trace(self):
    x = np.tile(X, (1, 20_000, 1))
    with mock.patch.object(endless, "MAX_INDEX", 0):
      live = im2jax.stream(conv, chunk=x[:, :46080], axis=1)
      np.testing.assert_array_equal(joined(live, x), conv(x))

  def test_pytrees_at_two_rates(self):
    def fn(inputs):
      sound, marks = inputs["sound"], inputs["marks"].T[None]
      return {"fast": conv(sound) + jnp.repeat(marks, 2, 1), "slow": conv(marks), "name": "kept"}

    inputs = dict(sound=X[:, :36], marks=X[0, :18].T)
    chunks = [dict(sound=X[:, :6], marks=X[0, :9].T), dict(sound=X[:, 6:36], marks=X[0, 9:18].T)]
    live = im2jax.stream(fn, chunk=dict(sound=X[:, :4], marks=X[0, :2].T), axis=1)
    outputs = [*live(chunks)]
    self.assertEqual(outputs[0]["name"], "kept")
    for name in ("fast", "slow"):
      np.testing.assert_array_equal(np.concatenate([y[name] for y in outputs], 1), fn(inputs)[name])

  def test_constants_are_fixed(self):
    live = stream(lambda w, x: conv(x, w=w), w := W.copy())
    w[...] = 0
    np.testing.assert_array_equal(joined(live), conv(X))

  def test_a_mesh_shards_another_axis(self):
    if jax.device_count() < 2:
      self.skipTest("It needs two devices.")
    sharding = NamedSharding(jax.make_mesh((2,), ("n",), (AxisType.Auto,)), jax.P("n"))
    live = im2jax.stream(
      conv, chunk=jax.ShapeDtypeStruct((2, 4, 2), "f4", sharding=sharding), axis=1
    )
    self.assertTrue([*live([X])][2].sharding.is_equivalent_to(sharding, 3))
    np.testing.assert_array_equal(joined(live), conv(X))

  @parameterized.named_parameters(
    ("mean", lambda x: x - x.mean(1, keepdims=True), r"reduce_sum at .*stream_test.py:\d+ needs"),
    ("fft", lambda x: jnp.fft.fft(x, axis=1), r"fft at .*stream_test.py:\d+ needs the whole axis"),
    ("flip", lambda x: x[:, ::-1], "rev at"),
    ("wrap", lambda x: pad(x, 1, 1, "wrap"), "concatenate at"),
    ("last", lambda x: x - x[:, -1:], "sub at"),
    ("length", lambda x: x / x.shape[1], r"div at .*stream_test.py:\d+ depends on the length"),
    ("linspace", lambda x: x * jnp.linspace(0, 1, x.shape[1])[:, None], "stream_test.py"),
    ("numpy_table", lambda x: x * np.arange(x.shape[1])[:, None], "depends on the length"),
    ("end_of_a_table", lambda x: x + jnp.asarray(TABLE)[-x.shape[1] :], "counted from the end"),
    ("fixed_crop", lambda x: 2 * x[:, :10], "stream_test.py"),
    ("half", lambda x: x[:, : x.shape[1] // 2], "length"),
    (
      "second_half",
      lambda x: jnp.concatenate([x[:, : x.shape[1] // 2], -x[:, x.shape[1] // 2 :]], 1),
      "length",
    ),
    ("noise", lambda x: x + jax.random.normal(jax.random.key(0), x.shape), "depends on the length"),
    ("effect", lambda x: (jax.debug.print("step"), x)[1], "has an effect"),
    ("constant", lambda x: (x, jnp.ones(2)), "must depend on the input"),
    ("one_length", lambda x: x.reshape(2, 8), "must take an input of any length"),
    ("stride", lambda x: conv(x, stride=3), "stride of 3 does not divide a chunk of 4.* 3 or 6"),
  )
  def test_refuses(self, fn, message):
    with self.assertRaisesRegex(ValueError, f"stream: .*{message}"):
      stream(fn)

  @parameterized.named_parameters(
    ("same", lambda x: conv(x, stride=2), "Pad the input to a multiple of its stride, 2"),
    ("cropped_to_a_multiple", lambda x: x[:, : x.shape[1] // 8 * 8], "end elsewhere"),
    ("threshold", lambda x: x * (1 + (x.shape[1] == 37)), "depends on the length"),
    ("past_a_table", lambda x: x + jnp.asarray(TABLE)[:36][: x.shape[1]], "Incompatible shapes"),
  )
  def test_a_length_that_would_have_changed_the_outputs_raises_at_the_end(self, fn, message):
    live = stream(fn)
    np.testing.assert_array_equal(joined(live, X[:, :32]), fn(X[:, :32]))
    with self.assertRaisesRegex(ValueError, f"stream: .*{message}"):
      joined(live)

  def test_a_loop_in_a_scan_never_runs_on_padding(self):
    def fn(x):  # It would not end on a zero.
      return lax.map(lambda v: lax.while_loop(lambda v: v < 9, lambda v: 2 * v, v), x)

    live, x = im2jax.stream(fn, chunk=jnp.ones(4), axis=0), jnp.arange(1.0, 19)
    np.testing.assert_array_equal(np.concatenate([*live([x])]), fn(x))

  def test_bad_chunks(self):
    live = stream(conv)
    with self.assertRaisesRegex(ValueError, "stream: step takes the shapes"):
      live.step(live.init(), X)
    with self.assertRaisesRegex(ValueError, r"a chunk is float32\[37, 2\], but the example"):
      next(live([X[0]]))
    with self.assertRaisesRegex(ValueError, "a chunk is int16"):
      next(live([X.astype("int16")]))
    with self.assertRaisesRegex(TypeError, r"pass \[x\]"):
      live(X)
    with self.assertRaisesRegex(TypeError, "no derivative"):
      jax.grad(lambda x: live.step(live.init(), x)[1].sum())(X[:, :4])


if __name__ == "__main__":
  absltest.main()
