"""A trained ResNet-18 sees the same cat after its convolutions are rewritten."""

from absl.testing import absltest, parameterized
import jax
import numpy as np

from benchmarks import int8_resnet
from benchmarks.networks import resnet18
import im2jax
from tests.support.conformance import require
from tests.support.machines import as_on

_MODEL = "timm/resnet18.a1_in1k"
_CATS = range(281, 286)  # ImageNet's tabby, tiger, Persian, Siamese and Egyptian cats.


def _trained_parameters():
  hub, safetensors = require("huggingface_hub"), require("safetensors.numpy")
  try:
    path = hub.hf_hub_download(_MODEL, "model.safetensors")
  except Exception as error:
    raise AssertionError(f"The weights of {_MODEL} could not be downloaded: {error}") from error
  from_torch = {4: (2, 3, 1, 0), 2: (1, 0)}
  return {
    name: array.transpose(from_torch.get(array.ndim))
    for name, array in safetensors.load_file(path).items()
    if not name.endswith("num_batches_tracked")
  }


def _photo(name="chelsea"):
  """The middle square, resized and normalized as in training."""
  image = getattr(require("skimage.data"), name)() / np.float32(255)
  height, width, _ = image.shape
  square = image[:, (width - height) // 2 :][:, :height]
  image = jax.image.resize(square, (224, 224, 3), "bicubic")
  return ((image - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225]))[None]


def _top_5(logits):
  return np.argsort(-logits)[:5].tolist()


class ResNetTest(parameterized.TestCase):
  @parameterized.parameters(False, True)
  @as_on(instructions=())  # With AVX-512, tiles are estimated to be faster than Winograd.
  def test_rewritten_network_gives_the_same_logits(self, fast_math):
    model = require("benchmarks.torch_models").served("resnet18", None, is_trained=True)
    (apply, weights), photo = im2jax.from_torch(model), np.moveaxis(np.array(_photo()), -1, 1)
    arguments, expected = (
      (weights, photo),
      model(require("torch").tensor(photo))[0].detach().numpy(),
    )
    # An accelerator's default precision would round both sides, differently.
    with jax.default_matmul_precision("highest"):
      theirs = jax.jit(apply).lower(*arguments)
      rewritten = im2jax.rewrite(apply, strategy="im2col", fast_math=fast_math)
      ours = jax.jit(rewritten).lower(*arguments)
    schedules = {record.schedule for record in im2jax.explain(rewritten)(*arguments)}
    self.assertEqual("winograd" in schedules, fast_math and jax.default_backend() == "cpu")
    self.assertEqual(theirs.as_text().count("stablehlo.convolution"), 20)
    self.assertEqual(ours.as_text().count("stablehlo.convolution"), 0)

    actual = np.asarray(ours.compile()(*arguments))[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=0, equal_nan=False)
    self.assertEqual(_top_5(actual), _top_5(expected))
    self.assertNotEmpty(set(_top_5(actual)) & set(_CATS))

  def test_int8_keeps_the_top_class(self):
    params = _trained_parameters()
    calibration = np.concatenate(
      [_photo(name) for name in ("astronaut", "rocket", "hubble_deep_field")]
    )
    model = int8_resnet.quantize(params, calibration)
    photos = np.concatenate([_photo(name) for name in ("chelsea", "coffee", "rocket")])
    logits = jax.jit(int8_resnet.apply)(model, photos), jax.jit(resnet18.apply)(params, photos)
    np.testing.assert_array_equal(*(v.argmax(1) for v in logits))


if __name__ == "__main__":
  absltest.main()
