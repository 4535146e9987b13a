"""Models as they come from PyTorch, channels-first: rewritten, frozen, and in other libraries."""

from collections.abc import Callable, Collection, Mapping
import dataclasses
import importlib
import time
from typing import Any

import jax
import numpy as np

from benchmarks import networks, timing, vocoder
import im2jax

MODELS = (
  *((name, batch) for batch in (1, 8) for name in ("resnet18", "resnet50", "mobilenet_v2")),
  ("vocoder", 1),
)
_FROZEN = {"frozen": {}, "frozen_fast": dict(fast_math=True)}


def frozen(fn: Callable[..., Any], params: Any, x: np.ndarray, **options: Any) -> timing.Contender:
  start, serve, x = time.perf_counter(), im2jax.freeze(fn, params, **options), jax.device_put(x)
  contender = timing.plain(lambda: np.asarray(serve(x)))
  contender.run()
  return dataclasses.replace(contender, compile_seconds=time.perf_counter() - start)


def contenders(
  name: str, batch: int, libraries: Mapping[str, Any], wanted: Collection[str], is_trained: bool
) -> dict[str, timing.Contender]:
  """PyTorch comes first, so that the others' results are checked against its."""
  rng, found = np.random.default_rng(0), {}
  if name == "vocoder":
    network, apply, params = None, vocoder.apply, vocoder.init()
    x = np.float32(rng.normal(size=(batch, vocoder.CHANNELS, vocoder.FRAMES)))
  else:
    network = getattr(networks, name).in_pytorch_layout()
    pretrained = importlib.import_module("benchmarks.pretrained")
    is_trained &= name in pretrained.REPOSITORIES
    params = pretrained.parameters(name) if is_trained else network.init()
    apply, x = network.apply, np.float32(rng.normal(size=(batch, 3, 224, 224)))
  for library, module in libraries.items():
    torch = importlib.import_module("benchmarks.pytorch")
    model = torch.Module(network, params) if network else torch.Vocoder(params)
    found[library] = module.module_contender(model, x)
  found["lax"] = timing.compiled(apply, params, x)
  found["auto"] = timing.compiled(im2jax.rewrite(apply), params, x)
  if network:
    hwio = {name: p.transpose(2, 3, 1, 0) if p.ndim == 4 else p for name, p in params.items()}
    last = im2jax.rewrite(getattr(networks, name).apply)
    found["channels_last"] = timing.compiled(last, hwio, np.moveaxis(x, 1, -1).copy())
  return found | {n: frozen(apply, params, x, **o) for n, o in _FROZEN.items() if n in wanted}
