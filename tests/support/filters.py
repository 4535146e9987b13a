"""Seeded random calls of `scipy.ndimage`'s filters, and ours beside them."""

import numpy as np
import scipy.ndimage

import im2jax

MODES = ("reflect", "constant", "nearest", "mirror", "wrap")
TYPES = (*[np.float32] * 4, np.uint8, np.int16, np.int32, np.bool_)
OURS = [name for name in im2jax.ndimage.__all__ if name in vars(im2jax.ndimage)]
FILTERS = [
  name
  for name in OURS
  if getattr(im2jax.ndimage, name).__module__.endswith(
    ("correlation", "boxes", "gaussians", "order", "grey", "generic")
  )
]
ORDER = [n for n in FILTERS if getattr(im2jax.ndimage, n).__module__.endswith(("order", "grey"))]


def random_call(name, seed):
  """The input and the keywords."""
  rng = np.random.default_rng([seed, *name.encode()])

  def pick(*choices):
    return choices[rng.integers(len(choices))]

  shape = [pick(1, 4, 7, 9) for _ in range(pick(1, 2, 2, 3))]
  dtype = pick(*TYPES[: None if name in ORDER and "morpho" not in name else -1])
  x = rng.integers(
    0 if dtype in (np.uint8, np.bool_) else -90, 2 if dtype == np.bool_ else 90, shape
  )
  x = (x + (rng.random(shape) if dtype == np.float32 else 0)).astype(dtype)
  keywords = dict(mode=pick(*MODES), cval=pick(0.0, 1, 3.5 if dtype == np.float32 else 1))
  keywords["output"] = pick(None, None, np.float32)
  axes = pick(None, tuple(rng.permutation(x.ndim)[: pick(1, 2, 3)]))
  if axes and ("tophat" in name or "morpho" in name):  # SciPy mirrors origins in this order.
    axes = tuple(sorted(axes))
  if name.endswith(("1d", "sobel", "prewitt")):
    axes, keywords["axis"] = None, int(rng.integers(-x.ndim, x.ndim))
  else:
    keywords["axes"] = axes
  window = [pick(1, 2, 3, 3, 4, 5) for _ in range(1 if "1d" in name else len(axes or shape))]
  if "gaussian" in name:
    keywords |= dict(sigma=pick(0.6, 1.5), truncate=pick(2.0, 4.0))
    if "magnitude" in name:  # Squares would magnify what integers lose in each pass.
      return x, keywords | dict(output=np.float32)
    return x, keywords | ({} if "laplace" in name else dict(order=pick(0, 0, 1, 2, 3)))
  if "morpho" in name:  # SciPy ignores a type there.
    keywords["output"] = None
  if name in ("sobel", "prewitt", "laplace"):
    return x, keywords
  origin = rng.integers(-(min(window) // 2), (min(window) + 1) // 2, len(window)).tolist()
  keywords["origin"] = origin[0] if "1d" in name or pick(True, False, False) else origin
  if name.startswith("co"):
    return x, keywords | dict(weights=rng.integers(-2, 3, window) / pick(1, 4))
  if name.startswith("uniform") or "1d" in name or pick(True, False):
    keywords["size"] = window[0] if "1d" in name else window
  else:
    keywords["footprint"] = rng.random(window) < 0.7
    keywords["footprint"].flat[0] = True
    if name.startswith("grey") and axes is None and dtype != np.bool_ and pick(True, False):
      keywords["structure"] = rng.integers(-9, 9, window) / pick(1, 2)
  if name == "rank_filter":
    count = int(np.sum(keywords.get("footprint", np.ones(window))))
    keywords["rank"] = pick(0, -1, int(rng.integers(-count, count)))
  extra = dict(
    percentile_filter=dict(percentile=pick(0, 100, -20, 37.5)),
    generic_filter=dict(function=pick(lambda v: v.max() - v[0], lambda v: v[v.argmin()])),
  )
  return x, keywords | extra.get(name, {})


def assert_matches_scipy(name, x, keywords):
  actual = np.asarray(getattr(im2jax.ndimage, name)(x, **keywords))
  if "filter" in name and name in ORDER and x.ndim == 1 and "footprint" in keywords:
    # SciPy's rank filter for vectors ignores holes in a footprint, but that for images does not.
    flat = dict(
      footprint=keywords["footprint"][None], origin=np.r_[0, keywords["origin"]], axes=None
    )
    expected = getattr(scipy.ndimage, name)(x[None], **keywords | flat)[0]
  else:
    expected = getattr(scipy.ndimage, name)(x, **keywords)
  about = f"{name} of {x.dtype}{x.shape} with {keywords}"
  assert actual.dtype == expected.dtype, about
  if name in ORDER:
    np.testing.assert_array_equal(actual, expected, about, strict=True)
  elif actual.dtype == np.float32:
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-4, err_msg=about, strict=True)
  else:  # Each pass may be off by 1, and results wrap.
    errors = (actual - expected).astype(f"i{actual.itemsize}")
    assert abs(errors).max() <= (x.ndim**2 if "gaussian" in name else 0), about
