"""How problems and schedules are written in users' stores and in the committed timings.

Each name and default in these formats is spelled out, and never changes, whatever the code calls
the field. A value that equals its default is left out, so old keys still match when one is added.
"""

from collections.abc import Mapping, Sequence
import dataclasses
import typing
from typing import Any, TypeAlias

import numpy as np

from im2jax._src.target import Target
from im2jax._src.windows.geometry import Axis

REQUIRED = object()

Kinds: TypeAlias = Mapping[str, tuple[Any, Mapping[str, Any]]]
"""By stored name: a schedule's class, and the stored name and default of each field, in order."""

_AXIS = dict(size=REQUIRED, window=REQUIRED, stride=1, dilation=1, low=0, high=0, input_dilation=1)


def written(defaults: Mapping[str, Any], *values: Any) -> dict[str, Any]:
  """`values` under the names of `defaults`, in the form that JSON gives back."""
  pairs = zip(defaults.items(), values, strict=True)
  return {name: plain(v) for (name, default), v in pairs if default is REQUIRED or v != default}


def read(defaults: Mapping[str, Any], data: Mapping[str, Any]) -> list[Any]:
  return [data[name] if v is REQUIRED else data.get(name, v) for name, v in defaults.items()]


def plain(value: Any) -> Any:
  if isinstance(value, tuple | list):
    return [plain(item) for item in value]
  if isinstance(value, np.integer):
    return int(value)
  return value if isinstance(value, bool | int | float | str | dict | None) else str(value)


def written_axes(axes: Sequence[Axis]) -> list[dict[str, Any]]:
  return [
    written(_AXIS, a.size, a.window, a.stride, a.dilation, a.low, a.high, a.input_dilation)
    for a in axes
  ]


def read_axes(data: Sequence[Mapping[str, Any]]) -> tuple[Axis, ...]:
  return tuple(Axis(*read(_AXIS, axis)) for axis in data)


def written_target(target: Target) -> dict[str, Any]:
  return written(dict(platform=REQUIRED, devices=1), target.platform, target.devices)


def written_schedule(kinds: Kinds, schedule: Any) -> dict[str, Any]:
  name = next(name for name in kinds if kinds[name][0] is type(schedule))
  if "parts" in (defaults := kinds[name][1]):
    return dict(name=name, parts=[written_schedule(kinds, part) for part in schedule.parts])
  return dict(name=name, **written(defaults, *dataclasses.astuple(schedule)))


def read_schedule(kinds: Kinds, data: Any) -> Any:
  """Raises a `KeyError` for a name that this release lacks, and a `ValueError` for a bad value."""
  cls, defaults = kinds[data["name"]]
  if unknown := data.keys() - {"name", *defaults}:
    raise KeyError(unknown)
  if "parts" in defaults:
    return cls(tuple(read_schedule(kinds, part) for part in data["parts"]))
  values = [tuple(v) if isinstance(v, list) else v for v in read(defaults, data)]
  for name, value, field in zip(defaults, values, dataclasses.fields(cls), strict=True):
    if not _is_setting(value, field.type):
      raise ValueError(f"{name} of {data['name']} cannot be {value!r}")
  return cls(*values)


def _is_setting(value: Any, annotation: Any) -> bool:
  """Whether a value has the type of its field. Every integer is a size, and so positive."""
  if typing.get_origin(annotation) is tuple:
    return isinstance(value, tuple) and all(_is_setting(item, int) for item in value)
  types = typing.get_args(annotation) or (annotation,)
  return type(value) in types and (type(value) is not int or value > 0)
