"""Assumed speed-ups from instructions that the processor of the committed timings lacks.

The source is a run of the benchmark's layers on an AMD Zen 5 with JAX 0.10.2, which commit 9eb0512
recorded in `benchmarks/results.json`. The shares are measured over estimated time for the layers
that are mostly a library's multiply-adds, relative to the same ratio for the run's other layers.
"""

SHARES = {
  "avx512": {
    **dict.fromkeys(("YNNPACK's multiply-adds, float32", "YNNPACK: multiply-adds, float32"), 0.6),
    **dict.fromkeys(("YNNPACK: multiply-adds, float64", "oneDNN: blocked multiply-adds"), 0.6),
    **dict.fromkeys(("Eigen's multiply-adds, float32", "Eigen: multiply-adds, float32"), 0.6),
  },
  "vnni": dict.fromkeys(("YNNPACK's multiply-adds, int8", "YNNPACK: multiply-adds, int8"), 0.4),
}
"""For each of `Machine.instructions`, the terms that it speeds up, and the factor on their cost."""

BFLOAT16_SHARE = 0.5
"""A native bfloat16 multiply-add's time, over a float32's. Its instruction does two at once."""
