"""Prints the float32 errors of the direct sum, Winograd, FFT and a network, against float64."""

from collections.abc import Iterator
import dataclasses
from typing import Any

import jax
import numpy as np
import skimage.data

from benchmarks import cases as workloads
from benchmarks import networks, report, timing
import im2jax


def _inputs(shape: tuple[int, ...]) -> Iterator[np.ndarray]:
  """Random data; a photo, shifted anew for each channel; and that with an offset."""
  yield np.random.default_rng(0).normal(size=shape)
  photo, (_, height, width, channels) = skimage.data.camera() / 255, shape
  planes = np.stack([np.roll(photo, 7 * c, (0, 1))[:height, :width] for c in range(channels)], -1)
  yield from (planes[None], planes[None] + 1000)


def main() -> None:
  rows = []
  for shape, window in (((1, 96, 96, 64), (3, 3, 64, 64)), ((1, 512, 512, 1), (63, 63, 1, 1))):
    random = np.random.default_rng(1).normal(size=window)
    kernels = (random, random, random, random - random.mean((0, 1)))
    *inputs, offset = _inputs(shape)
    cases = [
      *zip(map(np.float32, (*inputs, offset, offset)), map(np.float32, kernels), strict=True)
    ]
    with jax.enable_x64(True):
      exact = [np.asarray(im2jax.conv(np.float64(x), np.float64(w))) for x, w in cases]
    for fast_math in (False, True):
      (record,) = im2jax.explain(im2jax.conv)(*cases[0], fast_math=fast_math)
      results = (np.asarray(im2jax.conv(x, w, fast_math=fast_math)) for x, w in cases)
      errors = (timing.relative_error([y], [e]) for y, e in zip(results, exact, strict=True))
      name = f"{window[0]}x{window[1]}x{window[2]}, {record.schedule}"
      rows.append([name, *(f"{error:.0e}" for error in errors)])
  print(report.markdown(["", "random", "photo", "photo + 1000", "the same, kernel of sum 0"], rows))
  print(f"\n{report.markdown(['ResNet-18', 'logits', 'gradient'], _network_rows())}")


def _network_rows() -> Iterator[list[str]]:
  """With seeded weights. The gradient is that of all the parameters, as one vector."""
  both = [workloads.network_case(networks.resnet18, gradient) for gradient in (False, True)]
  both = [dataclasses.replace(case, args=(case.args[0], case.args[1][:1])) for case in both]

  def joined(arrays: Any) -> list[np.ndarray]:
    return [np.concatenate([np.ravel(array) for array in jax.tree.leaves(arrays)])]

  exact = [joined(case.in_double_precision()) for case in both]
  for name, options in {
    "lax": None,
    "default": {},
    "`fast_math`": dict(fast_math=True),
    "and `onednn`": dict(fast_math=True, onednn=True),
  }.items():
    functions = (c.fn if options is None else im2jax.rewrite(c.fn, **options) for c in both)
    results = (joined(jax.jit(fn)(*case.args)) for fn, case in zip(functions, both, strict=True))
    yield [name, *(f"{error:.0e}" for error in map(timing.relative_error, results, exact))]


if __name__ == "__main__":
  main()
