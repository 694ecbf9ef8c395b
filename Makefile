PYTHON ?= python3
BIN := .venv/bin

.PHONY: install serve lint test lock

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

serve: install
	@exec $(BIN)/dllm-triton serve $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy backend client load
	for model in model_repository/*/1/model.py; do $(BIN)/mypy $$model || exit 1; done
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest

lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt
