PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs bench

demo: $(VENV)/.base
	$(BIN)/latentgym compare umv ac6 random

test: $(VENV)/.ready
	$(BIN)/pytest -q -n 2

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.ready
	$(BIN)/zensical build --clean --strict 2>$(VENV)/docs.log || { cat $(VENV)/docs.log; exit 1; }
	! grep griffe: $(VENV)/docs.log  # --strict does not count a faulty docstring

# DATA is an optional directory of measured data; see benchmarks/measured.py.
bench: $(VENV)/.ready
	$(BIN)/pip install -q -e ".[bench]"
	$(BIN)/python benchmarks/fit_speed.py
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/accuracy.py
	$(BIN)/python benchmarks/process_logs.py
	$(BIN)/python benchmarks/interval_coverage.py
	$(BIN)/python benchmarks/online.py
	$(BIN)/python benchmarks/commissioning.py
	$(BIN)/python benchmarks/adaptive_gain.py
	$(if $(DATA),$(BIN)/python benchmarks/measured.py "$(DATA)")
	$(if $(DATA),$(BIN)/python benchmarks/nonlinear.py "$(DATA)")
	$(BIN)/python benchmarks/nonlinear_control.py
	$(BIN)/python benchmarks/ablations.py $(if $(DATA),--data "$(DATA)")

# ControlGym pins an old Gymnasium and NumPy, yet runs on the newest: hence --no-deps.
$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	$(BIN)/pip install -q --no-deps controlgym==1.0.0
	touch $@

# The development tools and every extra, PyTorch among them.
$(VENV)/.ready: $(VENV)/.base
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
