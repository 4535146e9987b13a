"""All the terms that a schedule's work may have. Each line says what one unit of it is.

"Lanes" are the places in a vector register. Idle lanes fill a row up to whole vectors, and
remainders are what is left of a row after its whole vectors. "Unshared" work is the first part of
some parallel work, which is too small for a second thread.
"""

_MEMORY = {
  "calls": "a call of a compiled program",
  "passes": "a loop over an array",
  "unshared bytes": "a byte that a pass writes before it gets a second thread",
  "bytes of data": "a byte of the operands or the result",
  "bytes of data past the cache": "such a byte, beyond what the last cache holds",
  "bytes past the cache": "a temporary byte that leaves the cache before it is read",
  "bytes of buffers": "a temporary byte",
  "bytes freshly mapped": "a byte of a block so large that glibc maps it anew in each call",
  "bytes written in a loop": "a byte of a result that is joined from tiles",
  "copied bytes": "a byte that is padded, sliced, gathered or converted",
  "moved bytes": "a byte that is transposed",
  "moved runs": "a contiguous run of elements that a transpose keeps together",
  "runs moved far": "such a run, in a transpose that outgrows the cache",
  "widened weights": "a 16-bit weight that becomes a float32",
  "picked weights": "a weight that is gathered into a smaller kernel",
}

_PRODUCTS = {
  "vector multiply-adds, real": "a multiply-add in a product with a single row or column",
  "vector multiply-adds, complex": "the same, for complex numbers",
  "vector multiply-adds, int8": "the extra cost of widening such a multiply-add's operands",
  "vector bytes": "a byte of the matrix in such a product",
  **{
    f"YNNPACK's multiply-adds, {t}": "a multiply-add of a matrix product"
    for t in ("float32", "int8")
  },
  **{
    f"Eigen's multiply-adds, {t}": "the same, for other types or a transposed matrix"
    for t in ("float32", "float64", "complex64", "int32")
  },
  **{
    f"{library} {name}": meaning
    for library in ("YNNPACK's", "Eigen's")
    for name, meaning in {
      "unshared multiply-adds": "a multiply-add in the part of a product that one thread does",
      "rows": "a row of the result",
      "results": "an element of the result",
      "ragged results": "such an element, in a row that does not fill whole vectors",
      "left elements": "an element of the left matrix",
      "right bytes": "a byte of the right matrix, which is packed in each call",
    }.items()
  },
  "YNNPACK's idle right bytes": "a byte of padding in the packed right matrix",
  "YNNPACK's multiply-adds of few results": "a multiply-add for a result too small to share",
  "YNNPACK's spilled multiply-adds": "a multiply-add whose right matrix outgrows a core's cache",
  "YNNPACK's transposed right bytes": "a byte of a right matrix contracted on its last axis",
  "YNNPACK's transposed multiply-adds": "the extra cost of a multiply-add with such a matrix",
  "YNNPACK's right bytes past the cache": "a byte of a right matrix that outgrows the last cache",
  "Eigen's idle lanes": "a byte's worth of idle lanes, for each left element",
  "batched products": "a product in a batch of them",
  "batched operand bytes": "a byte of its operands",
  "batched idle lanes": "a byte's worth of its idle lanes, for each left element",
  "batched results": "an element of its result",
}

_COLUMNS = {
  "gathered pixels": "the channels of a pixel, gathered as one slice",
  "gathered lines": "a line of a window, gathered as one slice",
  "gathered short runs": "one of the first 32 elements of a slice",
  "gathered weights": "an element of the columns of a kernel",
  "sliced group bytes": "a byte of the input, sliced out for one group",
  "transposed cotangents": "an element of a cotangent's tile that is transposed",
  "summed tiles": "an element of a tile's product that is added to the total",
  "bytes multiplied into planes": "a byte of the input, as the right matrix",
  "padded planes": "a byte of those products that is padded",
  "summed planes": "an element of them that is added to an output",
  "interleaved runs": "the features of one pixel of a phase, put in their place",
  "interleaved bytes past the cache": "a byte of those, in a result that outgrows the cache",
}

