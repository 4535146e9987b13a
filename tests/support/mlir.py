"""Transforms and executes MLIR with LLVM's own command-line tools."""

import functools
import pathlib
import shutil
import subprocess

import numpy as np

_VERSION = 22
_INSTALL = f"On Debian, install mlir-{_VERSION}-tools and libmlir-{_VERSION}."
_TOSA_TO_LINALG = (
  "func.func(tosa-optional-decompositions,tosa-to-linalg-named,tosa-to-linalg,"
  "tosa-to-arith{include-apply-rescale=true},tosa-to-tensor,canonicalize)"
)
_LINALG_TO_LLVM = (
  "one-shot-bufferize{bufferize-function-boundaries},convert-linalg-to-loops,"
  "expand-strided-metadata,lower-affine,convert-scf-to-cf,convert-to-llvm,"
  "reconcile-unrealized-casts"
)


def element_type(dtype):
  dtype = np.dtype(dtype)
  assert dtype.kind in "if", f"MLIR's convolutions take signed integers and floats, not {dtype}."
  return f"{dtype.kind}{8 * dtype.itemsize}"


def tensor_type(array):
  return f"tensor<{'x'.join([*map(str, array.shape), element_type(array.dtype)])}>"


def type_of(array):
  """A scalar's type for an array without axes, or else a tensor's."""
  return tensor_type(array) if array.ndim else element_type(array.dtype)


def constant(array):
  """An attribute with its type. Hexadecimal keeps every bit."""
  if not array.ndim:
    return f"{array.item()} : {type_of(array)}"
  return f'dense<"0x{array.tobytes().hex()}"> : {type_of(array)}'


def function(body, operands, result):
  """`body` reads the `operands` by name and defines `%result`, of the type of `result`."""
  parameters = ", ".join(f"%{name}: {type_of(array)}" for name, array in operands.items())
  return f"""
    func.func @subject({parameters}) -> {type_of(result)} {{
      {body}
      return %result : {type_of(result)}
    }}"""


def linalg_op(name, operands, strides=None, dilations=None):
  """A body that applies a named operation. The last operand is its `init`."""
  *inputs, (init, result) = operands.items()
  attributes = ", ".join(
    f"{key} = dense<{list(value)}> : tensor<{len(value)}xi64>"
    for key, value in (("strides", strides), ("dilations", dilations))
    if value is not None
  )
  names = ", ".join(f"%{name}" for name, _ in inputs)
  types = ", ".join(type_of(array) for _, array in inputs)
  return (
    f"%result = linalg.{name} {{{attributes}}} ins({names} : {types}) "
    f"outs(%{init} : {type_of(result)}) -> {type_of(result)}"
  )


def execute(body, operands, result, *, tosa=False):
  """Compiles `function(body, operands, result)` to loops, runs it and returns its result."""
  bits = f"i{8 * result.dtype.itemsize}"
  flat = f"tensor<{result.size}x{element_type(result.dtype)}>"
  constants = "\n".join(f"%{name} = arith.constant {constant(v)}" for name, v in operands.items())
  names = ", ".join(f"%{name}" for name in operands)
  types = ", ".join(map(type_of, operands.values()))
  program = f"""
    func.func private @printI64(i64)
    func.func private @printNewline()
    {function(body, operands, result)}
    func.func @main() {{
      {constants}
      %result = call @subject({names}) : ({types}) -> {type_of(result)}
      %flat = tensor.collapse_shape %result [{list(range(result.ndim))}]
        : {type_of(result)} into {flat}
      %zero = arith.constant 0 : index
      %one = arith.constant 1 : index
      %size = arith.constant {result.size} : index
      scf.for %i = %zero to %size step %one {{
        %value = tensor.extract %flat[%i] : {flat}
        %bits = arith.bitcast %value : {element_type(result.dtype)} to {bits}
        %wide = arith.extsi %bits : {bits} to i64
        func.call @printI64(%wide) : (i64) -> ()
        func.call @printNewline() : () -> ()
      }}
      return
    }}"""
  passes = f"{_TOSA_TO_LINALG},{_LINALG_TO_LLVM}" if tosa else _LINALG_TO_LLVM
  lowered = _run(_tool("mlir-opt"), f"--pass-pipeline=builtin.module({passes})", text=program)
  flags = ("-e", "main", "-entry-point-result=void", f"-shared-libs={_runner_library()}")
  printed = _run(_tool("mlir-runner"), *flags, text=lowered)
  values = np.array(printed.split(), np.int64).astype(f"i{result.dtype.itemsize}")
  return values.view(result.dtype).reshape(result.shape)


def img2col(name, source):
  """`source` after MLIR's img2col pass has rewritten its `linalg.<name>`."""
  schedule = f"""
    module attributes {{transform.with_named_sequence}} {{
      transform.named_sequence @__transform_main(%root: !transform.any_op {{transform.readonly}}) {{
        %op = transform.structured.match ops{{["linalg.{name}"]}} in %root
          : (!transform.any_op) -> !transform.any_op
        %columns, %result = transform.structured.convert_conv2d_to_img2col %op
          : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
        transform.yield
      }}
    }}"""
  flags = ("--transform-interpreter", "--mlir-print-local-scope")
  return _run(_tool("mlir-opt"), *flags, text=source + schedule)


@functools.cache
def _tool(name):
  path = shutil.which(f"{name}-{_VERSION}") or shutil.which(name)
  assert path, f"Neither {name}-{_VERSION} nor {name} is on PATH. {_INSTALL}"
  version = _run(path, "--version")
  assert f"version {_VERSION}." in version, f"{path} is not MLIR {_VERSION}: {version}{_INSTALL}"
  return path


@functools.cache
def _runner_library():
  # LLVM installs bin/ and lib/ side by side; what is on PATH may be a link into them.
  prefix = pathlib.Path(_tool("mlir-runner")).resolve().parents[1]
  patterns = (f"lib*/libmlir_c_runner_utils{suffix}" for suffix in (".so*", "*.dylib"))
  found = sorted(path for pattern in patterns for path in prefix.glob(pattern))
  assert found, f"libmlir_c_runner_utils is not under {prefix}. {_INSTALL}"
  return found[0]


def _run(*command, text=""):
  done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)
  # A diagnostic quotes its line, which may hold a whole array.
  errors = "\n".join(line[:400] for line in done.stderr.splitlines())
  assert done.returncode == 0, f"{command[0]} exited with {done.returncode}:\n{errors}"
  return done.stdout
