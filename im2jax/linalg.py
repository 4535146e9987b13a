"""The 30 named convolutions of MLIR's linalg dialect.

>>> im2jax.linalg.conv_2d_nhwc_hwcf(jnp.ones((1, 16, 16, 4)), jnp.ones((3, 3, 4, 16))).shape
(1, 14, 14, 16)

A name gives the layouts of the input and the filter: F is output features, G groups and M the
multiplier. There is no padding. The result is added to `init`, if given, and has its type. The
`_q` forms subtract two zero points first.
"""

from im2jax._src.conv.linalg import operation as _operation
from im2jax._src.conv.linalg import quantized_operation as _quantized

conv_1d = _operation("conv_1d")
"""Input W and filter W give W."""
conv_2d = _operation("conv_2d")
"""Input HW and filter HW give HW."""
conv_3d = _operation("conv_3d")
"""Input DHW and filter DHW give DHW."""
conv_1d_nwc_wcf = _operation("conv_1d_nwc_wcf")
"""Input NWC and filter WCF give NWF."""
conv_1d_ncw_fcw = _operation("conv_1d_ncw_fcw")
"""Input NCW and filter FCW give NFW."""
conv_2d_nhwc_hwcf = _operation("conv_2d_nhwc_hwcf")
"""Input NHWC and filter HWCF give NHWF."""
conv_2d_nhwc_hwcf_q = _quantized("conv_2d_nhwc_hwcf_q")
"""Input NHWC and filter HWCF, less their zero points, give NHWF."""
conv_2d_nhwc_fhwc = _operation("conv_2d_nhwc_fhwc")
"""Input NHWC and filter FHWC give NHWF."""
conv_2d_nhwc_fhwc_q = _quantized("conv_2d_nhwc_fhwc_q")
"""Input NHWC and filter FHWC, less their zero points, give NHWF."""
conv_2d_nchw_fchw = _operation("conv_2d_nchw_fchw")
"""Input NCHW and filter FCHW give NFHW."""
conv_2d_nchw_fchw_q = _quantized("conv_2d_nchw_fchw_q")
"""Input NCHW and filter FCHW, less their zero points, give NFHW."""
conv_2d_ngchw_fgchw = _operation("conv_2d_ngchw_fgchw")
"""Input NGCHW and filter FGCHW give NGFHW."""
conv_2d_ngchw_gfchw = _operation("conv_2d_ngchw_gfchw")
"""Input NGCHW and filter GFCHW give NGFHW."""
conv_2d_ngchw_gfchw_q = _quantized("conv_2d_ngchw_gfchw_q")
"""Input NGCHW and filter GFCHW, less their zero points, give NGFHW."""
conv_2d_nhwgc_gfhwc = _operation("conv_2d_nhwgc_gfhwc")
"""Input NHWGC and filter GFHWC give NHWGF."""
conv_2d_nhwgc_gfhwc_q = _quantized("conv_2d_nhwgc_gfhwc_q")
"""Input NHWGC and filter GFHWC, less their zero points, give NHWGF."""
conv_3d_ndhwc_dhwcf = _operation("conv_3d_ndhwc_dhwcf")
"""Input NDHWC and filter DHWCF give NDHWF."""
conv_3d_ndhwc_dhwcf_q = _quantized("conv_3d_ndhwc_dhwcf_q")
"""Input NDHWC and filter DHWCF, less their zero points, give NDHWF."""
conv_3d_ncdhw_fcdhw = _operation("conv_3d_ncdhw_fcdhw")
"""Input NCDHW and filter FCDHW give NFDHW."""
depthwise_conv_1d_nwc_wc = _operation("depthwise_conv_1d_nwc_wc")
"""Input NWC and filter WC give NWC."""
depthwise_conv_1d_ncw_cw = _operation("depthwise_conv_1d_ncw_cw")
"""Input NCW and filter CW give NCW."""
depthwise_conv_1d_nwc_wcm = _operation("depthwise_conv_1d_nwc_wcm")
"""Input NWC and filter WCM give NWCM."""
depthwise_conv_2d_nhwc_hwc = _operation("depthwise_conv_2d_nhwc_hwc")
"""Input NHWC and filter HWC give NHWC."""
depthwise_conv_2d_nhwc_hwc_q = _quantized("depthwise_conv_2d_nhwc_hwc_q")
"""Input NHWC and filter HWC, less their zero points, give NHWC."""
depthwise_conv_2d_nchw_chw = _operation("depthwise_conv_2d_nchw_chw")
"""Input NCHW and filter CHW give NCHW."""
depthwise_conv_2d_nhwc_hwcm = _operation("depthwise_conv_2d_nhwc_hwcm")
"""Input NHWC and filter HWCM give NHWCM."""
depthwise_conv_2d_nhwc_hwcm_q = _quantized("depthwise_conv_2d_nhwc_hwcm_q")
"""Input NHWC and filter HWCM, less their zero points, give NHWCM."""
depthwise_conv_3d_ndhwc_dhwc = _operation("depthwise_conv_3d_ndhwc_dhwc")
"""Input NDHWC and filter DHWC give NDHWC."""
depthwise_conv_3d_ncdhw_cdhw = _operation("depthwise_conv_3d_ncdhw_cdhw")
"""Input NCDHW and filter CDHW give NCDHW."""
depthwise_conv_3d_ndhwc_dhwcm = _operation("depthwise_conv_3d_ndhwc_dhwcm")
"""Input NDHWC and filter DHWCM give NDHWCM."""

__all__ = [
  "conv_1d",
  "conv_1d_ncw_fcw",
  "conv_1d_nwc_wcf",
  "conv_2d",
  "conv_2d_nchw_fchw",
  "conv_2d_nchw_fchw_q",
  "conv_2d_ngchw_fgchw",
  "conv_2d_ngchw_gfchw",
  "conv_2d_ngchw_gfchw_q",
  "conv_2d_nhwc_fhwc",
  "conv_2d_nhwc_fhwc_q",
  "conv_2d_nhwc_hwcf",
  "conv_2d_nhwc_hwcf_q",
  "conv_2d_nhwgc_gfhwc",
  "conv_2d_nhwgc_gfhwc_q",
  "conv_3d",
  "conv_3d_ncdhw_fcdhw",
  "conv_3d_ndhwc_dhwcf",
  "conv_3d_ndhwc_dhwcf_q",
  "depthwise_conv_1d_ncw_cw",
  "depthwise_conv_1d_nwc_wc",
  "depthwise_conv_1d_nwc_wcm",
  "depthwise_conv_2d_nchw_chw",
  "depthwise_conv_2d_nhwc_hwc",
  "depthwise_conv_2d_nhwc_hwc_q",
  "depthwise_conv_2d_nhwc_hwcm",
  "depthwise_conv_2d_nhwc_hwcm_q",
  "depthwise_conv_3d_ncdhw_cdhw",
  "depthwise_conv_3d_ndhwc_dhwc",
  "depthwise_conv_3d_ndhwc_dhwcm",
]
