"""The manual's recipe takes torchvision's models, with trained weights too, to frozen functions."""

import functools
import pathlib

from absl.testing import absltest, parameterized
import numpy as np

import im2jax
from tests.support.conformance import require
from tests.support.pages import run_page

_PAGE = pathlib.Path(__file__).resolve().parents[2] / "docs/frameworks.md"


@functools.cache
def _recipe():
  require("torch")
  return run_page(_PAGE.read_text("utf-8").split("## Keras 3")[0], str(_PAGE), True)["frozen"]


class RecipeTest(parameterized.TestCase):
  @parameterized.parameters(("resnet18", True), ("resnet50", False), ("mobilenet_v2", False))
  def test_logits_are_pytorchs(self, name, fast_math):
    torch, pretrained = require("torch"), require("benchmarks.pretrained")
    torch.manual_seed(0)
    model, images = require("torchvision").models.get_model(name), torch.randn(1, 3, 224, 224)
    if name in pretrained.REPOSITORIES:
      params = pretrained.parameters(name)
      model.load_state_dict({k: torch.tensor(v.T if v.ndim == 2 else v) for k, v in params.items()})
    serve = _recipe()(model.eval(), images, fast_math=fast_math)
    expected = model(images).detach().numpy()
    np.testing.assert_allclose(serve(images.numpy()), expected, atol=2e-5 * abs(expected).max())
    self.assertRegex(str(im2jax.explain(serve)(images.numpy())), r"layer3\.|features\.")


if __name__ == "__main__":
  absltest.main()
