"""The filters of `scipy.ndimage`, with its arguments and conventions."""
