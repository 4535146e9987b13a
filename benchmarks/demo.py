"""Runs MobileNetV2, with seeded weights, on a photo: with lax, rewritten, tuned and frozen."""

from collections.abc import Sequence

from absl import app, logging
import jax
import numpy as np
import skimage.data

from benchmarks import networks, serving, timing
import im2jax


def main(argv: Sequence[str]) -> None:
  if len(argv) > 1:
    raise app.UsageError("The demo takes no arguments.")
  photo = skimage.data.chelsea().astype(np.float32) / 127.5 - 1
  crops = np.stack([photo[38:262, left : left + 224] for left in (0, 75, 150, 225)])
  model, params = networks.mobilenet_v2.apply, networks.mobilenet_v2.init()

  print(f"MobileNetV2 on four 224x224 crops of a photo, on {jax.default_backend()}.\n")
  print(im2jax.explain(model, strategy="tuned")(params, crops), "\n", flush=True)
  contenders = {"lax": timing.compiled(model, params, crops)}
  for strategy in ("auto", "tuned"):
    contenders[strategy] = timing.compiled(im2jax.rewrite(model, strategy=strategy), params, crops)
  contenders["frozen"] = serving.frozen(model, params, crops)
  timing.check(contenders, tolerance=1e-4)
  logits = {name: np.asarray(contender.run()) for name, contender in contenders.items()}
  seconds = timing.median_seconds(contenders, rounds=7)
  for name, contender in contenders.items():
    print(
      f"{name:>6}: {seconds[name] * 1e3:7.1f} ms, {seconds['lax'] / seconds[name]:4.1f} times "
      f"lax's speed, compiled in {contender.compile_seconds:.1f} s, "
      f"logits within {abs(logits[name] - logits['lax']).max():.0e} of lax's"
    )


if __name__ == "__main__":
  logging.set_verbosity(logging.WARNING)
  app.run(main)
