# onnxruntime, which the tests need, has no build yet for a Python newer than .python-version.
PYTHON ?= $(shell command -v python$(shell cat .python-version) || echo python3)
BIN := .venv/bin

.PHONY: demo test gpu

demo: .venv/.installed
	$(BIN)/python train_sft.py
	$(BIN)/python evaluate.py

test: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# Installs nothing and needs no network. Pass BIN=... for another environment.
GPU_RESULTS ?= results/gpu-$(shell date +%Y%m%d-%H%M%S)
gpu: OUT := $(GPU_RESULTS)
gpu:
	$(BIN)/python -c "import torch; torch.zeros(1, device='cuda')"
	mkdir -p $(OUT)
	$(BIN)/python -m pytest tests/test_gpu.py
	PYTHONPATH=. $(BIN)/python kernels/parity.py --json $(OUT)/parity.json
	PYTHONPATH=. $(BIN)/python kernels/timing.py --json $(OUT)/kernels.json
	PYTHONPATH=. $(BIN)/python benchmarks/speed.py --quick --offline --size 512 --repeats 3 \
		--only "paper edit" SFT "round, guided" --json $(OUT)/speed.json

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml requirements.txt | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml requirements.txt | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.installed