_TAPS = {
  **{
    f"tap {name} along {axis}": f"{meaning}, where the lanes are {axis}"
    for axis in ("features", "groups", "rows")
    for name, meaning in (("products", "a 32-bit product"), ("remainders", "one in a remainder"))
  },
  "ragged tap products": "a product in a run of some vectors and a remainder",
  "tap runs": "the products of one tap along the innermost axis",
  "tap outputs": "an element of the result",
  "strided tap products": "a product, times the logarithm of the step between its lanes",
  "spilled tap products": "a product in a sum with more terms than there are registers",
  "spilled tap runs": "a run in such a sum",
  "unshared tap products": "a product in the part of a pass that one thread does alone",
  "looped tap products": "a product of many channels, in a loop over blocks of taps",
  "bytes copied for blocks of taps": "a byte of the input that such a block reads",
  "rereads of planes": "a product whose planes have left the cache since the last feature",
  "rereads of weights": "a product whose weights have left the cache since the last pixel",
  "padded holes": "a byte of a copy of the input with holes",
  **{
    f"complex {reads} tap products": f"a complex product whose lanes are {reads}"
    for reads in ("broadcast", "contiguous", "strided")
  },
  "complex tap runs": "a run of complex products",
  "gathered tap products": "a product whose pixel is gathered",
  "gathered tap runs": "such a pixel",
  "gathered tap remainders": "a product in a remainder of such a pixel",
  "spilled gathered taps": "such a product in a sum of many",
  "steps of partial sums": "a step of the loop of `tap sums`",
  "reads for partial sums": "a pixel that it gathers",
  "summed products, real": "a 32-bit product that it adds",
  "summed products, complex": "the same, for complex numbers",
  "summed products in thin strips": "such a product, divided by min(rows, taps) of its strip",
  "runs of summed products": "those along the innermost axis",
  "reduced partial sums": "a partial sum that is added up at the end",
}

_TRANSFORMS = {
  "polyphase: pixels": "an element of the input that is gathered into blocks",
  "polyphase: columns": "an element of the columns of those",
  "polyphase: multiply-adds": "a multiply-add in the matrix products of those columns",
  "polyphase: fused products": "a multiply-add that needs no columns",
  "polyphase: results": "an element of the result, put in its place",
  "transforms": "a convolution by FFT",
  "butterflies": "a point of a transform, times the logarithm of its length",
  "short transforms": "a transform along the shortest axis",
  "points of long transforms": "a point of a transform that outgrows the cache",
  "summed products of spectra": "a product of two spectra at one frequency",
  "contracted products of spectra": "the same, in a matrix product",
  "steps of Winograd": "the transform of one axis of some patches",
  "pixels at points": "a pixel that such a transform writes",
  "bytes at points": "a byte of those",
  "weights at points": "a byte of the transformed kernel",
}

_ONEDNN = {
  "calls": "a call",
  "weights": "a weight, which it packs in each call",
  "results": "an element of the result",
  "lanes of short rows": "a lane of a multiply-add, divided by the length of a result's row",
  **{
    f"{kernel} {name}": f"{meaning}, in its kernel for {kernel} groups"
    for kernel in ("blocked", "ragged")
    for name, meaning in {
      "multiply-adds": "a 32-bit multiply-add",
      "idle lanes": "an idle lane",
      "lanes of few channels": "a lane, divided by the number of channels",
      "lanes of long windows": "a lane of a window of over 16 taps",
    }.items()
  },
}

_XLA_AMOUNTS = {
  "rows": "a pixel of the result",
  "results": "an element of the result",
  "lines": "a line of a window",
  "pixels": "a pixel of a window",
  "inputs": "an element of a window",
  "multiply-adds": "a multiply-add",
  "idle lanes": "an idle lane of features, for each element of a window",
  "remainders": "an element in the remainder of a pixel",
  "padded inputs": "an element of a window, in a layer with padding",
  "padded inputs of planes": "the same, where the window has several axes",
  "dilated inputs": "an element of a window, in a layer with dilation or holes",
  "inputs of large kernels": "an element of a window whose kernel outgrows a core's cache",
  "multiply-adds of short rows": "a multiply-add, divided by the length of a result's row",
  "features at pixels": "a feature, for each pixel of a window",
  "features past the cache": "one of those, where all of them outgrow the cache",
  "odd pixels": "a pixel of an odd number of channels, in a narrow block of features",
  "ragged pixels of int8": "a pixel whose int8 channels are no multiple of 4",
  "steps": "a multiply-add on a real pixel",
  "looped steps": "such a multiply-add, in a sum too long to unroll",
  "padded steps": "such a multiply-add, in a layer with padding",
  "steps on holes": "a tap that lands on a hole",
  "swapped steps": "a multiply-add with the input and the kernel exchanged",
}

