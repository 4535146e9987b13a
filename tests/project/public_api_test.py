"""Pins the public names and signatures, and the dependencies."""

import ast
from collections.abc import Iterator
import configparser
import dataclasses
import graphlib
import inspect
import pathlib
import re
import sys

from absl.testing import absltest, parameterized
from jax import lax

import im2jax
from tests.support.processes import finish, start_python

ROOT = pathlib.Path(__file__).resolve().parents[2]
SOURCES = sorted(ROOT.glob("im2jax/**/*.py"))

UNPUBLISHED = ("jax.interpreters", "jax.experimental")
# All the private attributes and parameters that the package reads.
PRIVATE_TO_JAX = {"_lowerings", "_platform_specific_lowerings", "_trace", "_prim", "_resize"}
PRIVATE_TO_TORCH = {"_schema"}
NOT_JAXS = {"_current_frames", "_make", "_remarks", "_replace"}
NOT_JAXS |= {"_softmax", "_log_softmax", "_to_copy", "_upsample_nearest_exact"}  # ATen's names.
FRAMEWORKS = ("equinox", "flax", "keras", "torch")
TOOLS = [f"jax.experimental.{name}" for name in ("jet", "roofline", "sparse")]
IMPORT_ALONE = """
import sys, jax
rule = lambda: jax.interpreters.mlir._lowerings[jax.lax.conv_general_dilated_p]
before = rule()
import im2jax
print([name for name in sys.argv[1:] if name in sys.modules], rule() is before)
"""

_WINDOWS = "strides=1, padding='VALID', dilation=1"
_LAYOUTS = "layout=None, kernel_layout=None"
_NUMBERS = (
  "x_zero_point=None, w_zero_point=None, precision=None, preferred_element_type=None, **options"
)
_BOUNDARY = "pad_mode='constant', pad_value=None"
_POOLS = f"x, window, *, {_WINDOWS}, layout=None, ceil_mode=False"
FUNCTIONS = {
  "adaptive_avg_pool": "(x, output_shape, *, layout=None)",
  "adaptive_max_pool": "(x, output_shape, *, layout=None, return_indices=False)",
  "deform_conv": (
    f"(x, w, offsets, bias=None, *, mask=None, {_WINDOWS}, groups=1, {_LAYOUTS}, precision=None, "
    "preferred_element_type=None, **options)"
  ),
  "grid_sample": (
    "(x, grid, *, mode='bilinear', padding_mode='zeros', align_corners=False, layout=None)"
  ),
  "avg_pool": f"({_POOLS}, count_padding=True, **options)",
  "max_pool": f"({_POOLS}, return_indices=False, **options)",
  "max_unpool": "(y, indices, spatial_shape, *, layout=None)",
  "col2im": (
    f"(columns, spatial_shape, window, *, {_WINDOWS}, layout=None, pad_mode='constant', "
    "reduce='sum')"
  ),
  "conv": (f"(x, w, bias=None, *, {_WINDOWS}, groups=1, {_LAYOUTS}, {_BOUNDARY}, {_NUMBERS})"),
  "conv_general_dilated": (
    "(lhs, rhs, window_strides, padding, lhs_dilation=None, rhs_dilation=None, "
    "dimension_numbers=None, feature_group_count=1, batch_group_count=1, precision=None, "
    "preferred_element_type=None, out_sharding=None, **options)"
  ),
  "conv_transpose": (
    f"(x, w, bias=None, *, output_padding=0, output_shape=None, {_WINDOWS}, groups=1, "
    f"{_LAYOUTS}, {_NUMBERS})"
  ),
  "decompose": "(fn, **options)",
  "depthwise_conv": (f"(x, w, bias=None, *, {_WINDOWS}, {_LAYOUTS}, {_BOUNDARY}, {_NUMBERS})"),
  "disable": "()",
  "enable": "(*, pooling=None, **options)",
  "enabled": "(*, pooling=None, **options)",
  "explain": "(fn, *, where=None, pooling=None, **options)",
  "freeze": "(fn, *constants, where=None, pooling=None, **options)",
  "from_torch": "(module)",
  "im2col": f"(x, window, *, {_WINDOWS}, layout=None, pad_mode='constant', pad_value=0)",
  "keep_memory": "()",
  "resize": (
    "(image, shape, method, antialias=True, precision=Precision.HIGHEST, *, align_corners=False)"
  ),
  "stream": "(fn, *constants, chunk, axis, where=None, pooling=None, **options)",
  "tiled": f"(fn, *, in_axes, strip=None, max_bytes={2**30}, where=None, pooling=None, **options)",
  "rewrite": "(fn=None, *, where=None, pooling=None, **options)",
}
OTHER_NAMES = ("Record", "Report", "UnreachableConvolutionWarning", "linalg", "ndimage", "tosa")

_TOSA_OPERANDS = "input, weight, bias, input_zp=0, weight_zp=0"
TOSA = {
  **dict.fromkeys(
    ("conv2d", "conv3d", "depthwise_conv2d"),
    f"({_TOSA_OPERANDS}, *, pad, stride, dilation, **options)",
  ),
  "rescale": (
    "(input, multiplier, shift, input_zp=0, output_zp=0, *, out_dtype, "
    "rounding_mode='SINGLE_ROUND')"
  ),
  "transpose_conv2d": f"({_TOSA_OPERANDS}, *, out_pad, stride, **options)",
}

