# Every target sets up what it needs. To use an environment as it is: make test VENV=DIR SETUP=
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
SETUP ?= $(VENV)/.installed
EXTRAS ?= dev$(if $(shell command -v nvidia-smi),$(comma)cuda)
# podman first: where both exist, `docker` is often only a client.
ENGINE ?= $(if $(shell command -v podman),podman,docker)

comma := ,
BIN := $(abspath $(VENV))/bin
export ENGINE
export ORT_DISABLE_TELEMETRY := 1
# An installed package has its bytecode. Without it, each process compiles the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help setup demo lint test test-long gpu-check gpu-evidence bench evidence-db pins \
	image image-cpu image-test image-cuda-test install-test

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "%-19s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x "$(BIN)/pip" || $(PYTHON) -m venv "$(VENV)"
	"$(BIN)/pip" install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'
	"$(BIN)/pip" install --quiet --no-deps tianshou==2.1.0
	touch "$@"

setup: $(SETUP) ## Make the virtual environment, at the pinned versions

demo: DB := --db build/demo/evalsvc.duckdb
demo: setup ## Evaluate the Breakout agent, query the result and draw one state
	"$(BIN)/evalsvc" evaluate evidence/breakout.pt $(DB)
	"$(BIN)/evalsvc" sql $(DB) \
		'SELECT run_id, env_id, episodes, score_mean, overestimation_gap, max_abs_error FROM runs'
	"$(BIN)/evalsvc" plot latest --at action-gap -o build/demo/state.png $(DB)

lint: setup ## Check style, types and layers
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	@# mypy takes a package's name from its folder, and trainer/ installs under another.
	mkdir -p build/types && ln -sfn ../../trainer build/types/evalsvc_trainer
	MYPYPATH=build/types "$(BIN)/mypy" -p evalsvc -p evalsvc_trainer
	"$(BIN)/lint-imports"

test: lint ## Lint, then run the tests and the example gates
	"$(BIN)/pytest" -n 2 --dist worksteal -m 'not long'
	"$(BIN)/python" -m benchmarks.gpu_evidence --device cpu --small --commit none -o build/cpu.json
	rm -rf build/gate
	"$(BIN)/evalsvc" gate examples/cartpole.pt --config examples/gate.toml \
		--db build/gate/evalsvc.duckdb
	"$(BIN)/evalsvc" gate evidence/breakout.pt --config examples/breakout-gate.toml \
		--db build/gate/evalsvc.duckdb

test-long: setup ## Run the tests that are too slow for every commit
	"$(BIN)/python" -m venv build/duckdb-1.4
	build/duckdb-1.4/bin/pip install --quiet 'duckdb==1.4.*'
	EVALSVC_TEST_DUCKDB_14="$(abspath build/duckdb-1.4/bin/python)" "$(BIN)/pytest" -m long

gpu-check: setup ## Run every CUDA check that this machine allows, and list the others
	"$(BIN)/pytest" -m cuda -rs --no-fold-skipped

gpu-evidence: COMMIT ?= $(shell git rev-parse --short HEAD)
gpu-evidence: setup ## Run the CUDA tests and benchmarks, offline, into evidence/gpu/
	"$(BIN)/python" -m benchmarks.gpu_evidence --commit "$(COMMIT)" -o evidence/gpu/cuda.json

bench: setup ## Measure the table of targets into docs/performance.md; ROWS=pong for one row
	"$(BIN)/python" -m benchmarks.targets $(ROWS)

evidence-db: setup ## Load the committed evidence files into evidence/evalsvc.duckdb
	"$(BIN)/evalsvc" runs import evidence

pins: setup ## Bring constraints.txt in line with pyproject.toml; PINS=--upgrade moves every pin
	"$(BIN)/pip" install --quiet --constraint constraints.txt uv
	"$(BIN)/uv" pip compile --quiet $(PINS) --all-extras --no-annotate --python-version $$(cat .python-version) \
		--python-platform x86_64-manylinux_2_28 --custom-compile-command 'make pins' \
		--output-file constraints.txt pyproject.toml scripts/pins.in

image: setup ## Build the CUDA image, evalsvc, which also runs with no GPU
	PATH="$(BIN):$$PATH" scripts/build-image cuda evalsvc

image-cpu: setup ## Build the slim image, evalsvc:cpu
	PATH="$(BIN):$$PATH" scripts/build-image cpu evalsvc:cpu

image-test: image-cpu ## Build the slim image and run the main job in it
	scripts/test-image evalsvc:cpu
	test $$($(ENGINE) image inspect --format '{{.Size}}' evalsvc:cpu) -lt 1800000000

image-cuda-test: image ## Build the CUDA image and run the main job in it, with no GPU
	scripts/test-image evalsvc

install-test: setup ## Install from a wheel and from a git URL, and run the main job from each
	PATH="$(BIN):$$PATH" scripts/test-install python
