# `make quickstart` takes a fresh machine to a trained model. ARGS is passed on to it, and to pytest.

BACKEND ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo cuda || echo cpu)
UV ?= $(shell uv --version >/dev/null 2>&1 && echo uv || echo .tools/uv/bin/uv)
BIN := .venv/bin
# Most tests need vLLM's CPU build, which cannot share an environment with the CUDA one.
CPU_VENV := $(if $(filter cpu,$(BACKEND)),.venv,.venv-cpu)
PYTEST := CUDA_VISIBLE_DEVICES= $(CPU_VENV)/bin/pytest

VLLM_cpu := --group cpu
VLLM_cuda := --extra cuda
DOCKER ?= $(shell command -v podman >/dev/null && ! docker info >/dev/null 2>&1 && echo podman || echo docker)

# Trust what the system trusts, as pip and git do behind a company's proxy.
export UV_SYSTEM_CERTS ?= 1

.PHONY: quickstart install system image test test-gpu test-system test-tools lint format docs wheel

quickstart: install
	@$(BIN)/omnigrpo run quickstart $(ARGS)

install: .venv/installed-$(BACKEND)

system:
	@scripts/check-system $(BACKEND)

.venv/installed-cpu .venv/installed-cuda .venv-cpu/installed-cpu: pyproject.toml uv.lock | system $(filter .tools/%,$(UV))
	UV_PROJECT_ENVIRONMENT=$(@D) $(UV) sync --locked --group bench $(VLLM_$(@F:installed-%=%))
	@rm -f $(@D)/installed-* && touch $@

.tools/uv/bin/uv: | system
	scripts/install-uv .tools/uv

image:
	$(DOCKER) build --file docker/Dockerfile --target $(BACKEND) --tag omnigrpo:$(BACKEND) \
		--build-arg OMNIGRPO_COMMIT=$(shell git describe --always --dirty --abbrev=40 --exclude='*' 2>/dev/null) $(ARGS) .

test: $(CPU_VENV)/installed-cpu
	OMP_NUM_THREADS=1 $(PYTEST) --numprocesses=2 --dist=loadgroup $(ARGS)

test-gpu: install
	$(BIN)/pytest -m gpu $(ARGS)

# Too slow for CI, or in need of Podman, Slurm or a browser. `make test-slurm` runs tests/system/test_slurm*.py.
test-system: $(CPU_VENV)/installed-cpu
	$(PYTEST) -m system $(ARGS)

test-%: $(CPU_VENV)/installed-cpu
	$(PYTEST) -m system $(wildcard tests/system/test_$**.py) $(if $(wildcard tests/system/test_$**.py),,$(error No tests/system/test_$**.py)) $(ARGS)

# The S3 server that the publishing tests use. They are skipped without one.
test-tools: .tools/seaweedfs/bin/weed

.tools/seaweedfs/bin/weed:
	@command -v micromamba >/dev/null || { echo "Error: install micromamba, or put SeaweedFS's weed on PATH." >&2; exit 2; }
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/seaweedfs --channel conda-forge seaweedfs

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

format: install
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

docs: install
	$(BIN)/python -m omnigrpo.core.recipes.reference > docs/recipe-keys.md
	$(BIN)/python -m omnigrpo.core.recipes.layout_table > docs/layouts.md

wheel: install
	scripts/check-wheel $(UV)