_LINALG_NAMES = """
  conv_1d conv_1d_ncw_fcw conv_1d_nwc_wcf
  conv_2d conv_2d_nchw_fchw conv_2d_nchw_fchw_q
  conv_2d_ngchw_fgchw conv_2d_ngchw_gfchw conv_2d_ngchw_gfchw_q
  conv_2d_nhwc_fhwc conv_2d_nhwc_fhwc_q conv_2d_nhwc_hwcf conv_2d_nhwc_hwcf_q
  conv_2d_nhwgc_gfhwc conv_2d_nhwgc_gfhwc_q
  conv_3d conv_3d_ncdhw_fcdhw conv_3d_ndhwc_dhwcf conv_3d_ndhwc_dhwcf_q
  depthwise_conv_1d_ncw_cw depthwise_conv_1d_nwc_wc depthwise_conv_1d_nwc_wcm
  depthwise_conv_2d_nchw_chw depthwise_conv_2d_nhwc_hwc depthwise_conv_2d_nhwc_hwc_q
  depthwise_conv_2d_nhwc_hwcm depthwise_conv_2d_nhwc_hwcm_q
  depthwise_conv_3d_ncdhw_cdhw depthwise_conv_3d_ndhwc_dhwc depthwise_conv_3d_ndhwc_dhwcm
"""
LINALG = {
  name: f"(input, filter, {'input_zp, filter_zp, ' if name.endswith('_q') else ''}init=None, *, "
  "strides=1, dilations=1, **options)"
  for name in _LINALG_NAMES.split()
}

MODULES = (
  ("_im2jax", im2jax, FUNCTIONS, OTHER_NAMES),
  ("_linalg", im2jax.linalg, LINALG, ()),
  ("_tosa", im2jax.tosa, TOSA, ()),
)


def signature(function) -> str:
  """The signature without its annotations."""
  parameters = inspect.signature(function).parameters.values()
  return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def imports(path: pathlib.Path) -> Iterator[str]:
  """The absolute dotted name of everything that a file imports."""
  package = path.relative_to(ROOT).parent.parts
  for node in ast.walk(ast.parse(path.read_text("utf-8"))):
    if isinstance(node, ast.Import):
      yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
      base = package[: len(package) + 1 - node.level] if node.level else ()
      yield from (".".join(filter(None, (*base, node.module, alias.name))) for alias in node.names)


class PublicApiTest(parameterized.TestCase):
  @parameterized.named_parameters(*MODULES)
  def test_names_and_signatures(self, module, functions, others):
    names = [*functions, *others]
    self.assertCountEqual(module.__all__, names)
    self.assertCountEqual([name for name in vars(module) if not name.startswith("_")], names)
    self.assertEqual({name: signature(getattr(module, name)) for name in functions}, functions)

  def test_the_drop_in_has_every_argument_of_lax(self):
    expected = signature(lax.conv_general_dilated).removesuffix(")") + ", **options)"
    self.assertEqual(signature(im2jax.conv_general_dilated), expected)

  def test_fields(self):
    def fields(cls):
      return {field.name for field in dataclasses.fields(cls)}

    expected = """variant schedule reason input_shape kernel_shape output_shape dtype window strides
      dilation input_dilation groups column_shape column_bytes flops index_map source name
      milliseconds xla_milliseconds gain is_kernel_gradient"""
    self.assertEqual(fields(im2jax.Record), {*expected.split()})
    self.assertEqual(fields(im2jax.Report), {"records", "unreachable", "pools", "filters"})

  def test_version(self):
    self.assertRegex(im2jax.__version__, r"^\d+\.\d+\.\d+((a|b|rc|\.dev)\d+)?$")


class ImportsTest(absltest.TestCase):
  def test_runtime_dependencies_are_what_the_package_imports(self):
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg", "utf-8")
    declared = set(re.findall(r"^[\w.-]+", config["options"]["install_requires"], re.MULTILINE))
    imported = {name.partition(".")[0] for path in SOURCES for name in imports(path)}
    self.assertEqual(declared, imported - {"im2jax", *FRAMEWORKS, *sys.stdlib_module_names})

  def test_importing_loads_no_framework_and_changes_no_rule_of_lax(self):
    self.assertEqual(finish(start_python(IMPORT_ALONE, *FRAMEWORKS, *TOOLS))[0], "[] True\n")

  def test_nothing_uses_private_jax(self):
    borrowed = set()
    for path in SOURCES:
      nodes = [*ast.walk(ast.parse(path.read_text("utf-8")))]
      attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
      names = [*imports(path), *map(ast.unparse, attributes)]
      self.assertEmpty([name for name in names if name.startswith("jax._src")], str(path))
      read = {a.attr for a in attributes if ast.unparse(a.value) != "self"}
      read |= {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
      private = {name for name in read if re.fullmatch(r"_[a-z]\w+", name)}
      borrowed |= {(path.parent.name, name) for name in private - NOT_JAXS}
    self.assertEqual(borrowed, {("jax_compat", name) for name in PRIVATE_TO_JAX | PRIVATE_TO_TORCH})

  def test_unpublished_interfaces_stay_in_one_folder(self):
    users = {p.parent.name for p in SOURCES if any(n.startswith(UNPUBLISHED) for n in imports(p))}
    self.assertEqual(users, {"jax_compat"})

  def test_tests_stand_alone(self):
    for path in ROOT.glob("tests/**/*_test.py"):
      self.assertEmpty([name for name in imports(path) if re.search(r"^tests\..*_test\b", name)])
      self.assertIn("absltest.main()", path.read_text("utf-8"), str(path))

  def test_no_imports_go_round_in_a_circle(self):
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in SOURCES}
    graph = {
      module: modules.keys()
      & {n for name in imports(path) for n in (name, name.rpartition(".")[0])}
      for module, path in modules.items()
    }
    self.assertLen([*graphlib.TopologicalSorter(graph).static_order()], len(modules))


if __name__ == "__main__":
  absltest.main()
