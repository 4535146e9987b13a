"""`keep_memory`, in processes of its own, since it changes the whole process."""

import platform
from unittest import mock

from absl.testing import absltest
import pytest

import im2jax
from tests.support.processes import finish, start_python

FAULTS = """
import resource, sys
import jax.numpy as jnp
import im2jax

early = sys.argv[1] == "early" and im2jax.keep_memory()
x = jnp.ones((4096, 4096))
faults = []
for _ in range(16):
  before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
  (x + 1).block_until_ready()
  faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
print(early, im2jax.keep_memory(), min(faults) < 16)
"""


@absltest.skipUnless(platform.libc_ver()[0] == "glibc", "It needs glibc.")
class KeepMemoryTest(absltest.TestCase):
  @pytest.mark.slow
  def test_a_large_result_faults_no_pages_in(self):
    early, late = start_python(FAULTS, "early"), start_python(FAULTS, "late")
    (output, errors), (late_output, late_errors) = finish(early), finish(late)
    self.assertEqual(output, "True True True\n")
    self.assertNotIn("too late", errors)
    self.assertEqual(late_output, "False False False\n")
    self.assertRegex(late_errors, "came too late.*top of the program")

  def test_does_nothing_without_glibc(self):
    with mock.patch.object(platform, "libc_ver", lambda: ("", "")):
      self.assertIs(im2jax.keep_memory(), False)


if __name__ == "__main__":
  absltest.main()
