"""Keras's EfficientNetB0, through its own `predict`, with and without the switch."""

import importlib
import os

import numpy as np

from benchmarks import timing
import im2jax

NAME = "keras_efficientnet_b0"


def contenders() -> dict[str, timing.Contender]:
  os.environ["KERAS_BACKEND"] = "jax"
  keras = importlib.import_module("keras")
  keras.utils.set_random_seed(0)
  model = keras.applications.EfficientNetB0(weights=None, classifier_activation=None)
  images = np.random.default_rng(0).uniform(0, 255, (4, 224, 224, 3)).astype(np.float32)

  def predict() -> np.ndarray:
    return model.predict(images, verbose=0)

  runs = {"lax": predict, "enabled": im2jax.enabled()(predict)}
  return {name: timing.Contender(run, lambda logits: [logits]) for name, run in runs.items()}
