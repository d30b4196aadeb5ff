PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n auto --maxprocesses 8 --dist loadgroup
# Nothing is byte-compiled as it is installed, and many processes import torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-all test-vllm lint clean

run: .venv/.has-plot
	$(BIN)/fp4kit bench $(ARGS)

test: .venv/.has-test
	$(PYTEST) -m "not (slow or compile)" $(ARGS)

test-all: .venv/.has-test
	$(PYTEST) $(ARGS)

# vLLM pins torch and Numba, so it gets an environment of its own. The CPU kernels are tested on that Numba too.
test-vllm: .venv-vllm/.has-test-vllm
	.venv-vllm/bin/pytest -n auto --maxprocesses 4 --dist loadgroup tests/vllm tests/kernels/test_simd.py tests/kernels/test_decoding.py $(ARGS)

lint: .venv/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf .venv .venv-vllm

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# One stamp for each extra that has been installed.
.venv/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	touch $@

# uv installs vLLM's 9 GB in a quarter of pip's time.
.venv-vllm/.has-test-vllm: pyproject.toml
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install --quiet uv
	.venv-vllm/bin/uv pip install --quiet --python .venv-vllm --upgrade-package vllm --editable ".[test-vllm]"
	touch $@
