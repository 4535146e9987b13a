"""The transforms work on a family that they have never seen: lax's `rev`."""

import dataclasses
from typing import ClassVar
from unittest import mock

from absl.testing import absltest
import jax
from jax import lax
import jax.numpy as jnp
import numpy as np

import im2jax
from im2jax._src.jax_compat import primitives
from im2jax._src.ops.family import Family, context_of
from im2jax._src.ops.record import BaseRecord, shared_fields
from im2jax._src.planning.plan import Plan
from im2jax._src.transforms import families
from im2jax._src.windows.geometry import Axis, Windows
from tests.support.transforms import W, X, conv


class Gather:
  name: ClassVar[str] = "backward gather"


Reversal = dataclasses.make_dataclass(
  "Reversal", BaseRecord.__annotations__.items(), bases=(BaseRecord,), frozen=True
)


def expand(_target, x, *, dimensions, options, context):
  for axis in dimensions:
    x = jnp.take(x, x.shape[axis] - 1 - jnp.arange(x.shape[axis]), axis)
  return x


def replace(eqn, site, options):
  params = dict(eqn.params, options=options, context=context_of(eqn, site))
  return eqn.replace(primitive=reverse_p, params=params)


def describe(eqn, site, _options):
  windows = Windows(tuple(Axis(size, 1) for size in eqn.invars[0].aval.shape))
  return Reversal(**shared_fields(eqn, site, windows, Plan(Gather, "it is only a toy")))


reverse_p = primitives.define("im2jax_reverse", lambda x, **_: x, expand, batch=None)


def model(x, w):
  return jax.jit(lambda y: lax.rev(y, [2]))(conv(x, w))


class FamiliesTest(absltest.TestCase):
  def setUp(self):
    super().setUp()
    toy = Family({lax.rev_p}, {reverse_p}, replace, describe)
    self.enter_context(mock.patch.object(families, "FAMILIES", [*families.FAMILIES, toy]))

  def test_it_is_rewritten(self):
    self.assertIn("im2jax_reverse", str(jax.make_jaxpr(im2jax.rewrite(model))(X, W)))
    np.testing.assert_array_equal(im2jax.rewrite(model)(X, W), model(X, W))

  def test_it_is_decomposed(self):
    self.assertNotRegex(str(im2jax.decompose(model)(X, W)), r"im2jax|\brev\[")

  def test_it_follows_the_switch(self):
    with im2jax.enabled():
      self.assertNotIn("stablehlo.reverse", jax.jit(model).lower(X, W).as_text())

  def test_it_is_explained_and_printed(self):
    report = im2jax.explain(model)(X, W)
    self.assertEqual((len(report), report.pools), (1, ()))
    self.assertRegex(str(report), r"Reversal +2x2x4 +2x2x4 +1x1x1 +backward gather")
    self.assertIn("backward gather: it is only a toy", report._repr_html_())


if __name__ == "__main__":
  absltest.main()
