"""The programs whose stores, as each release wrote them, are in `tests/planning/stores/`.

To add a release, run `python tuned_programs.py FOLDER` with that release importable.
"""

import os
import sys
from unittest import mock

import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

import im2jax

MACHINE = {"device": "a processor", "cores": 2, "jaxlib": "0.10.2"}
_LAST = ("NHWC", "HWIO", "NHWC")


def _ones(*shape, dtype=np.float32):
  return jnp.ones(shape, dtype)


def layers(strategy):
  """Between them, these give each field of a key a value other than its default."""
  x, conv = _ones(2, 48, 48, 24), lax.conv_general_dilated
  conv(x, _ones(3, 2, 24, 24), (2, 1), [(1, 0), (2, 3)], None, (1, 2), _LAST, precision="highest")
  conv(x + 1, _ones(4, 4, 24, 8), (1, 1), [(2, 2)] * 2, (2, 2), None, _LAST)
  narrow = _ones(2, 24, 48, 48, dtype=jnp.bfloat16), _ones(24, 1, 3, 3, dtype=jnp.bfloat16)
  conv(*narrow, (1, 1), "SAME", feature_group_count=24)
  integers = _ones(2, 16, 3000, dtype=np.int8), _ones(16, 16, 5, dtype=np.int8)
  conv(*integers, (1,), "VALID", preferred_element_type=np.int32)
  jax.grad(lambda x: im2jax.max_pool(x, 3, padding=1, strategy=strategy).sum())(x + 2)


def equal_layers():
  x, w = _ones(2, 32, 40, 40), _ones(32, 32, 3, 3)
  lax.conv(jnp.tanh(lax.conv(x, w, (1, 1), "SAME")), w + 1, (1, 1), "SAME")


def records(strategy):
  reports = [
    im2jax.explain(layers, strategy=strategy)(strategy),
    im2jax.explain(equal_layers, strategy=strategy, fast_math=True, max_column_bytes=2**24)(),
  ]
  if hasattr(im2jax, "freeze"):
    frozen = im2jax.freeze(
      lambda w, x: lax.conv(x, w, (1,), "VALID"), _ones(64, 64, 3), strategy=strategy
    )
    reports.append(im2jax.explain(frozen)(_ones(1, 64, 900)))
  return [record for report in reports for record in (*report, *report.pools)]


if __name__ == "__main__":
  os.environ["IM2JAX_CACHE_DIR"] = sys.argv[1]
  with mock.patch("im2jax._src.planning.tuning.devices.describe", lambda _: MACHINE):
    records("tuned")
