# onnxruntime has no build for Python 3.15 yet, and the torch that Composer pins has none after 3.13.
PYTHON ?= python$(shell cat .python-version)
PINNED_PYTHON ?= python3.13
# pip skips compiling, so the first import has to cache its bytecode.
unexport PYTHONDONTWRITEBYTECODE
PIP = -m pip install --quiet --no-compile
PYTEST = -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-pinned test-slow test-architectures test-vllm lint bench studies check-install check-foundry

demo: .venv/installed
	.venv/bin/composer-fx train quickstart

test: .venv/installed-for-tests
	OMP_NUM_THREADS=1 .venv/bin/python $(PYTEST) -m "not slow"

test-pinned: .venv-pinned/installed
	OMP_NUM_THREADS=1 .venv-pinned/bin/python $(PYTEST) -m "not slow" $(TESTS)

test-slow: .venv/installed-for-tests .venv-pinned/installed
	OMP_NUM_THREADS=1 .venv/bin/python $(PYTEST) -m slow
	OMP_NUM_THREADS=1 .venv-pinned/bin/python $(PYTEST) -m slow

# `make test` runs a sample of these, which changes daily.
test-architectures: .venv/installed-for-tests
	OMP_NUM_THREADS=1 .venv/bin/python $(PYTEST) --dist load tests/architectures --all-architectures

# vLLM's wheel is imported without its compiled code, so it needs no GPU and few of its requirements.
VLLM_PACKAGES = vllm==0.36.0 humming-kernels==0.1.20 blake3 cachetools cbor2 cloudpickle einops msgspec pybase64 pyzmq
test-vllm: .venv/installed-for-tests .venv-vllm/installed
	VLLM_DIRECTORY=$(CURDIR)/.venv-vllm .venv/bin/python -m pytest tests/vllm

.venv-vllm/installed: Makefile | .venv/installed
	rm -rf .venv-vllm
	.venv/bin/python $(PIP) --no-deps --target .venv-vllm $(VLLM_PACKAGES)
	touch $@

lint: .venv/installed-for-tests
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/pyright
	.venv/bin/lint-imports --no-cache

# DEVICE=cuda runs the benchmarks on a GPU.
DEVICE ?= cpu
bench: .venv/installed-for-tests
	for name in stochastic padding fused_loss fusion capture quantization wide commands; do .venv/bin/python -m benchmarks.$$name --device $(DEVICE) || exit; done
	.venv/bin/python -m benchmarks.export

# Needs Debian's dataset-fashion-mnist, wordnet-base and bible-kjv, and downloads pretrained models.
studies: .venv/installed-for-tests
	OMP_NUM_THREADS=1 .venv/bin/python -m benchmarks.studies --jobs 2
	OMP_NUM_THREADS=1 .venv/bin/python -m benchmarks.four_bit --methods nearest calibrated selected-mix $(addprefix random-mix-,0 1 2 3)

check-install:
	bash tests/cli/check_install.sh

check-foundry:
	bash tests/cli/check_foundry.sh

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	.venv/bin/python $(PIP) --upgrade pip
	.venv/bin/python $(PIP) --editable .
	.venv/bin/python $(PIP) --no-deps mosaicml==0.32.1
	touch $@

.venv/installed-for-tests: .venv/installed
	.venv/bin/python $(PIP) --editable ".[test,lint]"
	touch $@

.venv-pinned/installed: setup.cfg
	$(PINNED_PYTHON) -m venv .venv-pinned
	.venv-pinned/bin/python $(PIP) --upgrade pip
	.venv-pinned/bin/python $(PIP) --editable ".[test]"
	touch $@
