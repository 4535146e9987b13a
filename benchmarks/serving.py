"""Models from PyTorch's libraries, through `from_torch`: rewritten, frozen, and in others."""

from collections.abc import Callable, Collection, Mapping
import copy
import dataclasses
import importlib
import time
from typing import Any

import jax
import numpy as np

from benchmarks import timing, vocoder
import im2jax

MODELS = (
  *((name, batch) for batch in (1, 8) for name in ("resnet18", "resnet50", "mobilenet_v2")),
  *((name, 1) for name in ("convnext_tiny", "densenet121", "regnety_008", "efficientnet_v2_s")),
  *((name, 1) for name in ("mobilevit_s", "lraspp", "unet", "vocoder")),
)
_FROZEN = {"frozen": {}, "frozen_fast": dict(fast_math=True)}


def frozen(fn: Callable[..., Any], params: Any, x: np.ndarray, **options: Any) -> timing.Contender:
  start, serve, x = time.perf_counter(), im2jax.freeze(fn, params, **options), jax.device_put(x)
  contender = timing.Contender(lambda: jax.block_until_ready(serve(x)), timing.leaves_of)
  contender.run()
  return dataclasses.replace(contender, compile_seconds=time.perf_counter() - start)


def contenders(
  name: str, batch: int, libraries: Mapping[str, Any], wanted: Collection[str], is_trained: bool
) -> dict[str, timing.Contender]:
  """PyTorch comes first, so that the others' results are checked against its."""
  torch, models = map(importlib.import_module, ("torch", "benchmarks.torch_models"))
  torch.manual_seed(0)
  x = torch.randn(
    batch, *((vocoder.CHANNELS, vocoder.FRAMES) if name == "vocoder" else (3, 224, 224))
  )
  model = models.served(name, x, is_trained)
  found = {
    library: module.module_contender(model, x.numpy()) for library, module in libraries.items()
  }
  if "torch" in libraries and x.ndim == 4:
    last = (copy.deepcopy(v).to(memory_format=torch.channels_last) for v in (model, x))
    found["torch_channels_last"] = libraries["torch"].module_contender(*last)
  (apply, weights), x = im2jax.from_torch(model), x.numpy()
  jax.eval_shape(apply, weights, x)  # The export is no part of any compile time.
  found["lax"] = timing.compiled(apply, weights, x)
  if "auto" in wanted:
    found["auto"] = timing.compiled(im2jax.rewrite(apply), weights, x)
  return found | {n: frozen(apply, weights, x, **o) for n, o in _FROZEN.items() if n in wanted}
