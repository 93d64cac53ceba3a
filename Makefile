PYTHON ?= python3
# auto, cpu or cuda
BUILD ?= auto
KILLS ?= 30
# --stream, --store or both; or --loop
SOAK ?=
# Of gpu-check: runs, kernels, ranks, limits, speed, step, compile, or --rehearse
PARTS ?=
# Of test-versions: series of torch, and lowest
SETS ?= 2.11 2.14 lowest
# The machine that offline-wheels is for. HAVE is a file with its `pip list --format=freeze`.
FOR_PYTHON ?= 3.12
FOR_TORCH ?= 2.13
HAVE ?= packaging/usual-packages.txt

VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadgroup --no-loadscope-reorder
EVERYDAY := not simulated and not services and not pairs

.PHONY: help install demo test test-quick test-pairs test-cuda test-services test-slow minio gpu-check lint lint-docker test-wheel \
	test-serving test-versions offline-wheels bench soak notebook reference

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16

install: $(INSTALLED) ## Make .venv, with the CPU or CUDA build as the machine needs

# Naming a build installs again, so that an existing .venv can change over.
$(INSTALLED): pyproject.toml packaging/fbgemm-cpu/pyproject.toml recsys/versions.py $(if $(filter auto,$(BUILD)),,FORCE)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	packaging/install.sh $(BIN)/python $(BUILD) --editable '.[dev]'
	touch $@

FORCE:

# Two ranks need two GPUs, so with fewer the demo runs on the CPU.
demo: install ## Train on 2 ranks, with no download
	$(BIN)/torchrun --standalone --nproc-per-node 2 train.py experiment=demo \
		device=$$([ "$$(nvidia-smi -L 2>/dev/null | grep -c ^GPU)" -ge 2 ] && echo auto || echo cpu)

test: lint ## Lint, types and tests
	$(PYTEST) -m "$(EVERYDAY)"

test-quick: install ## The tests that answer within two minutes
	$(PYTEST) -m "quick and $(EVERYDAY)" --exitfirst

test-pairs: install ## The life cycles that cover every pair of options
	$(PYTEST) -m pairs

test-cuda: install ## The CUDA paths with no GPU: on a pretend device and in Triton's interpreter
	$(PYTEST) -m simulated

test-services: minio ## The tests with real servers and clusters on loopback
	$(PYTEST) -m services

test-slow: minio ## The last three at once, which is quicker than one after another
	$(PYTEST) -m "not ($(EVERYDAY))"

minio: install
	-command -v minio || test -x $(VENV)/minio/bin/minio || \
		micromamba create --yes --quiet --prefix $(CURDIR)/$(VENV)/minio --channel conda-forge minio-server

# It installs nothing, since a GPU machine often has a torch of its own.
gpu-check: ## On a GPU: whole runs, the CUDA tests and benchmarks, with a report in gpu-check.md
	$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(PARTS)

offline-wheels: install ## Gather into wheels/ what a GPU machine with no network lacks
	$(BIN)/python packaging/offline_wheels.py --python $(FOR_PYTHON) --torch $(FOR_TORCH) --have "$(HAVE)"

lint: install ## Lint and types alone
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-docker: install ## Lint the files for Docker, Slurm and Kubernetes; needs none of the three
	test -x $(BIN)/shellcheck || packaging/install.sh $(BIN)/python $(BUILD) --editable '.[lint-docker]'
	$(BIN)/hadolint docker/Dockerfile
	$(BIN)/check-jsonschema --builtin-schema vendor.compose-spec docker/compose.yaml
	$(BIN)/shellcheck docker/slurm.sbatch
	$(BIN)/kubernetes-validate --strict docker/kubernetes.yaml

test-wheel: install ## Install the wheel in a fresh environment and train from an empty folder
	packaging/check-wheel.sh $(BIN)/python

test-serving: install ## Install the server in a fresh environment with no torch, and ask it
	packaging/check-serving.sh $(BIN)/python

test-versions: ## Test the oldest and newest torch and the lowest dependencies; not in CI
	packaging/check-versions.sh $(PYTHON) $(SETS)

bench: install ## Compare speed and memory with FBGEMM and stock TorchRec
	$(BIN)/python -m benchmarks

soak: install ## Kill, stop and resize a run KILLS times, and compare it with a calm one
	$(BIN)/python -m tests.end_to_end.soak --kills $(KILLS) $(SOAK)

notebook: install ## Open the tutorials
	test -x $(BIN)/jupyter-lab || packaging/install.sh $(BIN)/python $(BUILD) --editable '.[notebook]'
	$(BIN)/jupyter-lab notebooks/log_to_server.ipynb notebooks/tutorial.ipynb

reference: install ## Write docs/reference.md from the settings' classes
	$(BIN)/python docs/make_reference.py
