# Each target sets up .venv first. Choose the interpreter with, say, make test PYTHON=python3.12.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

# Tests start Python hundreds of times, and each would compile the package's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: book serve quick test ruff lab outputs fingerprints pins clean

book: .venv/installed
	$(BIN)/jupyter-book build . --all --warningiserror --keep-going

# Cells run only in a page that is served. Answers are stored by address, so keep to one port.
PORT ?= 8000
serve: export MATMUL_BOOK_SITE ?= http://127.0.0.1:$(PORT)/
serve: book
	$(BIN)/python -m http.server --bind 127.0.0.1 --directory _build/html $(PORT)

# Compiled kernels are kept between runs, except in CI.
KERNELS := .venv/kernel-cache
PYTEST := $(BIN)/pytest -q --kernel-cache $(KERNELS)

# No compiler, browser or notebook, and a sample of each long sweep: see conftest.py.
# The test of doctor runs every version, and nbval takes over a second to import.
NOT_QUICK := tests/book tests/commands/test_record.py tests/figures/test_in_a_browser.py
quick: ruff
	$(PYTEST) -n auto --maxprocesses 8 --dist worksteal -p no:nbval --sample \
		-m "not (gpu or compiler or slow or not_quick)" -k "not doctor" \
		$(NOT_QUICK:%=--ignore=%) tests

# With CARDS=all, the chapters' kernels are also compiled for every supported card.
# With SLOW=1, the tests marked slow run too. mypy and PyTorch's tests take a core each.
PYTORCH_TESTS := tests/pytorch tests/dispatch/test_no_storage.py \
	tests/test_architecture.py::test_only_nn_needs_pytorch \
	tests/release/test_release.py::test_a_name_imports_with_its_parameters
test: ruff .venv/pytorch/installed
	$(if $(CI),rm -rf $(KERNELS))
	$(BIN)/mypy & PYTHONPATH=$(CURDIR)/.venv/pytorch $(PYTEST) -m "not gpu" $(PYTORCH_TESTS); \
		tests=$$?; wait $$! && exit $$tests
	$(PYTEST) -n auto --maxprocesses 8 --dist loadgroup $(if $(SLOW),--slow) tests
	$(PYTEST) -n auto --maxprocesses 4 --dist loadscope --nbval --cards='$(CARDS)' notebooks

ruff: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# Installs only what a reader needs. EXTRA, cu13 or cu12, adds NVIDIA's compiler.
EXTRA ?= $(if $(shell command -v nvidia-smi),cu13)
lab: .venv/lab-$(EXTRA)
	$(BIN)/python -m matmul_book lab

# Reruns the notebooks with no GPU. Timing cells keep their recorded output.
outputs: fingerprints
	$(BIN)/python -m matmul_book outputs

# Notes which kernels have changed, so that pages can say which results are older than the code.
fingerprints: .venv/installed
	$(BIN)/python -m matmul_book fingerprints

# Rewrites requirements.txt from pyproject.toml. It needs uv.
pins:
	uv pip compile pyproject.toml --group dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements.txt

clean:
	rm -rf _build .venv

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 14))' || \
		{ echo "This needs Python 3.11 to 3.14. Name one: make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/installed: requirements.txt pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --requirement requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

# PyTorch's CPU build, in a folder that only its tests see. The usual build brings gigabytes of CUDA
# libraries. pip finds this one only if it has been told where to look; uv knows.
PYTORCH := 2.13.0
APART := --quiet --target .venv/pytorch --constraint requirements.txt
.venv/pytorch/installed: requirements.txt Makefile | .venv/installed
	rm -rf $(@D)
	$(BIN)/python -m pip install $(APART) --no-compile torch==$(PYTORCH)+cpu || { \
		echo "pip could not install PyTorch's CPU build, so uv will."; \
		$(BIN)/python -m pip install --quiet uv && \
		$(BIN)/python -m uv pip install $(APART) --torch-backend cpu torch==$(PYTORCH); }
	PYTHONPATH=$(@D) $(BIN)/python -c "import torch"
	touch $@

# The pins are for CUDA 13, so cu12 goes without them.
.venv/lab-$(EXTRA): requirements.txt pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[lab$(EXTRA:%=,%)]" \
		$(if $(filter cu12,$(EXTRA)),,--constraint requirements.txt)
	touch $@
