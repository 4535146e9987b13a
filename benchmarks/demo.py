"""Trains in a loop, serves a model and runs a large photo, with seeded weights: lax and im2jax."""

from collections.abc import Callable, Sequence
import functools
from typing import Any

from absl import app, logging
import jax
import numpy as np
import skimage.data

from benchmarks import networks, programs, strips, timing
import im2jax


def _compared(name: str, fn: Callable[..., Any], faster: Callable[..., Any], *args: Any) -> str:
  """A line with the speed and the temporaries of both functions, whose results must agree."""
  print(f"Compiling and timing: {name}", flush=True)
  theirs, ours = timing.compiled(fn, *args), timing.compiled(faster, *args)
  timing.check(contenders := dict(lax=theirs, im2jax=ours), tolerance=1e-4)
  before, after = timing.median_seconds(contenders, rounds=3).values()
  times = f"{before * 1e3:4.0f} -> {after * 1e3:4.0f} ms"
  sizes = " -> ".join(f"{(each.temporary_bytes or 0) / 2**20:3.0f}" for each in (theirs, ours))
  return f"  {name:<27} {before / after:4.1f} times as fast   {times}   {sizes} MiB"


def main(argv: Sequence[str]) -> None:
  if len(argv) > 1:
    raise app.UsageError("The demo takes no arguments.")
  photo = skimage.data.chelsea().astype(np.float32) / 127.5 - 1
  crops = np.stack([photo[38:262, left : left + 224] for left in (0, 75, 150, 225)])
  large = np.kron(photo[None, :, :448], np.ones((1, 3, 3, 1), np.float32))
  mobile, unet = networks.mobilenet_v2, strips.NETWORKS[0]
  ppo = next(program for program in programs.PROGRAMS if program.name == "ppo_loop")
  train = functools.partial(ppo.run, programs.Operations())

  print("What im2jax.explain says of a small policy network, trained under scan:\n")
  print(im2jax.explain(train)(*ppo.arguments()), "\n")
  looped = _compared("training under scan", train, im2jax.rewrite(train), *ppo.arguments())
  served = _compared(
    "MobileNetV2 on 4 photos", mobile.apply, im2jax.rewrite(mobile.apply), mobile.init(), crops
  )
  in_strips = im2jax.tiled(unet.apply, in_axes=(None, 1))
  tiled = _compared("a U-Net on 900x1344 pixels", unet.apply, in_strips, unet.init(), large)
  print(
    f"\nTime and temporary memory on this {jax.default_backend().upper()}, from lax to im2jax:",
    *("jax.jit(im2jax.rewrite(fn))", looped, served),
    *("jax.jit(im2jax.tiled(fn, in_axes=(None, 1)))", tiled),
    "The results agree. To see what your function would gain: print(im2jax.explain(fn)(*args))",
    sep="\n",
  )


if __name__ == "__main__":
  logging.set_verbosity(logging.WARNING)
  app.run(main)
