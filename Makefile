PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
GPU := $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),[gpu])
# A machine that has a pack and no environment has no network, so nothing is installed there.
PACKED := $(if $(wildcard $(VENV)),,$(wildcard .kmgpu/run.py))
GPU_PYTHON := $(if $(PACKED),$(PYTHON) $(PACKED),$(BIN)/python)

.PHONY: run test test-pytorch sweep accuracy bench bench-gpu trial-gpu pack-gpu

run: $(VENV)/.run
	$(BIN)/kernelmill serve $(ARGS)

test: $(VENV)/.test bytecode system-redis-server system-chromium
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n auto --dist worksteal $(ARGS)

test-pytorch: $(VENV)/.test $(VENV)/.models bytecode system-redis-server
	$(BIN)/pytest -q -n auto --dist worksteal -m 'pytorch and not sweep' $(ARGS)

sweep: $(VENV)/.test $(VENV)/.models bytecode system-redis-server system-rsync seaweedfs
	$(BIN)/pytest -q -n auto --dist worksteal -m 'sweep or pytorch' --resume $(PARTS:%=tests/%) $(ARGS)

accuracy: $(VENV)/.test $(VENV)/.bench
	$(BIN)/python -m tests.accuracy --full --write $(ARGS)

bench: $(if $(filter models precision decoding model_start pytorch serving all,$(ARGS)),$(VENV)/.models)
bench: $(if $(filter models precision all,$(ARGS)),$(VENV)/.openvino)
bench: $(if $(filter serving all,$(ARGS)),$(VENV)/.kserve)
bench: $(VENV)/.bench bytecode system-redis-server
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu: $(if $(PACKED),,$(VENV)/.bench-gpu system-redis-server)
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

trial-gpu: $(if $(PACKED),,$(VENV)/.test $(VENV)/.bench-gpu system-redis-server)
	$(GPU_PYTHON) -m tools.gpu.trial $(ARGS)

pack-gpu: $(VENV)/.run system-redis-server
	$(BIN)/python -m tools.gpu.pack $(ARGS)

# Where PYTHONDONTWRITEBYTECODE is set, each of hundreds of processes would compile the source again.
.PHONY: bytecode
bytecode: | $(BIN)/pip
	$(BIN)/python -m compileall -q compiler kernel_cache kernelmill service

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: name one with PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e '.$(GPU)'
	@touch $@

$(VENV)/.test: $(VENV)/.run
	$(BIN)/pip install -q -c constraints.txt -e '.[test,xla]'
	@touch $@

$(VENV)/.bench: $(VENV)/.run
	$(BIN)/pip install -q -c constraints.txt -e '.[bench]'
	@touch $@

# PyTorch asks for other versions of these than we pin. It exports with ours, which go back in.
$(VENV)/.models: CLASHING := ^(mpmath|triton|nvidia-cuda-nvrtc|nvidia-cuda-runtime)==
$(VENV)/.models: $(VENV)/.run
	grep -v -E '$(CLASHING)' constraints.txt > $(VENV)/constraints.txt
	$(BIN)/pip install -q -c $(VENV)/constraints.txt -e '.[models]'
	$(BIN)/pip install -q --no-deps $$(grep -E '$(CLASHING)' constraints.txt)
	@touch $@

# Beside NumPy, OpenVINO depends only on a package that reports its use to Intel.
$(VENV)/.openvino: $(VENV)/.run
	$(BIN)/pip install -q -c constraints.txt --no-deps openvino
	@touch $@

$(VENV)/.kserve: | $(BIN)/pip
	$(PYTHON) -m venv $(VENV)/kserve
	$(VENV)/kserve/bin/pip install -q kserve==0.21.0 onnxruntime==1.32.0
	@touch $@

$(VENV)/.bench-gpu: $(VENV)/.run
	$(BIN)/pip install -q -e '.[bench-gpu]'
	@# A CPU build of PyTorch satisfies the extra, so it is ruled out by its full version.
	cpu=$$($(BIN)/python -c 'import torch; print("" if torch.version.cuda else torch.__version__)') && \
	  { [ -z "$$cpu" ] || $(BIN)/pip install -q "torch!=$$cpu"; }
	@touch $@

# A real S3 server, which apt and dnf lack. With no way to install it, the S3 tests use only their mock.
.PHONY: seaweedfs
seaweedfs: | $(BIN)/pip
	@if command -v weed >/dev/null || [ -x $(VENV)/seaweedfs/bin/weed ]; then :; \
	elif conda=$$(command -v micromamba || command -v mamba || command -v conda); then \
	  $$conda create -q -y -p $(abspath $(VENV))/seaweedfs --override-channels -c conda-forge seaweedfs; \
	elif command -v brew >/dev/null; then brew install seaweedfs; \
	else echo "SeaweedFS needs micromamba, conda or Homebrew, so S3 is tested on a mock alone." >&2; fi

# A program that the tests need, from the system's package manager if it is not on the PATH.
system-%:
	@if command -v $* >/dev/null; then :; \
	elif command -v apt-get >/dev/null; then $(SUDO) apt-get update -qq && $(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $*; \
	elif command -v dnf >/dev/null; then $(SUDO) dnf install -y $(*:-server=); \
	elif command -v brew >/dev/null; then brew install $(*:-server=); \
	else echo "Install $* and try again." >&2; exit 1; fi
