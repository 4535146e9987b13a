"""The manual's recipe takes PyTorch's models to frozen functions."""

import functools
import pathlib

from absl.testing import absltest
import numpy as np

from benchmarks import networks
import im2jax
from tests.support.conformance import require
from tests.support.pages import run_page

_PAGE = pathlib.Path(__file__).resolve().parents[2] / "docs/frameworks.md"


@functools.cache
def _recipe():
  require("torch")
  return run_page(_PAGE.read_text("utf-8").split("## Keras 3")[0], str(_PAGE), True)["frozen"]


class RecipeTest(absltest.TestCase):
  def assert_served(self, model, **options):
    torch = require("torch")
    images = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    serve, expected = _recipe()(model.eval(), images, **options), model(images)[0].detach().numpy()
    np.testing.assert_allclose(serve(images.numpy()), expected, atol=2e-5 * abs(expected).max())
    return images.numpy(), expected, str(im2jax.explain(serve)(images.numpy()))

  def test_a_trained_resnet50(self):
    pretrained, classes = require("benchmarks.pretrained"), require("transformers")
    name = pretrained.REPOSITORIES["resnet50"]
    model = classes.ResNetForImageClassification.from_pretrained(name, return_dict=False)
    images, logits, report = self.assert_served(model, fast_math=True)
    self.assertIn("Prepared once", report)
    # The benchmark's network is the same one.
    network = networks.resnet50.in_pytorch_layout()
    serve = im2jax.freeze(network.apply, pretrained.parameters("resnet50"))
    np.testing.assert_allclose(serve(images), logits, atol=2e-5 * abs(logits).max())

  def test_a_mobilenet(self):
    classes = require("transformers")
    require("torch").manual_seed(0)
    config = classes.MobileNetV2Config(tf_padding=False, initializer_range=0.1, return_dict=False)
    self.assert_served(classes.MobileNetV2ForImageClassification(config))


if __name__ == "__main__":
  absltest.main()
