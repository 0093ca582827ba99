MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
VENV ?= .venv
PYTHON ?= $(firstword $(foreach name,python3 python3.13 python3.12 python3.11 python,\
	$(shell $(name) -c 'import sys; assert sys.version_info >= (3, 11)' 2>/dev/null && echo $(name))))

# The accelerator is read from this machine's PCI bus and driver; no network is asked.
GOOGLE_DEVICES = $(shell grep -l 0x1ae0 /sys/bus/pci/devices/*/vendor 2>/dev/null | sed 's/vendor$$/device/')
HAS_TPU = $(shell grep -lE '0x00(27|56|5e|62|63|6f|76)' $(GOOGLE_DEVICES) /dev/null)
HAS_GPU = $(shell nvidia-smi -L 2>/dev/null | grep '^GPU')
EXTRA ?= $(if $(HAS_TPU),tpu,$(if $(HAS_GPU),cuda,cpu))

# xgrammar needs torch. It goes in first, so that a CPU build is taken wherever pip can see one.
TORCH ?= torch==2.13.0

BIN = $(VENV)/bin
INSTALLED = $(VENV)/installed-$(EXTRA)

.PHONY: serve test test-all test-clients test-tunix lint install test-device compile-tpu compile-h100 bench-gpu

serve: $(INSTALLED)
	$(BIN)/tokenloom serve $(MODEL) $(ARGS)

PYTEST = $(BIN)/pytest --numprocesses 2 --dist loadgroup
SLOW = slow or real_model

test: $(INSTALLED)-dev
	$(PYTEST) -m 'not ($(SLOW))' $(ARGS)

test-all: test
	@$(MAKE) --no-print-directory $(VENV)/tpu-compiler || \
		echo 'WARNING: libtpu could not be installed, so NOTHING IS COMPILED FOR A TPU in this run' >&2
	$(PYTEST) -m '$(SLOW)' $(ARGS)

# Real clients call home, so they and the server run in a network namespace with only loopback.
# Needs Linux's unshare and ip, and Node 22 or later.
CLIENTS ?= $(VENV)-clients
test-clients: $(INSTALLED)-dev $(CLIENTS)/installed
	$(BIN)/python -m tests.clients.download
	TOKENLOOM_CLIENTS=$(CLIENTS) HF_HUB_OFFLINE=1 unshare --net --map-root-user \
		sh -c 'ip link set lo up && exec "$$@"' sh $(BIN)/pytest tests/clients $(ARGS)

$(CLIENTS)/installed: tests/clients/requirements.txt tests/clients/package.json
	$(PYTHON) -m venv $(CLIENTS)
	cp tests/clients/package.json $(CLIENTS)
	npm install --prefix $(CLIENTS) --engine-strict --ignore-scripts --no-audit --no-fund
	$(CLIENTS)/bin/pip install --requirement tests/clients/requirements.txt
	touch $@

# Tunix pins an older safetensors than our transformers takes, so it goes in first, on its own.
TUNIX ?= $(VENV)-tunix
test-tunix: $(TUNIX)/installed
	$(TUNIX)/bin/pytest tests/tunix $(ARGS)

$(TUNIX)/installed: pyproject.toml
	$(PYTHON) -m venv $(TUNIX)
	$(TUNIX)/bin/pip install '$(TORCH)'
	$(TUNIX)/bin/pip install google-tunix==0.1.7 pytest pytest-xdist hypothesis
	$(TUNIX)/bin/pip install -e '.[$(EXTRA)]'
	touch $@

lint: $(INSTALLED)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $$(find engine/kernels/cpu/csrc -name '*.h' -o -name '*.cc')
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

install: $(INSTALLED)

# For a host that has jax, flax, transformers, pytest, setuptools and triton, and perhaps no network.
test-device:
	$(PYTHON) -m pip install --no-deps --no-build-isolation -e .
	$(PYTHON) -m pytest --noconftest tests/device $(ARGS)

# For the same host. The baseline comes last, since it alone needs torch.
GPU_LOAD = --rows 1 64 --context 1024
GPU_ENGINE = $(PYTHON) -m tokenloom.server bench engine \
	--config $(CONFIG) --load-format dummy $(GPU_LOAD)
bench-gpu: CONFIG ?= v6e-1-llama-3.1-8b
bench-gpu:
	$(PYTHON) -m pip install --no-deps --no-build-isolation -e .
	$(GPU_ENGINE) --sampling greedy everything
	$(GPU_ENGINE) --rows 1 8 --speculative-config '{"method": "ngram"}'
	$(GPU_ENGINE) --attention-backend xla
	$(PYTHON) -m tokenloom.server bench sampler --rows 64 --vocab 128256
	$(PYTHON) -m benchmarks.transformers_rate $(CONFIG) $(GPU_LOAD)

# As in `make test-all`, but it fails where the compiler cannot be installed. Needs no TPU.
compile-tpu: $(VENV)/tpu-compiler
	$(BIN)/pytest tests/engine/tools/test_plan.py $(ARGS)

# Needs Python 3.12 or later, and no GPU.
compile-h100: compile-h100-0.10.2 compile-h100-0.11.2 compile-h100-0.12.1

compile-h100-%:
	$(PYTHON) -m venv $(VENV)-$*
	$(VENV)-$*/bin/pip install 'jax[cuda13]==$*' flax transformers 'triton>=3.6,<3.10'
	$(VENV)-$*/bin/pip install --no-deps -e .
	$(VENV)-$*/bin/python -m tests.compiled h100 v6e-1-llama-3.1-8b v6e-4-gemma-3-27b
	$(VENV)-$*/bin/python -m tests.compiled h100-2 v6e-4-qwen3-30b-a3b v5e-16-llama-3.3-70b-int8
	$(VENV)-$*/bin/python -m tests.compiled h100-2 families
	$(VENV)-$*/bin/python -m tests.compiled h100-2 speculation
	$(VENV)-$*/bin/python -m tests.compiled h100-2 training

$(VENV)/created:
	$(if $(PYTHON),,$(error Python 3.11 or later was not found; name it with PYTHON=...))
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install '$(TORCH)'
	touch $@

$(INSTALLED): pyproject.toml | $(VENV)/created
	$(BIN)/pip install -e '.[$(EXTRA)]'
	touch $@

$(VENV)/tpu-compiler: $(INSTALLED)-dev
	$(BIN)/pip install --quiet -e '.[tpu]'
	touch $@

$(INSTALLED)-dev: pyproject.toml Makefile | $(VENV)/created
	$(BIN)/pip install -e '.[dev,$(EXTRA)]'
	@# The tests read trl's chat templates, and need none of its dependencies.
	$(BIN)/pip install --no-deps trl==1.20.0
	touch $@ $(INSTALLED)
