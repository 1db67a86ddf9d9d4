# Each target sets up .venv first, so all that a fresh clone needs is Python 3.15 or later.
PYTHON ?= python3
EXTRAS ?= test
STAMP = .venv/installed-$(EXTRAS)

.PHONY: demo test setup

demo: $(STAMP)
	.venv/bin/python examples/quickstart.py

test: $(STAMP)
	.venv/bin/python -m pytest -q -n 2 --dist loadfile -m "not slow"

setup: $(STAMP)

$(STAMP): pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet -e ".[$(EXTRAS)]"
	touch $@
