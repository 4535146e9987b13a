"""What `from_torch` takes, gives and refuses, and its result under the transforms."""

import collections
import pathlib
import warnings

from absl.testing import absltest, parameterized
import jax
import jax.numpy as jnp
import numpy as np

import im2jax
from tests.support.conformance import require
from tests.support.pages import run_page
from tests.support.torch_checks import assert_converts, error_of, numpy_of

_PAGE = pathlib.Path(__file__).resolve().parents[2] / "docs/pytorch.md"


def module_of(forward, **parts):
  module = type("Model", (require("torch").nn.Module,), dict(forward=forward))()
  for name, part in parts.items():
    setattr(module, name, part)
  return module.eval()


class Case(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.torch = require("torch")
    self.nn = self.torch.nn
    self.torch.manual_seed(0)


class LayersTest(Case):
  @parameterized.parameters(
    (lambda nn: nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True), (2, 7, 6)),
    (lambda nn: nn.LSTM(6, 5, proj_size=3, bias=False), (7, 2, 6)),
    (lambda nn: nn.GRU(6, 5, 2), (7, 6)),
    (lambda nn: nn.RNN(6, 5, nonlinearity="relu"), (7, 2, 6)),
    (lambda nn: nn.RNN(6, 5, bidirectional=True), (7, 2, 6)),
    (lambda nn: nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), (2, 5, 8)),
    (lambda nn: nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16)), (2, 5)),
    (lambda nn: nn.Conv2d(2, 3, 4, padding="same", padding_mode="reflect"), (1, 2, 7, 6)),
    (lambda nn: nn.Conv1d(2, 3, 3, padding=2, padding_mode="circular"), (2, 9)),
    (lambda nn: nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(4, 2, 4, 2)), (1, 4, 9)),
    (lambda nn: nn.utils.weight_norm(nn.Conv1d(4, 2, 3)), (1, 4, 9)),
    (lambda nn: nn.utils.parametrizations.spectral_norm(nn.Conv2d(2, 3, 3)), (1, 2, 5, 5)),
    (
      lambda nn: nn.Sequential(
        nn.Conv2d(2, 2, 1), nn.Unfold(3, 1, 1, 2), nn.Fold((6, 7), 3, 1, 1, 2)
      ),
      (2, 2, 6, 7),
    ),
    (
      lambda nn: nn.Sequential(nn.Conv2d(2, 2, 1), nn.Upsample(scale_factor=1.7, mode="bicubic")),
      (1, 2, 6, 7),
    ),
  )
  def test_values_and_gradients(self, build, shape):
    model = build(self.nn).eval()
    for dtype in ("float32", "bfloat16"):
      assert_converts(model, self.torch.randn(shape), dtype=dtype)

  def test_gradients_stop_where_pytorchs_do_and_have_its_slopes_at_kinks(self):
    torch, functional = self.torch, self.nn.functional

    def forward(self, x):
      with torch.no_grad():
        fixed = self.w.exp()
      kinks = self.w.abs() + 2 * self.w.clamp(0, 1) + 4 * functional.relu6(self.w)
      return x * (
        fixed * self.w + self.w.detach() ** 2 + kinks + functional.leaky_relu(self.w, 0.3)
      )

    assert_converts(module_of(forward, w=self.nn.Parameter(torch.arange(-1.0, 8))), torch.ones(9))

  @parameterized.parameters(lambda x: x, lambda x: x.round())
  def test_a_custom_backward_is_served_but_never_ignored(self, forward):
    methods = dict(forward=lambda _, x: forward(x), backward=lambda _, gradient: -gradient)
    methods = {name: staticmethod(method) for name, method in methods.items()}
    flip = type("Flip", (self.torch.autograd.Function,), methods).apply
    model = module_of(lambda self, x: 2 * flip(self.conv(x)), conv=self.nn.Conv2d(2, 3, 3))
    (apply, weights), x = im2jax.from_torch(model), self.torch.randn(1, 2, 12, 5)
    expected, x = model(x).detach(), x.numpy()
    np.testing.assert_allclose(im2jax.freeze(apply, weights)(x), expected, atol=1e-5)
    for form in (apply, im2jax.rewrite(apply), im2jax.tiled(apply, in_axes=(None, 2), strip=4)):
      np.testing.assert_allclose(jax.jit(form)(weights, x), expected, atol=1e-5)
      with self.assertRaisesRegex(NotImplementedError, "backward of Flip"):
        jax.grad(lambda weights, form=form: form(weights, x).sum())(weights)

  def test_a_detached_tensor_shares_its_memory(self):
    def forward(self, x):
      y = x * self.w
      seen = y.detach()[1:]
      y.relu_()
      return seen * self.w[1:]

    model = module_of(forward, w=self.nn.Parameter(self.torch.ones(4)))
    assert_converts(model, self.torch.tensor([1.0, -2, 3, -4]))


