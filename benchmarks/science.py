"""Scientists' programs, in which the convolutions are not those of image networks."""

from collections.abc import Callable, Mapping

import dm_pix
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

from benchmarks.cases import Case


def _ssim() -> Case:
  images = np.random.default_rng(0).random((2, 4, 256, 256, 3), np.float32)
  return Case("dm_pix_ssim", "network", dm_pix.ssim, (*images,), 1e-3)


def _jacobians() -> Case:
  """The log-amplitude of spins on a periodic lattice, as variational Monte Carlo derives it."""

  def log_amplitude(kernels: list[jax.Array], spins: jax.Array) -> jax.Array:
    x = spins[None, ..., None]
    for w in kernels:
      x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "wrap")
      x = jnp.tanh(
        lax.conv_general_dilated(x, w, (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC"))
      )
    return x.sum()

  rng = np.random.default_rng(0)
  kernels = [rng.normal(0, 0.05, (3, 3, c, 8, 2)) @ [1, 1j] for c in (1, 8, 8)]
  spins = rng.choice([-1 + 0j, 1], (128, 8, 8))
  jacobians = jax.vmap(jax.grad(log_amplitude, holomorphic=True), (None, 0))
  return Case("complex128_jacobians", "network", jacobians, (kernels, spins), 1e-10)


CASES: Mapping[str, Callable[[], Case]] = {"ssim": _ssim, "jacobians": _jacobians}
