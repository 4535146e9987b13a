"""Says how an operation may be spread over devices, by labelling its axes as `einsum` does."""

from collections.abc import Callable, Collection, Mapping, Sequence
import dataclasses
import functools
import itertools
import math
from typing import Any, TypeAlias

import jax
from jax.sharding import PartitionSpec

from im2jax._src.sharding.halos import Shards

Spec: TypeAlias = Sequence[tuple[str, ...]]
"""For each axis of an array, the mesh axes that it is cut over."""


@dataclasses.dataclass(frozen=True)
class Labels:
  """The axes of an operation's arrays. Those with the same label are sharded together.

  Attributes:
    arrays: for each operand, and last for the result, the labels of each axis. An axis with several
      labels can be cut only by its first label, and only evenly.
    sizes: the size of each label. An axis that windows link to it may have another size.
    whole: the labels that cannot be cut.
    run: `(shards by label, *blocks of the operands)` to one device's block of the result.
    is_even: whether a label can be cut only into equal parts.
  """

  arrays: Sequence[Sequence[tuple[str, ...]]]
  sizes: Mapping[str, int]
  whole: Collection[str]
  run: Callable[..., jax.Array]
  is_even: bool = False

  @classmethod
  def one_to_one(cls, sizes: Sequence[int], arrays: int, run: Callable[..., jax.Array]) -> "Labels":
    """Labels for arrays whose axes correspond one to one. Axis `i` has the label `str(i)`."""
    labels = {str(i): size for i, size in enumerate(sizes)}
    return cls([[(label,) for label in labels]] * arrays, labels, (), run)

  def specs(self, shards: Mapping[str, Shards]) -> list[Spec]:
    names = {label: cut.names for label, cut in shards.items()}
    return [[names.get(axis[0], ()) for axis in array] for array in self.arrays]

  def assign(
    self,
    shapes: Sequence[Sequence[int]],
    given: Sequence[Spec],
    mesh: Mapping[str, int],
    evenly: bool,
  ) -> dict[str, Shards]:
    """Chooses each label's shards to move the least data, for arrays sharded as `given`."""

    def count(names: Sequence[str]) -> int:
      return math.prod(mesh[name] for name in names)

    def divides(label: str, names: Sequence[str]) -> bool:
      axes = zip(itertools.chain(*self.arrays), itertools.chain(*shapes), strict=True)
      return all(
        axis[0] == label
        and (len(axis) == 1 or self.sizes[label] % count(names) == 0)
        and (not (evenly or self.is_even) or size % count(names) == 0)
        for axis, size in axes
        if label in axis
      )

    def following(order: Sequence[int]) -> dict[str, Shards]:
      shards: dict[str, Shards] = {}
      for i in order:
        for (label, *_), names in zip(self.arrays[i], given[i], strict=True):
          used = {name for cut in shards.values() for name in cut.names}
          free = [*names]
          while free and not (used.isdisjoint(free) and divides(label, free)):
            free.pop()
          if count(free) > 1 and label not in (*shards, *self.whole):
            shards[label] = Shards(tuple(free), mesh)
      return shards

    def moved(shards: Mapping[str, Shards]) -> tuple[float, float]:
      specs = self.specs(shards)
      blocks = [math.prod(s) / count(sum(spec, ())) for s, spec in zip(shapes, specs, strict=True)]
      ends = [*zip(given[:-1], specs[:-1], strict=True), (specs[-1], given[-1])]
      sends = [any(new[: len(old)] != old for old, new in zip(*pair, strict=True)) for pair in ends]
      sends[-1] |= not {axis[0] for axis in self.arrays[-1]} >= shards.keys()  # Needs a psum.
      result = math.prod(shapes[-1]) / count(sum(given[-1], ()))
      sizes = [*blocks[:-1], max(blocks[-1], result)]
      return sum(itertools.compress(sizes, sends)), sum(blocks)

    return min(map(following, itertools.permutations(range(len(shapes)))), key=moved)


def run_by_types(labels: Labels, result: Any, *operands: jax.Array) -> jax.Array:
  types, mesh = [*map(jax.typeof, operands), result], result.sharding.mesh
  given = [[mesh_axes_in(axis) for axis in t.sharding.spec] for t in types]
  shards = labels.assign([t.shape for t in types], given, mesh.shape, evenly=True)
  *specs, result_spec = map(partition_spec, labels.specs(shards))
  with jax.sharding.use_abstract_mesh(mesh):
    run = jax.shard_map(
      functools.partial(labels.run, shards),
      in_specs=tuple(specs),
      out_specs=result_spec,
      axis_names={*mesh.explicit_axes},
      check_vma=False,
    )
    return jax.sharding.reshard(run(*jax.sharding.reshard([*operands], specs)), result.sharding)


def mesh_axes_in(entry: Any) -> tuple[str, ...]:
  return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


def partition_spec(spec: Spec) -> PartitionSpec:
  return PartitionSpec(*(names or None for names in spec))
