"""The description of one convolution, as `explain` lists it and `where` receives it."""

import dataclasses

import numpy as np

from im2jax._src.ops.record import BaseRecord, Summary
from im2jax._src.windows.geometry import Variant

FFT_HINT = "; with fast_math=True an FFT would be several times faster"
KERNEL_HINT = "; its kernel is copied into another layout"
IMAGES_HINT = "; its images are copied into another layout"

# A reason may end in these hints. The table says each once, for all the layers that have it.
_ADVICE = {
  FFT_HINT: "With fast_math=True an FFT would be several times faster",
  KERNEL_HINT: "Each call copies a kernel into another layout, which freeze would do once,",
  IMAGES_HINT: "Each call copies images into another layout, which channels-last ones would avoid,",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record(BaseRecord):
  """One convolution.

  Attributes:
    variant: `"dense"`, `"grouped"`, `"depthwise"`, `"transposed"`, `"quantized"` or `"deformable"`.
    schedule: what will run on the default backend; `"xla"` where XLA's convolution is kept.
    reason: why, in a few words.
    input_shape: the input's shape, in its own layout.
    kernel_shape: the kernel's shape, in its own layout.
    output_shape: the result's shape.
    dtype: the input's type.
    window: the kernel's spatial sizes.
    strides: the step between windows on each spatial axis.
    dilation: the step between a window's taps on each spatial axis.
    input_dilation: the step between input pixels: a transposed convolution's strides.
    groups: the number of feature or batch groups.
    column_shape: the shape of the whole column tensor.
    column_bytes: the largest column buffer that the schedule makes.
    flops: two for each multiply-add.
    index_map: column index to padded input index, in MLIR's affine syntax.
    source: the calling file and line.
    name: the enclosing name scopes, such as Flax's `block_3/Conv_0`.
    milliseconds: with `strategy="tuned"`, the measured time of the schedule.
    xla_milliseconds: the same for XLA's convolution.
  """

  variant: Variant
  schedule: str
  reason: str
  input_shape: tuple[int, ...]
  kernel_shape: tuple[int, ...]
  output_shape: tuple[int, ...]
  dtype: np.dtype
  window: tuple[int, ...]
  strides: tuple[int, ...]
  dilation: tuple[int, ...]
  input_dilation: tuple[int, ...]
  groups: int
  column_shape: tuple[int, ...]
  column_bytes: int
  flops: int
  index_map: str
  source: str
  name: str = ""
  milliseconds: float | None = None
  xla_milliseconds: float | None = None

  def _summary(self) -> Summary:
    reason, advice = self.reason, [text for hint, text in _ADVICE.items() if hint in self.reason]
    for hint in _ADVICE:
      reason = reason.replace(hint, "")
    details = f"columns {'x'.join(map(str, self.column_shape))}: {self.index_map}"
    return Summary(self.variant, reason, details, self.column_bytes, self.flops, advice)
