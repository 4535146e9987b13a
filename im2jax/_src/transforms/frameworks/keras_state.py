"""Refuses the Keras calls that would leave tracers in a model, before they change anything.

Inside a `StatelessScope`, each read and each assignment of a variable goes to the scope.
"""

import contextlib
import functools
import sys
import traceback
from typing import Any, NoReturn

# These methods remove the weights from the model, and then store the ones that they compute.
_LOOPS = {"fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"}


def guarded(caller: str) -> contextlib.AbstractContextManager[Any]:
  keras: Any = sys.modules.get("keras")
  if not hasattr(keras, "StatelessScope"):
    return contextlib.nullcontext()
  with keras.StatelessScope(initialize_variables=False) as probe:
    if probe.original_scope is not None:  # Our scope would hide the outer scope's values.
      return contextlib.nullcontext()
  scope = keras.StatelessScope(collect_losses=True)
  scope.get_current_value = functools.partial(_read, caller)
  scope.add_update = lambda update: _refuse(caller, f"assigns to the variable {update[0].path}")
  return scope


def _read(caller: str, _variable: Any) -> None:
  """Raises inside any of `_LOOPS`. Otherwise returns None, so Keras uses the variable's value."""
  for frame, _ in traceback.walk_stack(None):
    name, module = frame.f_code.co_name, frame.f_globals.get("__name__", "")
    if name in _LOOPS and module.startswith("keras."):
      _refuse(caller, f"calls {name}")


def _refuse(caller: str, action: str) -> NoReturn:
  raise ValueError(
    f"{caller}: the function {action} of a Keras model, which would leave tracers in its weights. "
    "Call im2jax.enable() once, and use the model as it is. Or pass the weights explicitly, "
    "through model.stateless_call."
  )
