# Each target installs what it needs into $(VENV). For another Python or JAX:
#   make test PYTHON=python3.12 VENV=.venv-3.12
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# With UV set to the path of uv, that installs the packages in place of pip.
pip = $(1) -m pip install --quiet --disable-pip-version-check
install = $(if $(UV),$(UV) pip install --quiet --python $(1),$(pip))
WORKERS = --numprocesses=auto --maxprocesses=4 --dist=worksteal
ON_THEIR_OWN = --ignore=tests/conformance --ignore=tests/gpu

.PHONY: demo test slow gpu optimized oldest aarch64 lint conformance torch bench fit notebooks colab package

demo: $(VENV)/.demo
	$(BIN)/python -m benchmarks.demo

test: $(VENV)/.test
	$(BIN)/python -m pytest $(WORKERS) $(ON_THEIR_OWN) -m "not slow" $(ARGS)

slow: $(VENV)/.test
	$(BIN)/python -m pytest $(WORKERS) $(ON_THEIR_OWN) -m slow $(ARGS)

# The tests of exact values, at the optimisation level that users run.
EXACT = tests/ndimage/integers_test.py tests/ndimage/floats_test.py tests/ndimage/doubles_test.py \
  tests/sampling/splines_test.py tests/conv/quantized_test.py tests/conv/rescale_test.py \
  tests/project/portable_test.py
optimized: $(VENV)/.test
	OPTIMIZED=1 $(BIN)/python -m pytest $(WORKERS) $(EXACT) $(ARGS)

# XLA's GPU compiler, with no GPU. JAX would warn of its plugin, so it has its own environment.
gpu:
	$(MAKE) VENV=.venv-gpu .venv-gpu/.gpu
	.venv-gpu/bin/python -m pytest $(WORKERS) tests/gpu $(ARGS)

# Each dependency at the lower bound that setup.cfg gives it.
oldest:
	$(PYTHON) -m venv --clear .venv-oldest
	$(call install,.venv-oldest/bin/python) absl-py chex pytest \
	  $$(sed -n '/^install_requires/,/^$$/s/>=/==/p' setup.cfg)
	.venv-oldest/bin/python -m pytest tests/project/dependencies_test.py $(ARGS)

aarch64:
	.ci/aarch64 -m pytest tests/project/portable_test.py $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

conformance: $(VENV)/.test $(VENV)/.conformance
	$(BIN)/python -m pytest $(WORKERS) tests/conformance $(ARGS)

# `from_torch` on many more of PyTorch's samples, and on every model of the list.
torch: $(VENV)/.test $(VENV)/.conformance
	ALL_OF_TORCH=1 $(BIN)/python -m pytest $(WORKERS) tests/conformance/torch_*_test.py $(ARGS)

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.run $(ARGS)

fit: $(VENV)/.fit
	$(BIN)/python -m benchmarks.fit $(ARGS)

notebooks: $(VENV)/.notebooks
	$(BIN)/python colab/run.py $(ARGS)

# A notebook's first cell, from the packages that Colab ships. It upgrades them, so start afresh.
colab:
	$(PYTHON) -m venv --clear .venv-colab
	$(call install,.venv-colab/bin/python) -r colab/runtime.txt
	.venv-colab/bin/python colab/run.py colab/2_speed_up_a_model.ipynb

package: $(VENV)/.package
	bash .ci/check_package $(abspath $(BIN))/python

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "im2jax needs Python 3.11+")'
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra of setup.cfg.
$(VENV)/.%: setup.cfg | $(BIN)/python
	$(call install,$(BIN)/python) --editable '.[$*]'
	@touch $@
