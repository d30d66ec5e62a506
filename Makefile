# TORCH=2.16.0 runs any target against that version of torch, in a venv of its own.
# ARGS is passed on to the target's program.
# PEERS=1 installs PhysicsNeMo for the benchmarks to compare with. ARGS=science installs the scientific libraries.
PYTHON ?= python3
VENV := .venv$(if $(TORCH),-$(TORCH))
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
KERNELS := $(VENV)/kernels/.installed
UNPINNED := $(VENV)/.unpinned

.PHONY: demo pretrained test test-all test-shuffled test-oldest test-libraries gpu-check sweep models zoo bench scaling soak docs lint format venv

demo: $(INSTALLED)
	$(BIN)/python -m shardwise demo $(if $(FIELD),"$(FIELD)") $(ARGS)

pretrained: $(INSTALLED)-examples
	$(BIN)/python -m torch.distributed.run --standalone --nproc-per-node 2 examples/pretrained.py $(ARGS)

test: $(INSTALLED) $(KERNELS)
	$(BIN)/python -m pytest -m "not slow" $(ARGS)

test-all: $(INSTALLED) $(KERNELS)
	$(BIN)/python -m pytest $(ARGS)

# The files in a random order, and the tests within each. Pytest prints the seed first, and SEED=... repeats that order.
test-shuffled:
	$(MAKE) test ARGS="--random-order $(if $(SEED),--random-order-seed=$(SEED)) $(ARGS)"

# The guarantees about compiling and waiting, and the backports, on the oldest torch that is supported.
test-oldest:
	$(MAKE) test TORCH=2.11.0 KERNELS= ARGS="-m oldest_torch"

# The tests on MONAI, PyG, torch-harmonics, PhysicsNeMo, neuraloperator, timm and torchvision, with the one version of
# torch that they all support. ARGS="-m slow" runs the slow ones.
test-libraries:
	$(MAKE) .venv-2.14.1/.installed-libraries TORCH=2.14.1
	.venv-2.14.1/bin/python -m pytest --libraries -m "not slow" $(ARGS)

# This one installs nothing: it runs on the torch that $(PYTHON) has.
gpu-check:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m gpu_check $(ARGS)

# Each part runs even if an earlier one misses a target.
sweep: $(INSTALLED)
ifdef ARGS
	$(BIN)/python -m tests.opinfo $(ARGS)
else
	status=0; \
	for part in "" "--mesh 2x2 --slice 1/6" "--compile"; do \
		$(BIN)/python -m tests.opinfo $$part || status=1; \
	done; \
	exit $$status
endif

# With ARGS, the cases alone. Without, the sweep of stock architectures runs too, even if a case fails.
models: $(INSTALLED)-models
	status=0; \
	for part in tests.models $(if $(ARGS),,tests.models.zoo); do \
		$(BIN)/python -m $$part $(ARGS) || status=1; \
	done; \
	exit $$status

zoo: $(INSTALLED)-models
	$(BIN)/python -m tests.models.zoo $(ARGS)

bench: $(INSTALLED)-bench $(if $(filter-out 0,$(PEERS)),$(INSTALLED)-peers) $(if $(filter science,$(ARGS)),$(INSTALLED)-science $(UNPINNED))
	$(BIN)/python -m benchmarks $(ARGS)

scaling: $(INSTALLED)-scaling $(UNPINNED)
	$(BIN)/python -m benchmarks.scaling $(ARGS)

soak: $(INSTALLED)
	$(BIN)/python -m benchmarks.soak $(ARGS)

# Fails on a link or an anchor that leads nowhere.
docs: $(INSTALLED)-docs
	$(BIN)/mkdocs build

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

format: $(INSTALLED)
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

venv: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@echo "Installing shardwise, torch and the development tools into $(VENV). This takes a few minutes, once."
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[dev]" $(if $(TORCH),"torch==$(TORCH)")
	@touch $@

# One extra of pyproject.toml. Torch is pinned to the version at hand, or the newest torchvision would replace it.
$(INSTALLED)-%: $(INSTALLED)
	$(BIN)/python -m pip install --editable ".[dev,$*]" "$$($(BIN)/python -m pip list --format=freeze | grep '^torch==')"
	touch $@

# The Python of the libraries that need CUDA, for tests/kernels. It stays off the path, where other libraries would use it.
$(VENV)/kernels/.installed: $(INSTALLED) tests/kernels/requirements.txt
	env $(foreach name,FLASH_ATTENTION MAMBA CAUSAL_CONV1D,$(name)_SKIP_CUDA_BUILD=TRUE $(name)_FORCE_BUILD=TRUE) \
		$(BIN)/python -m pip install --upgrade --no-deps --no-build-isolation --target $(@D) -r tests/kernels/requirements.txt
	touch $@

# No extra can name these. Anemoi pins an older torch than it needs, and torch_scatter is built against the one at hand.
$(UNPINNED): $(INSTALLED)
	$(BIN)/python -m pip install --no-deps --no-build-isolation anemoi-models anemoi-graphs anemoi-utils torch_scatter
	touch $@
