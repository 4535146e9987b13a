"""What `from_torch` needs of `torch.export` that PyTorch does not publish."""

from collections.abc import Callable, Iterator, Sequence
import contextlib
import operator
import threading
from typing import Any
import warnings

import torch
from torch._subclasses.fake_tensor import FakeTensorMode


def without_data() -> Any:
  """A block in which new tensors have a shape and a type, and take no memory."""
  return FakeTensorMode(allow_non_fake_inputs=True)


def decomposed(module: Any, examples: Sequence[Any], keeps: Callable[[Any], bool]) -> Any:
  """The module's exported program, in the operations that `keeps` accepts where it can be."""
  with warnings.catch_warnings(action="ignore"), torch.enable_grad():  # They are of its internals.
    program = torch.export.export(module, tuple(examples), strict=False)
    _mark_detached(program.graph_module)
    table = torch.export.default_decompositions().materialize()
    return program.run_decompositions({op: rule for op, rule in table.items() if not keeps(op)})


@contextlib.contextmanager
def noting_custom_backwards(names: list[str]) -> Iterator[None]:
  """Lists each `autograd.Function` that runs in this block. An export drops its backward."""
  thread, context = threading.current_thread(), torch.autograd.function.BackwardCFunction

  def note(self: Any) -> None:
    is_checkpoint = self._forward_cls.__module__ == "torch.utils.checkpoint"
    if threading.current_thread() is thread and not is_checkpoint:
      names.append(self._forward_cls.__name__)

  context.__init__ = note
  try:
    yield
  finally:
    del context.__init__


def _mark_detached(root: Any) -> None:
  """Decomposing would drop `detach` and `no_grad`, and so change gradients. A copy stays."""
  for module in (module for module in root.modules() if hasattr(module, "graph")):
    for node in [*module.graph.nodes]:
      is_without_grad = str(node.target) == "wrap_with_set_grad_enabled" and not node.args[0]
      if is_without_grad or node.target == torch.ops.aten.detach.default:
        _copy_for_readers(node)
    module.recompile()


def _copy_for_readers(node: Any) -> None:
  """Views and writes keep the tensor itself, which may share its memory with another."""
  for user in [*node.users]:
    schema = getattr(user.target, "_schema", None)
    alias = schema and user.args[:1] == (node,) and schema.arguments[0].alias_info
    if user.target is operator.getitem or (alias and not alias.is_write):
      _copy_for_readers(user)
    elif not alias:
      with node.graph.inserting_before(user):
        copy = node.graph.call_function(torch.ops.aten.detach_copy.default, (node,))
      copy.meta = dict(node.meta)
      user.replace_input_with(node, copy)
