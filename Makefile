PYTHON ?= python3
BIN := .venv/bin
EXTRAS := wandb,tensorboard,sweep,metrics,gguf
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: setup demo lab test test-long check export bench docs

setup: .venv/installed

.venv/installed: settings.ini constraints.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt torch
	$(BIN)/python -m pip install --quiet --use-pep517 -c constraints.txt -e ".[$(EXTRAS),lab,dev]"
	ln -sf nbdev-test $(BIN)/nbdev_test
	touch $@

demo: setup
	$(BIN)/python -c 'from trainkit.recipes.demo import demo; demo()'

lab: setup
	$(BIN)/jupyter lab nbs/index.ipynb

export: setup
	$(BIN)/nbdev-export
	$(BIN)/python tools/write_calls.py > trainkit/_calls.pyi

# nbdev's own tests pass with stale exports, so export afresh into a scratch folder and compare.
check: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	scratch=$$(mktemp -d) && trap 'rm -rf $$scratch' EXIT && mkdir $$scratch/trainkit \
	  && cp -R nbs pyproject.toml settings.ini $$scratch && cp trainkit/__init__.py trainkit/py.typed $$scratch/trainkit \
	  && $(BIN)/python tools/write_calls.py > $$scratch/trainkit/_calls.pyi \
	  && (cd $$scratch && $(abspath $(BIN))/nbdev-export) && diff -r -x __pycache__ trainkit $$scratch/trainkit

# Two single-threaded workers get through tiny models faster than one worker with two threads.
test: check
	OMP_NUM_THREADS=1 $(BIN)/nbdev_test --n-workers 2
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 $(PYTEST)

test-long: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --long -m long $(PYTEST)

bench: setup
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[bench]"
	$(BIN)/python benchmarks/speed.py $(DATA) $(ARGS)

docs: setup
	$(BIN)/nbdev-docs
