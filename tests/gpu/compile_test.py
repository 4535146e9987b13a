"""Each function compiles for a GPU, into few kernels and bounded memory."""

import re

from absl.testing import absltest, parameterized
import jax
import numpy as np

import im2jax
from tests.support import gpus
from tests.support.gpu_programs import KERNEL, MAPS, PARAMS, PHOTOS, PROGRAMS, array, network

_MACHINES = dict(T4=("T4", 1), H100=("H100", 1), four=("H100", 4))
_MAX_KERNELS = 500
_FOR_CPUS = re.compile(
  r'inlineable|reduce-precision\(|custom_call_target="[^"]*(cpu|onednn|lapack)'
)


def compiled(fn, *types, machine="T4"):
  return jax.jit(fn).lower(*gpus.placed(types, *_MACHINES[machine])).compile()


def size_of(types):
  return sum(t.size * max(4, t.dtype.itemsize) for t in jax.tree.leaves(types))


def weights():
  return [np.ones(t.shape, t.dtype) for t in PARAMS]


class EachFunctionTest(parameterized.TestCase):
  def assert_fits(self, fn, types, machine, open_loops=0):
    program = compiled(fn, *types, machine=machine)
    self.assertNotRegex(text := program.as_text(), _FOR_CPUS)
    self.assertLessEqual(gpus.launches(text).kernels, _MAX_KERNELS)
    self.assertEqual(gpus.launches(text).open_loops, open_loops)
    # `max_column_bytes`, and a few copies of the operands and the result.
    bound = 2**30 + 4 * size_of((types, jax.eval_shape(fn, *types)))
    self.assertLessEqual(program.memory_analysis().temp_size_in_bytes, bound)

  @parameterized.named_parameters(
    (f" {name} on {machine}", name, machine)
    for name in PROGRAMS
    for machine in _MACHINES
    if machine == "T4" or not name.startswith("linalg")  # Those 30 share their code.
  )
  def test(self, name, machine):
    program = PROGRAMS[name]
    self.assert_fits(program.fn, program.types, machine, program.open_loops)
    if program.has_gradient:
      self.assert_fits(program.gradient(), program.types, machine)

  def test_no_function_is_left_out(self):
    run_no_arrays = {"Record", "Report", "UnreachableConvolutionWarning", "decompose", "explain"}
    run_no_arrays |= {"enable", "enabled", "disable", "keep_memory", "from_torch"}
    run_no_arrays |= {"ndimage.generate_binary_structure", "ndimage.iterate_structure"}
    names = {*im2jax.__all__} - {"linalg", "tosa", "ndimage"}
    names |= {f"linalg.{name}" for name in im2jax.linalg.__all__}
    names |= {f"tosa.{name}" for name in im2jax.tosa.__all__}
    names |= {f"ndimage.{n}" for n in im2jax.ndimage.__all__ if n in vars(im2jax.ndimage)}
    below = {"freeze", "tiled", "stream"}
    self.assertEmpty(names - run_no_arrays - below - {name.split()[0] for name in PROGRAMS})