class InterfaceTest(Case):
  def test_weights_are_copies_with_ties_and_every_buffer(self):
    first, second = self.nn.Linear(3, 3), self.nn.Linear(3, 3, bias=False)
    second.weight = first.weight
    model = module_of(
      lambda m, x: m.b(m.a(x)) * m.scale + m.plain, a=first, b=second, plain=self.torch.ones(3)
    )
    model.register_buffer("scale", self.torch.tensor(2.0), persistent=False)
    assert_converts(model, x := self.torch.randn(2, 3))
    (apply, weights), expected = im2jax.from_torch(model), numpy_of(model(x))
    self.assertCountEqual(weights, ["a.weight", "a.bias", "scale"])
    first.weight.data.zero_()
    np.testing.assert_allclose(apply(weights, x), expected, 1e-5)

  def test_arguments_and_results_keep_their_containers(self):
    class Maps(collections.OrderedDict):
      pass

    pair = collections.namedtuple("Pair", "low high")

    def forward(self, parts, *, flips=False):
      x = next(iter(parts.values()))
      return Maps(z=[x.flip(0) if flips else x, None], a=pair(x.min(0), 3))

    apply, weights = im2jax.from_torch(module_of(forward))
    x = np.float32([3, 1, 2])
    result = jax.jit(lambda x: apply(weights, dict(z=x, a=-x), flips=True))(x)
    self.assertIsInstance(result, Maps)
    self.assertEqual([*result], ["z", "a"])
    np.testing.assert_array_equal(result["z"][0], [2, 1, 3])
    self.assertEqual((result["a"].low.indices, result["a"].high), (1, 3))
    np.testing.assert_array_equal(apply(weights, dict(z=x))["z"][0], x)

  def test_it_exports_once_for_each_shape_without_data(self):
    seen = []
    model = module_of(lambda m, x: seen.append(type(x).__name__) or x + 1)
    apply, weights = im2jax.from_torch(model)
    for size in (3, 4, 3):
      apply(weights, np.ones(size, np.float32))
    jax.eval_shape(apply, weights, jax.ShapeDtypeStruct((10**6, 10**6), np.float32))
    self.assertEqual(seen, ["FakeTensor"] * 3)

  def test_all_operations_without_a_rule_are_named_with_their_submodules(self):
    torch = self.torch
    parts = dict(
      spectrum=module_of(lambda m, x: torch.fft.rfft(x).abs()),
      noise=module_of(lambda m, x: x + torch.randn_like(x)),
      lookup=self.nn.Embedding(4, 2, scale_grad_by_freq=True),
    )
    model = module_of(lambda m, x: m.lookup(m.noise(m.spectrum(x)).long()), **parts)
    apply, weights = im2jax.from_torch(model)
    pattern = (
      r"(?s)fft.*in spectrum.*randn.*in noise.*embedding.* with scale_grad_by_freq, in lookup"
    )
    with self.assertRaisesRegex(NotImplementedError, pattern):
      apply(weights, np.ones(8, np.float32))

  @parameterized.parameters(
    lambda m, x: m.count.add_(1) * x, lambda m, x: setattr(m, "count", m.count + 1) or x
  )
  def test_a_module_that_changes_a_buffer_is_refused(self, forward):
    (model := module_of(forward)).register_buffer("count", self.torch.zeros(1))
    apply, weights = im2jax.from_torch(model)
    with self.assertRaisesRegex(ValueError, "changes count"):
      apply(weights, np.ones(1, np.float32))
    self.assertEqual(model.count.item(), 0)

  def test_other_bad_input(self):
    model, x = self.nn.Sequential(self.nn.Linear(2, 2), self.nn.Dropout()).eval(), np.ones(2, "f4")
    apply, weights = im2jax.from_torch(model)
    with self.assertRaisesRegex(TypeError, "expected a torch.nn.Module, got dict"):
      im2jax.from_torch(weights)
    with self.assertRaisesRegex(TypeError, "takes the weights first"):
      apply(x)
    with self.assertRaisesRegex(ValueError, r"'0.bias' weights has nothing, but the module \(2,\)"):
      apply({"0.weight": weights["0.weight"]}, x)
    with self.assertRaisesRegex(ValueError, "sizes must be known"):
      jax.eval_shape(apply, weights, jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2"), "f4"))
    model[1].train()
    for call in (lambda: im2jax.from_torch(model), lambda: apply(weights, x)):
      with self.assertRaisesRegex(ValueError, "1 is in training mode"):
        call()


class TransformsTest(Case):
  def test_a_unet_under_each_transform(self):
    models, x = require("benchmarks.torch_models"), self.torch.randn(2, 3, 64, 24)
    model = models.with_statistics(models.UNet((8, 16, 32)), x)
    (apply, weights), expected, x = im2jax.from_torch(model), numpy_of(model(x)), x.numpy()
    live = im2jax.stream(apply, weights, chunk=x[:, :, :8], axis=2)
    tiled = im2jax.tiled(apply, in_axes=(None, 2), strip=8, max_bytes=0)
    with warnings.catch_warnings(action="error", category=UserWarning):
      results = (
        im2jax.freeze(apply, weights)(x),
        jax.jit(tiled)(weights, x),
        np.concatenate([*live([x])], 2),
        jax.jit(jax.vmap(apply, (None, 0)))(weights, x[:, None])[:, 0],
        jax.export.export(jax.jit(apply))(weights, x).call(weights, x),
      )
    for result in results:
      self.assertLess(error_of([result], [expected]), 1e-5)
    report = im2jax.explain(apply, strategy="full")(weights, x)
    self.assertEqual((report[1].name, {r.schedule for r in report}), ("down.0.3", {"full"}))
    self.assertNotIn("xla", [record.schedule for record in report.pools])

  def test_a_vocoder_and_a_recurrent_layer_in_strips(self):
    transformers = require("transformers")
    config = transformers.SpeechT5HifiGanConfig(
      upsample_initial_channel=16,
      initializer_range=0.2,
      upsample_rates=[4, 2],
      upsample_kernel_sizes=[8, 4],
      resblock_kernel_sizes=[3],
    )
    parts = dict(
      memory=self.nn.GRU(80, 80, batch_first=True), voice=transformers.SpeechT5HifiGan(config)
    )
    parts["voice"].apply_weight_norm()
    model, x = module_of(lambda m, x: m.voice(m.memory(x)[0]), **parts), self.torch.randn(1, 40, 80)
    (apply, weights), expected, x = im2jax.from_torch(model), numpy_of(model(x)), x.numpy()
    live = im2jax.stream(apply, weights, chunk=x[:, :4], axis=1)
    tiled = jax.jit(im2jax.tiled(apply, in_axes=(None, 1), strip=8))
    for result in (np.concatenate([*live([x])], 1), tiled(weights, x)):
      self.assertLess(error_of([result], [expected]), 1e-5)

  def test_the_manuals_examples(self):
    namespace = run_page(_PAGE.read_text("utf-8"), str(_PAGE), with_torch=True)
    self.assertIsInstance(namespace["weights"]["0.weight"], jnp.ndarray)


if __name__ == "__main__":
  absltest.main()