XLA_KERNELS = {
  "YNNPACK": (
    *("rows", "results", "inputs", "idle lanes", "padded inputs of planes"),
    *("multiply-adds of short rows", "odd pixels", "ragged pixels of int8"),
    "inputs of large kernels",
  ),
  "grouped YNNPACK": (
    *("lines", "multiply-adds", "idle lanes", "padded inputs", "features at pixels"),
    "odd pixels",
  ),
  "Eigen lines": ("lines", "inputs", "padded inputs", "padded inputs of planes"),
  "Eigen patches": (
    *("rows", "lines", "inputs", "padded inputs", "idle lanes", "remainders"),
    "inputs of large kernels",
  ),
  "Eigen scalars": ("lines", "pixels", "inputs"),
  "Eigen scatter": ("pixels", "inputs", "features at pixels", "features past the cache"),
  "Eigen volumes": ("rows", "inputs", "dilated inputs", "remainders"),
  "naive loop": ("steps", "looped steps", "padded steps", "steps on holes"),
  "swapped loop": ("multiply-adds", "swapped steps"),
}
"""XLA:CPU's kernels for convolutions, and which of the amounts above each pays for."""

_XLA = {
  **{f"{k}: {name}": _XLA_AMOUNTS[name] for k, names in XLA_KERNELS.items() for name in names},
  **{f"{k}: calls": "a group" for k in ("YNNPACK", "grouped YNNPACK", "Eigen", "Eigen volumes")},
  **{f"{k}: weights": "a weight" for k in ("YNNPACK", "grouped YNNPACK", "Eigen", "XLA's loops")},
  **{f"YNNPACK: multiply-adds, {t}": "a multiply-add" for t in ("float32", "float64", "int8")},
  "YNNPACK: weights past the cache": "a weight of a kernel that outgrows the last cache",
  "YNNPACK: unshared multiply-adds": "a multiply-add in the part of a layer that one thread does",
  "YNNPACK: bytes of columns": "a byte of the columns of a layer without padding",
  "Eigen: multiply-adds, float32": "a multiply-add in any of Eigen's kernels",
  "Eigen: unshared multiply-adds": "a multiply-add in the part of a layer that one thread does",
  "XLA's 1x1 multiply-adds": "a multiply-add's extra cost in a 1x1 layer, over a matrix product",
}

_POOLS = {
  "pool: results": "an element that a pass writes",
  "pool: contiguous reads": "a 32-bit read of a sum or an extreme",
  "pool: strided reads": "the same, with a stride along the innermost axis",
  "pool: compared reads": "a read in the search for the winning tap",
  "pool: spread reads": "a read of a cotangent",
  "pool: spread runs": "those along the innermost axis",
  "pool: widened reads": "a read of a 16-bit float",
  "XLA's pool: calls": "a call",
  "XLA's pool: inputs": "an element of the input",
  "XLA's pool: reads": "an element of a window",
  "XLA's pool: padded reads": "the same, in a pool with padding",
  "XLA's pool: rounded reads": "the same, in an extreme of 16-bit floats",
  "XLA's pool: reads of whole axes": "the same, in a plain reduction",
  "XLA's pool: scatters": "a window of an extreme's gradient",
  "XLA's pool: scattered reads": "an element of such a window",
  "XLA's pool: cleared inputs": "an element of that gradient",
}

TERMS = _MEMORY | _PRODUCTS | _COLUMNS | _TAPS | _TRANSFORMS | _XLA | _POOLS
TERMS |= {f"oneDNN: {name}": meaning for name, meaning in _ONEDNN.items()}
