"""Streams an image of 20,000 by 20,000 from one file to another, in 2 GiB. For Linux."""

import pathlib
import resource
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
import tqdm

from benchmarks.networks import Network, Operations
import im2jax

SIZE, ROWS, LIMIT = 20_000, 8, 2**31


def _segmenter(ops: Operations, x: jax.Array) -> jax.Array:
  x = ops.relu(ops.conv("second", ops.relu(ops.conv("first", x, 8, 3)), 8, 3, 1, 8))
  return ops.conv("head", x, 1)


def main() -> None:
  resource.setrlimit(resource.RLIMIT_DATA, (LIMIT, LIMIT))  # Mapped files do not count.
  network = Network("segmenter", _segmenter)

  def apply(params: dict[str, jax.Array], image: jax.Array) -> jax.Array:
    return network.apply(params, image[None] / jnp.float32(255))[0, ..., 0]

  params, rng = network.init(), np.random.default_rng(0)
  with tempfile.TemporaryDirectory() as folder:
    image = np.memmap(pathlib.Path(folder, "image"), np.uint8, "w+", shape=(SIZE, SIZE, 3))
    for row in range(0, SIZE, 1000):
      image[row : row + 1000] = rng.integers(0, 256, (1000, SIZE, 3), np.uint8)
    result = np.memmap(pathlib.Path(folder, "result"), np.float32, "w+", shape=(SIZE, SIZE))
    start, done = time.perf_counter(), 0
    with tqdm.tqdm(total=SIZE, unit="row", disable=None) as progress:
      for rows in im2jax.stream(apply, params, chunk=image[:ROWS], axis=0)([image]):
        result[done : (done := done + len(rows))] = rows
        progress.update(len(rows))
    seconds = time.perf_counter() - start
    whole = jax.jit(im2jax.rewrite(apply))
    np.testing.assert_allclose(result[:8], whole(params, image[:10])[:8], atol=1e-5)
    np.testing.assert_allclose(result[-8:], whole(params, image[-10:])[2:], atol=1e-5)
  print(f"{done:,} rows of {SIZE:,} pixels in {seconds:.0f} s, within {LIMIT / 2**30:.0f} GiB.")


if __name__ == "__main__":
  main()
