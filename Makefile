PYTHON ?= python3
GPU_PYTHON ?= 3.12
BIN := .venv/bin
SGLANG_BIN := .venv-sglang/bin
# Tests start hundreds of processes, each of which would compile the sources again without bytecode.
# Three workers fill two cores, since many tests wait for a server.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 3
BY_FILE := --dist loadfile --no-loadscope-reorder

.PHONY: install install-sglang serve lint test test-main test-quick test-families test-server test-kernels \
  test-agents test-quantizers test-shipping test-sglang bench load soak wheels gpu-check lock

install: .venv/.installed
install-sglang: .venv-sglang/.installed

.venv/.serves: pyproject.toml requirements/constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements/constraints.txt --editable .
	touch $@

.venv/.installed: pyproject.toml requirements/constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements/constraints.txt --editable '.[dev]'
	touch .venv/.serves $@

.venv-sglang/.installed: pyproject.toml $(wildcard requirements/sglang-*.txt)
	$(PYTHON) -m venv .venv-sglang
	$(SGLANG_BIN)/pip install --quiet --no-warn-conflicts --requirement requirements/sglang-cpu.txt --editable .
	$(SGLANG_BIN)/pip install --quiet --no-deps --requirement requirements/sglang-bare.txt
	touch $@

serve: .venv/.serves
	@exec $(BIN)/dllm-triton serve --openai-port any $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy backend client load examples
	for model in model_repository/*/1/model.py; do $(BIN)/mypy $$model || exit 1; done
	$(BIN)/lint-imports

# Apart from the rest, since transformers would import its dependencies at each start.
.venv/lm-eval: .venv/.installed
	rm -rf $@
	$(BIN)/pip install --quiet --no-warn-script-location --constraint requirements/constraints.txt \
	  --prefix $@.partial 'lm-eval[api,hf]'
	mv $@.partial $@

# For its copies of published chat templates. None of its code is run.
.venv/trl: .venv/.installed
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@.partial trl==1.21.0
	mv $@.partial $@

# Codex CLI, Claude Code and Vercel's AI SDK from npm, and LiteLLM, which pins its own dependencies.
.venv/agents: .venv/.installed tests/agents/package.json
	rm -rf $@ $@.partial
	mkdir $@.partial
	cp tests/agents/package.json $@.partial
	npm install --prefix $@.partial --no-audit --no-fund --loglevel error
	$(PYTHON) -m venv $@.partial/litellm
	$@.partial/litellm/bin/pip install --quiet --no-compile litellm==1.115.1
	mv $@.partial $@

# The router of deploy/router.sh. Its Python part only starts it.
.venv/router: .venv/.installed
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@.partial smg==1.13.0 setproctitle==1.3.7
	mv $@.partial $@

# Apart from the rest, since transformers would import some of them, and they need other versions.
.venv/quantizers: .venv/.installed requirements/quantizers.txt
	rm -rf $@ $@.partial
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@.partial \
	  --requirement requirements/quantizers.txt
	mv $@.partial $@

# mypy uses one core, so the tests start beside it.
test: .venv/trl
	@$(MAKE) --no-print-directory --jobs 2 lint test-main

test-main: .venv/trl
	$(PYTEST) $(BY_FILE) tests/clients tests/engine tests/unit

test-quick: .venv/trl
	$(PYTEST) $(BY_FILE) tests/engine tests/unit

test-families: install
	$(PYTEST) $(BY_FILE) tests/families

test-server: .venv/lm-eval .venv/trl
	$(PYTEST) $(BY_FILE) tests/server tests/conformance

test-kernels: install
	$(PYTEST) tests/compiling
	TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= $(PYTEST) tests/cuda

# With only loopback, so that none of them can call home.
test-agents: .venv/agents .venv/trl
	unshare --map-root-user --net $(BIN)/pytest tests/agents

test-quantizers: .venv/quantizers
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest tests/quantizers

test-shipping: .venv/router
	tests/install-programs.sh
	$(PYTEST) $(BY_FILE) tests/shipping

test-sglang: install install-sglang
	$(SGLANG_BIN)/pytest --worker sglang tests/conformance tests/with_sglang

# llama.cpp is built from source, for this machine's processor.
.venv/.peer: .venv/.installed
	CXXFLAGS='-include $(CURDIR)/load/bench/llama_amx.h' \
	  $(BIN)/pip install --quiet --constraint requirements/constraints.txt \
	  --no-binary llama-cpp-python llama-cpp-python==0.3.38 gguf==0.19.0
	touch $@

bench: install-sglang .venv/.peer .venv/router
	tests/install-programs.sh
	$(BIN)/python -m load.bench $(ARGS)

load: install
	$(BIN)/python -m load.run_locust $(ARGS)

soak: install
	$(BIN)/python -m load.soak $(ARGS)

# What a GPU machine with torch and transformers usually lacks.
wheels:
	$(PYTHON) -m load.gpu.packages $(GPU_PYTHON)

# Needs no package index, and leaves the machine's Python as it is.
gpu-check:
	$(PYTHON) -m load.gpu $(ARGS)

lock:
	PYTHONPATH=$$(echo .venv/lm-eval/lib/*/site-packages) $(BIN)/pip freeze --exclude-editable \
	  | sed 's/+cpu$$//' > requirements/constraints.txt
