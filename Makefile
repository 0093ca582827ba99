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
comma = ,

.PHONY: serve test lint install

serve: $(INSTALLED)
	$(BIN)/tokenloom serve $(MODEL) $(ARGS)

test: $(INSTALLED)-dev
	$(BIN)/pytest $(ARGS)

lint: $(INSTALLED)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

install: $(INSTALLED)

$(VENV)/created:
	$(if $(PYTHON),,$(error Python 3.11 or later was not found; name it with PYTHON=...))
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install '$(TORCH)'
	touch $@

$(INSTALLED): pyproject.toml | $(VENV)/created
	$(BIN)/pip install -e '.$(if $(filter-out cpu,$(EXTRA)),[$(EXTRA)])'
	touch $@

$(INSTALLED)-dev: pyproject.toml | $(VENV)/created
	$(BIN)/pip install -e '.[dev$(if $(filter-out cpu,$(EXTRA)),$(comma)$(EXTRA))]'
	touch $@ $(INSTALLED)
