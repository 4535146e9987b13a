"""Runs MobileNetV2, with seeded weights, on a photo of a cat: with lax, and rewritten."""

from collections.abc import Sequence

from absl import app, logging
import jax
import numpy as np
import skimage.data

from benchmarks import networks, timing
import im2jax


def main(argv: Sequence[str]) -> None:
  if len(argv) > 1:
    raise app.UsageError("The demo takes no arguments.")
  photo = skimage.data.chelsea().astype(np.float32) / 127.5 - 1
  crops = np.stack([photo[38:262, left : left + 224] for left in (0, 75, 150, 225)])
  model, params = networks.mobilenet_v2.apply, networks.mobilenet_v2.init()

  print(f"MobileNetV2 on four 224x224 crops of a photo, on {jax.default_backend()}.\n")
  print(im2jax.explain(model)(params, crops), "\n", flush=True)
  contenders = {
    "lax": timing.compiled(model, params, crops),
    "im2jax": timing.compiled(im2jax.rewrite(model), params, crops),
  }
  expected, actual = (np.asarray(contender.run()) for contender in contenders.values())
  print(
    f"Largest difference from lax: {abs(actual - expected).max():.1e}, "
    f"in logits of up to {abs(expected).max():.2f}",
    flush=True,
  )
  timing.check(contenders, tolerance=1e-4)
  seconds = timing.median_seconds(contenders, rounds=7)
  for name, median in seconds.items():
    print(f"{name:>7}: {median * 1e3:7.1f} ms")
  print(f"Rewritten, it runs at {seconds['lax'] / seconds['im2jax']:.1f} times the speed.")


if __name__ == "__main__":
  logging.set_verbosity(logging.WARNING)
  app.run(main)
