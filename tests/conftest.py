"""Marks the tests that compile for longest. `make slow` runs those, and `make test` not."""

import pytest

_SLOW = (
  "api/boundaries_test.py::BareArraysTest::test_each_function",
  "api/general_test.py::DefinitionTest::test_random_geometry",
  "api/resize_test.py::ResizeTest::test_a_long",
  "api/resize_test.py::ResizeTest::test_values_and_gradient",
  "convolution/distributed_test.py",
  "convolution/export_test.py",
  "convolution/halos_test.py::BoundariesTest",
  "convolution/halos_test.py::HalosTest::test_the_persistent_cache",
  "convolution/onednn_test.py::OneDnnTest::test_a_second_process",
  "convolution/onednn_test.py::OneDnnTest::test_held_to_avx2",
  "convolution/polyphase_test.py::PolyphaseTest::test_random_geometry",
  "convolution/schedules_test.py::CandidatesTest::test_a_costly_input",
  "convolution/schedules_test.py::CandidatesTest::test_a_sharded_batch",
  "convolution/schedules_test.py::CandidatesTest::test_gradients",
  "convolution/schedules_test.py::CandidatesTest::test_random_geometry",
  "convolution/schedules_test.py::CandidatesTest::test_types",
  "convolution/size_test.py",
  "convolution/symbolic_test.py",
  "convolution/tuned_test.py::TunedTest::test_another_process",
  "convolution/fast_math_test.py",
  "ndimage/size_test.py::SizeTest::test_a_gradient",
  "ndimage/transforms_test.py",
  "planning/cost_test.py::FitTest::test_the_coefficients",
  "planning/machine_test.py::CoresTest::test_a_sum_of_taps",
  "pooling/schedules_test.py",
  "project/benchmarks_test.py::BenchmarksTest::test_channels_first",
  "project/portable_test.py",
  "sampling/layers_test.py::TransformsTest",
  "sampling/splines_test.py::SplinesTest::test_more_taps",
  "sampling/splines_test.py::SplinesTest::test_traced_arguments",
)


def pytest_collection_modifyitems(items):
  for item in items:
    if item.nodeid.removeprefix("tests/").startswith(_SLOW):
      item.add_marker(pytest.mark.slow)
  # By far the longest test starts first, so that no worker waits for it at the end.
  items.sort(key=lambda item: "test_scipys_own_tests" not in item.name)
