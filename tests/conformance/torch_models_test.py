"""Whole models of timm, torchvision and Transformers. `make torch` runs all, and CI three."""

import os

from absl.testing import absltest, parameterized

from tests.support.conformance import require
from tests.support.torch_checks import assert_converts

_TIMM = """
  convmixer convnext_atto convnextv2_atto cspresnet50 dla34 edgenext_xx_small
  efficientformer_l1 efficientvit_b0 ghostnet_050 hgnetv2_b0 mobilevit_xxs nf_regnet_b0
  poolformer_s12 pvt_v2_b0 regnety_002 repvgg_a0 resnest14d resnetv2_50x1_bit rexnet_100
  skresnet18 tf_efficientnetv2_b0 ese_vovnet19b_dw xception41 resnetblur18 vit_tiny_patch16_224
"""
_TORCHVISION = """
  alexnet densenet googlenet mnasnet0_5 mobilenet_v3_small resnext50_32x4d shufflenet_v2_x0_5
  squeezenet1_1 swin_t vgg11_bn lraspp_mobilenet_v3_large deeplabv3_mobilenet_v3_large r2plus1d_18
"""
_SMALL = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=48)
_SPEECH = dict(_SMALL, conv_dim=[24] * 7, num_conv_pos_embedding_groups=4)
# Each class, its configuration, and two shapes of its input.
_TRANSFORMERS = {
  "Wav2Vec2Model": (_SPEECH, (2, 4000), (1, 5001)),
  "Wav2Vec2ConformerModel": (_SPEECH, (2, 4000), (1, 5001)),
  "SpeechT5HifiGan": (
    dict(upsample_initial_channel=32, initializer_range=0.2),
    (2, 9, 80),
    (1, 5, 80),
  ),
  "SegformerForSemanticSegmentation": (dict(depths=[1] * 4), (2, 3, 64, 64), (1, 3, 70, 90)),
  "Swin2SRForImageSuperResolution": (
    dict(embed_dim=24, depths=[2], num_heads=[2]),
    (2, 3, 16, 16),
    (1, 3, 24, 32),
  ),
  "Dinov2Model": (_SMALL, (2, 3, 56, 56), (1, 3, 70, 98)),
  "GLPNForDepthEstimation": (dict(depths=[1] * 4), (2, 3, 64, 64), (1, 3, 64, 96)),
}
_NAMES = (*_TIMM.split(), *_TORCHVISION.split(), *_TRANSFORMERS)
_IN_CI = ("resnest14d", "squeezenet1_1", "Wav2Vec2Model")


def _model_and_shapes(name):
  libraries, shapes = require("benchmarks.torch_models"), ((2, 3, 64, 64), (1, 3, 96, 80))
  if name in _TRANSFORMERS:
    kind, (settings, *shapes) = getattr(require("transformers"), name), _TRANSFORMERS[name]
    return kind(kind.config_class(**settings)), shapes
  # At their full depth these two are so chaotic, untrained, that float32 moves a gradient by 2%.
  if name == "convmixer":
    return libraries.timm.models.ConvMixer(96, 4, 7, 7, num_classes=10), shapes
  if name == "densenet":
    return libraries.torchvision.models.DenseNet(block_config=(3, 3, 3, 3), num_classes=10), shapes
  if name in _TIMM.split():
    is_fixed = name.startswith(("efficientformer", "vit"))
    shapes = ((2, 3, 224, 224), (1, 3, 224, 224)) if is_fixed else shapes
    shapes = (shapes[0], (1, 3, 96, 64)) if name == "dla34" else shapes  # Multiples of 32.
    return libraries.timm.create_model(name, num_classes=10), shapes
  settings = dict(weights_backbone=None) if name.endswith("large") else {}
  settings |= dict(init_weights=False) if name == "googlenet" else {}
  shapes = ((2, 3, 4, 24, 24), (1, 3, 6, 20, 28)) if name == "r2plus1d_18" else shapes
  return libraries.torchvision.models.get_model(name, num_classes=10, **settings), shapes


class ModelsTest(parameterized.TestCase):
  @parameterized.named_parameters(
    (f" {n}", n) for n in (_NAMES if "ALL_OF_TORCH" in os.environ else _IN_CI)
  )
  def test(self, name):
    torch = require("torch")
    torch.manual_seed(0)
    model, shapes = _model_and_shapes(name)
    first, second = map(torch.randn, shapes)
    model = require("benchmarks.torch_models").with_statistics(model, first)
    assert_converts(model, first)
    assert_converts(model, second, dtype="bfloat16", has_gradient=name in _IN_CI)


if __name__ == "__main__":
  absltest.main()