class TransformsTest(parameterized.TestCase):
  @parameterized.parameters(*_MACHINES)
  def test_a_float_network_has_the_kernels_that_it_has_with_lax(self, machine):
    def kernels(fn, *types):
      text = compiled(fn, *types, machine=machine).as_text()
      return gpus.custom_calls(text), gpus.launches(text)

    def gradient(apply):
      return jax.grad(lambda x, params: (apply(x, params) ** 2).sum(), 1)

    for transform in (lambda apply: apply, gradient):
      ours, theirs = (
        kernels(transform(f), PHOTOS, PARAMS) for f in (im2jax.rewrite(network), network)
      )
      self.assertEqual(ours, theirs)
      self.assertIn("__cudnn", ours[0][0])

  @parameterized.parameters(*_MACHINES)
  def test_freeze_and_explain_plan_for_the_arguments_device(self, machine):
    serve = im2jax.freeze(lambda params, x: network(x, params), weights())
    report = im2jax.explain(serve)(*gpus.placed([PHOTOS], *_MACHINES[machine]))
    self.assertEqual({record.schedule for record in report}, {"xla"})
    self.assertNotEqual({record.schedule for record in im2jax.explain(serve)(PHOTOS)}, {"xla"})
    text = compiled(serve, PHOTOS, machine=machine).as_text()
    self.assertNotRegex(text, _FOR_CPUS)
    self.assertLen([name for name in gpus.custom_calls(text) if "cudnn" in name], len(PARAMS))

  @parameterized.parameters(*_MACHINES)
  def test_tiled_keeps_to_max_bytes(self, machine):
    tiled, photos = (
      im2jax.tiled(network, in_axes=(1, None), max_bytes=2**28),
      array(4, 4096, 4096, 3),
    )
    with jax.default_device(gpus.devices(*_MACHINES[machine])[0]):
      traced = jax.jit(tiled).trace(*gpus.placed((photos, PARAMS), *_MACHINES[machine]))
    program = traced.lower().compile()
    self.assertNotRegex(text := program.as_text(), _FOR_CPUS)
    self.assertEqual(gpus.launches(text).open_loops, 0)
    self.assertLess(program.memory_analysis().temp_size_in_bytes, 2**28 + size_of(photos))

  @parameterized.parameters(*_MACHINES)
  def test_a_streams_step(self, machine):
    chunk = array(4, 16, 1920, 3)
    live = im2jax.stream(lambda params, x: network(x, params), weights(), chunk=chunk, axis=1)
    text = compiled(
      lambda x, state: live.step(state, x), chunk, live.init(), machine=machine
    ).as_text()
    self.assertNotRegex(text, _FOR_CPUS)
    self.assertLess(gpus.launches(text).kernels, 100)


class NumbersTest(parameterized.TestCase):
  @parameterized.parameters("conv", "conv full", "conv_transpose", "deform_conv", "rewrite")
  def test_products_have_the_precision_of_a_block_inside_the_function(self, name):
    program = PROGRAMS[name]

    def precise(*arrays):
      with jax.default_matmul_precision("highest"):
        return program.gradient()(*arrays)

    text = jax.jit(precise).lower(*gpus.placed(program.types, "H100")).as_text()
    self.assertNotEmpty(products := re.findall(r"stablehlo\.(?:dot_general|convolution).*", text))
    self.assertEmpty([line for line in products if line.count("HIGHEST") != 2])

  @parameterized.parameters("correlate", "correlate1d", "gaussian_filter1d", "spline_filter")
  def test_no_filter_is_left_to_cudnn(self, name):
    program = PROGRAMS[f"ndimage.{name}"]
    for fn in (program.fn, im2jax.rewrite(program.fn)):
      self.assertNotIn("cudnn", str(gpus.custom_calls(compiled(fn, *program.types).as_text())))

  def test_the_notebooks_blur_becomes_an_fft(self):
    def blur(x, w):
      return im2jax.conv(x, w, padding="SAME", pad_mode="symmetric", layout="HW", fast_math=True)

    self.assertIn(" fft(", compiled(blur, array(512, 512), array(41, 41)).as_text())

  def test_columns_keep_to_max_column_bytes(self):
    program = compiled(lambda x, w: im2jax.conv(x, w, max_column_bytes=2**22), MAPS, KERNEL)
    self.assertLess(program.memory_analysis().temp_size_in_bytes, 2**22 + size_of((MAPS, MAPS)))

  def test_kernels_are_counted_for_each_step_of_a_loop(self):
    def repeated(x):
      return jax.lax.fori_loop(0, 700, lambda _, x: jax.numpy.sin(x[::-1]), x)

    def until_small(x):
      return jax.lax.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, x)

    self.assertBetween(gpus.launches(compiled(repeated, MAPS).as_text()).kernels, 700, 3000)
    self.assertEqual(gpus.launches(compiled(until_small, MAPS).as_text()).open_loops, 1)


if __name__ == "__main__":
  absltest.main()
