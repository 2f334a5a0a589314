PYTHON ?= python3
INSTALLED := .venv/.installed

.PHONY: install demo test lint

install: $(INSTALLED)

# Only what is imported gets compiled: all of it would take minutes, and none would slow every start.
$(INSTALLED): setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --no-compile --disable-pip-version-check -c constraints.txt -e '.[dev]'
	PYTHONDONTWRITEBYTECODE= .venv/bin/python -c 'import modeling_uniter.cli.commands, modeling_uniter.training.demo, peft, datasets'
	touch $@

demo: $(INSTALLED)
	.venv/bin/uniter demo
	.venv/bin/python examples/run_search.py

# The tests' models are too small to gain from threads, so files run side by side instead.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= .venv/bin/python -m pytest -n auto --maxprocesses 4 --dist loadfile

lint: $(INSTALLED)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
