"""Seeded random calls of SciPy's interpolation, and a deformable convolution by its definition."""

import itertools
import warnings

import numpy as np
import scipy.ndimage

from im2jax import ndimage

NAMES = ("map_coordinates", "affine_transform", "shift", "zoom", "rotate", "spline_filter")
MODES = (
  *("constant", "grid-constant", "nearest", "mirror", "reflect", "grid-mirror"),
  *("wrap", "grid-wrap"),
)


def assert_matches_scipy(name, seed):
  rng = np.random.default_rng([seed, *name.encode()])
  mode, order = MODES[seed % 8], int(rng.integers(2 if "filter" in name else 0, 6))
  # On a short axis that is reflected, SciPy's spline misses the pixels.
  is_reflected = order > 1 and (mode in ("reflect", "grid-mirror") or "filter" in name)
  sizes = [1, 11, 14] if is_reflected else [1, 2, 5, 14]
  shape = rng.choice(sizes, rng.choice([2, 2, 3] if name == "rotate" else [1, 2, 2, 3]))
  rank, dtype = len(shape), rng.choice([np.float32, np.float32, np.uint8, np.int16])
  x = (rng.random(shape) * 200).astype(dtype)
  # Quarters lie on pixels, on borders and on ties. Some lie far outside.
  places = rng.integers(-60, 120, (rank, 3, 25)) / 4 + rng.choice([0, 0, 0.01, 1000.3], (3, 25))
  matrix = rng.integers(-8, 9, (rank, rank) if seed % 3 else rank) / 4 + 1 / 64
  arguments = dict(
    map_coordinates=[places],
    affine_transform=[matrix, rng.normal(size=rank) * 2, rng.choice([0, 4, 6, 9], rank)],
    shift=[places[:, 0, 0] / 4],
    zoom=[rng.choice([0.5, 1, 2, 3], rank) + 0.1],
    rotate=[rng.choice([90, -180, 33.3, 1000.5]), rng.permutation(rank)[:2], seed % 2 == 0],
  ).get(name, [])
  keywords = dict(order=order, mode=mode)
  if "filter" in name:
    keywords |= dict(output=np.float32)
  else:
    keywords |= dict(cval=7.0, prefilter=rng.random() < 0.8)
    keywords |= dict(grid_mode=seed % 3 == 0 or mode == "constant") if name == "zoom" else {}
  with warnings.catch_warnings(action="ignore"):
    actual, expected = (
      getattr(m, name)(x, *arguments, **keywords) for m in (ndimage, scipy.ndimage)
    )
  about = f"{name} of {x.dtype}{x.shape} with {keywords} and {arguments}"
  assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), about
  # A tie may round to either integer.
  tolerance = 1 if expected.dtype.kind in "iu" and order else 3e-6 * abs(expected).max(initial=200)
  np.testing.assert_allclose(np.float64(actual), expected, 0, tolerance, err_msg=about)


def random_deformable(seed):
  """`(x, w, offsets, mask)`, channels-first, and the keywords."""
  rng = np.random.default_rng(seed)
  rank, groups, parts = 1 + seed % 3, int(rng.choice([1, 1, 2, 3])), int(rng.choice([1, 1, 2, 3]))
  sizes, window = rng.choice([1, 4, 6], rank), rng.choice([1, 2, 3], rank)
  strides, dilation = rng.integers(1, 3, (2, rank))
  padding = window // 2 * dilation + rng.integers(0, 2, rank)
  outputs = (sizes + 2 * padding - (window - 1) * dilation - 1) // strides + 1
  batch, taps = rng.choice([1, 3]), window.prod()
  offsets = rng.normal(size=(batch, parts * taps * rank, *outputs))
  offsets *= rng.choice([1, 1, 2, 50], offsets.shape)
  arrays = (
    rng.normal(size=(batch, 6, *sizes)),
    rng.normal(size=(groups * 2, 6 // groups, *window)),
    offsets,
    rng.random((batch, parts * taps, *outputs)),
  )
  keywords = dict(strides=strides.tolist(), dilation=dilation.tolist(), padding=padding.tolist())
  return [*map(np.float32, arrays)], keywords | dict(groups=groups, layout="NC" + "DHW"[-rank:])


def deform_conv(
  xp, map_coordinates, x, w, offsets, mask, *, strides, dilation, padding, groups, **_
):
  """`map_coordinates` reads one channel of one image linearly, with zeros past its edge."""
  (batch, channels), window, outputs = x.shape[:2], w.shape[2:], offsets.shape[2:]
  taps, rank = [*itertools.product(*map(range, window))], len(window)
  offsets = offsets.reshape(batch, -1, len(taps), rank, *outputs)
  mask, parts = mask.reshape(batch, -1, len(taps), *outputs), offsets.shape[1]
  corners = np.indices(outputs).T * strides - padding
  plain = np.stack([(corners + np.multiply(tap, dilation)).T for tap in taps], 1)

  def columns(n, c):
    part = c * parts // channels
    return map_coordinates(x[n, c], [*(plain + offsets[n, part].swapaxes(0, 1))]) * mask[n, part]

  read = xp.stack([columns(n, c) for n in range(batch) for c in range(channels)])
  read = read.reshape(batch, groups, -1, *outputs)
  y = xp.einsum("ngk...,gfk->ngf...", read, w.reshape(groups, len(w) // groups, -1))
  return y.reshape(batch, len(w), *outputs)
