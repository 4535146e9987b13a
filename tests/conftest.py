"""Marks the tests that compile for longest. `make slow` runs those, and `make test` not."""

import pytest

_SLOW = (
  "api/boundaries_test.py::BareArraysTest::test_each_function",
  "api/general_test.py::DefinitionTest::test_random_geometry",
  "api/keep_memory_test.py::KeepMemoryTest::test_a_large_result",
  "api/resize_test.py::ResizeTest::test_a_long",
  "api/resize_test.py::ResizeTest::test_a_result_that_is_too_large",
  "api/resize_test.py::ResizeTest::test_sharded_rows",
  "api/resize_test.py::ResizeTest::test_values_and_gradient",
  "api/resize_test.py::ResizeTest::test_weights_that_are_too_many",
  "convolution/distributed_test.py",
  "convolution/export_test.py",
  "convolution/fast_math_test.py",
  "convolution/halos_test.py::BoundariesTest",
  "convolution/halos_test.py::HalosTest::test_random_program",
  "convolution/halos_test.py::HalosTest::test_the_persistent_cache",
  "convolution/onednn_test.py::OneDnnTest::test_a_second_process",
  "convolution/onednn_test.py::OneDnnTest::test_held_to_avx2",
  "convolution/polyphase_test.py::PolyphaseTest::test_random_geometry",
  "convolution/schedules_test.py::CandidatesTest::test_a_costly_input",
  "convolution/schedules_test.py::CandidatesTest::test_a_sharded_batch",
  "convolution/schedules_test.py::CandidatesTest::test_few_rows",
  "convolution/schedules_test.py::CandidatesTest::test_gradients",
  "convolution/schedules_test.py::CandidatesTest::test_random_geometry",
  "convolution/schedules_test.py::CandidatesTest::test_types",
  "convolution/schedules_test.py::CandidatesTest::test_values_and_reach_of_nans_phases_in",
  "convolution/schedules_test.py::CandidatesTest::test_values_and_reach_of_nans_rational",
  "convolution/size_test.py",
  "convolution/symbolic_test.py",
  "convolution/tuned_test.py::TunedTest::test_another_process",
  "jax_compat/optional_hooks_test.py",
  "ndimage/integers_test.py::MorphologyTest::test_nothing_wraps",
  "ndimage/scipy_test.py::SciPyTest::test_methods_for_long_windows",
  "ndimage/size_test.py::SizeTest::test_a_gradient",
  "ndimage/transforms_test.py",
  "planning/cost_test.py::FitTest",
  "planning/machine_test.py::CoresTest::test_a_sum_of_taps",
  "pooling/schedules_test.py",
  "pooling/transforms_test.py::RewriteTest::test_a_sharded_batch",
  "project/benchmarks_test.py::BenchmarksTest::test_channels_first",
  "project/benchmarks_test.py::BenchmarksTest::test_no_import",
  "project/portable_test.py",
  "sampling/layers_test.py::TransformsTest",
  "sampling/splines_test.py::SplinesTest::test_more_taps",
  "sampling/splines_test.py::SplinesTest::test_traced_arguments",
  "transforms/switch_test.py::SwitchTest::test_the_persistent_cache",
)


def pytest_collection_modifyitems(items):
  for item in items:
    if item.nodeid.removeprefix("tests/").startswith(_SLOW):
      item.add_marker(pytest.mark.slow)
  # By far the longest test starts first, so that no worker waits for it at the end.
  items.sort(key=lambda item: "test_scipys_own_tests" not in item.name)
