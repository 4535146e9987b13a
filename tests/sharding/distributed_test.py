"""A training step and a periodic field in two processes, joined by `jax.distributed`."""

import os
import pathlib
import socket
import subprocess
import sys
import tempfile

from absl.testing import absltest
import chex
import jax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
import numpy as np
import pytest
from scipy import ndimage

import im2jax
from tests.support.meshes import collectives
from tests.support.variants import VARIANTS, lax_conv

pytestmark = pytest.mark.slow

PROCESSES = 2
X, DEPTHWISE = VARIANTS["depthwise"].operands(batch=8)
PARAMS = [DEPTHWISE, VARIANTS["dense"].operands()[1]]


def step(params, x):
  def loss(params):
    return (lax_conv(lax_conv(x, params[0], feature_group_count=4), params[1]) ** 2).sum()

  return jax.tree.map(lambda w, dw: w - dw / 1024, params, jax.grad(loss)(params))


FIELD = np.random.default_rng(0).integers(0, 9, (32, 6)).astype(np.float32)
STENCIL, STEPS = np.float32([[0, 1, 0], [2, -4, 1], [0, 3, 0]]), 5


def evolve(field):
  def advance(_, field):
    return im2jax.conv(field, STENCIL, padding=1, pad_mode="wrap", layout="HW")

  return jax.lax.fori_loop(0, STEPS, advance, field)


def evolved_by_scipy():
  field = FIELD
  for _ in range(STEPS):
    field = ndimage.correlate(field, STENCIL, mode="wrap")
  return field


def work(port, process, path):
  address = f"127.0.0.1:{port}"
  jax.distributed.initialize(
    address,
    PROCESSES,
    process,
    cluster_detection_method="deactivate",
    coordinator_bind_address=address,
    initialization_timeout=120,
  )
  assert jax.device_count() == PROCESSES * jax.local_device_count()
  mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Auto,))
  own_images = np.split(X, PROCESSES)[process]
  x = jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), own_images)
  ours = im2jax.rewrite(step, strategy="im2col", max_column_bytes=1024)
  lowered = jax.jit(ours, out_shardings=NamedSharding(mesh, P())).lower(PARAMS, x)
  assert "stablehlo.convolution" not in lowered.as_text()
  (record,) = im2jax.explain(lax_conv, strategy="tuned")(np.tile(X, (99, 1, 1, 1)), PARAMS[1])
  assert "all processes" in record.reason, record
  maxima, indices = im2jax.max_pool(x, 2, return_indices=True)  # No host has all of these.
  assert im2jax.max_unpool(maxima, indices, X.shape[1:3]).shape == X.shape
  field = jax.make_array_from_callback(
    FIELD.shape, NamedSharding(mesh, P("data")), FIELD.__getitem__
  )
  compiled = jax.jit(evolve).lower(field).compile()
  assert {kind for kind, _ in collectives(compiled)} == {"collective-permute"}
  for shard in compiled(field).addressable_shards:
    np.testing.assert_array_equal(shard.data, evolved_by_scipy()[shard.index])
  np.savez(path, *jax.device_get(lowered.compile()(PARAMS, x)))
  jax.distributed.shutdown()


class DistributedTest(absltest.TestCase):
  def test_both_processes_get_the_results_of_the_whole_arrays(self):
    folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
    with socket.create_server(("127.0.0.1", 0)) as server:
      port = server.getsockname()[1]
    # gRPC would send even loopback traffic to a proxy.
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    workers = []
    for process in range(PROCESSES):
      command = [
        sys.executable,
        "-m",
        "tests.sharding.distributed_test",
        "work",
        port,
        process,
        folder,
      ]
      worker = subprocess.Popen(
        list(map(str, command)),
        cwd=pathlib.Path(__file__).parents[2],
        env=env | {"JAX_PLATFORMS": "cpu"},
      )
      self.addCleanup(worker.wait)
      self.addCleanup(worker.kill)
      workers.append(worker)
    expected = jax.jit(step)(PARAMS, X)
    for process, worker in enumerate(workers):
      self.assertEqual(worker.wait(timeout=300), 0)
      with np.load(folder / f"{process}.npz") as params:
        chex.assert_trees_all_equal(list(params.values()), expected)


if __name__ == "__main__":
  if sys.argv[1:2] == ["work"]:
    work(int(sys.argv[2]), int(sys.argv[3]), pathlib.Path(sys.argv[4], f"{sys.argv[3]}.npz"))
  else:
    absltest.main()
