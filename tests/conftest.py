"""Orders the tests for pytest's workers."""


def pytest_collection_modifyitems(items):
  # By far the longest test starts first, so that no worker waits for it at the end.
  items.sort(key=lambda item: "test_scipys_own_tests" not in item.name)
