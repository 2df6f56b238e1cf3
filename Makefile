PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
FUZZ_SECONDS ?= 1800
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
PIP_INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: install test test-slow fuzz lint reference check-wheel constraints exp-speed exp-race

install: .venv/.installed

.venv/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) --editable '.[dev]'
	touch $@

.venv/.peers-installed: .venv/.installed
	$(PIP_INSTALL) --editable '.[dev,bench]'
	touch $@

test: install
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: install
	$(PYTEST) -m slow $(ARGS)

fuzz: install
	FUZZ_SECONDS=$(FUZZ_SECONDS) $(BIN)/pytest -m fuzz --capture=no tests/verification $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy ctrl_rl envs
	$(BIN)/lint-imports --no-cache

reference: install
	$(BIN)/python docs/generate_reference.py

check-wheel: install
	.ci/check-install wheel

constraints: install
	head -n 1 constraints.txt > constraints.new
	$(BIN)/pip freeze --exclude-editable | sed 's/+.*//' >> constraints.new
	mv constraints.new constraints.txt

exp-speed: .venv/.peers-installed
	$(BIN)/python experiments/speed.py $(ARGS)

exp-race: .venv/.peers-installed
	$(BIN)/python experiments/race.py $(ARGS)

sweep-%: experiments/sweeps/%.yaml install
	$(BIN)/ctrl-rl sweep $< $(ARGS)

exp-%: experiments/%.py install
	$(BIN)/python $< $(ARGS)

exp-%: experiments/%.yaml install
	$(BIN)/ctrl-rl experiment $< $(ARGS)
