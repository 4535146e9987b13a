"""Refuses the Keras calls that would leave tracers in a model, before they change anything.

Inside a `StatelessScope`, each read and each assignment of a variable goes to the scope.
"""

import contextlib
import functools
import sys
import traceback
from typing import Any, NoReturn

# These take the weights out of the model, and put back what they compute.
_LOOPS = {"fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"}


def guarded(caller: str) -> contextlib.AbstractContextManager[Any]:
  keras: Any = sys.modules.get("keras")
  if not hasattr(keras, "StatelessScope"):
    return contextlib.nullcontext()
  with keras.StatelessScope(initialize_variables=False) as probe:
    if probe.original_scope is not None:  # It holds the variables' values; ours would hide them.
      return contextlib.nullcontext()
  scope = keras.StatelessScope(collect_losses=True)
  scope.get_current_value = functools.partial(_read, caller)
  scope.add_update = lambda update: _refuse(caller, f"assigns to the variable {update[0].path}")
  return scope


def _read(caller: str, _variable: Any) -> None:
  """None tells Keras to use the variable's own value."""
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
