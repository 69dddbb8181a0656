PYTHON ?= python3

.PHONY: demo test lint bench clean

demo: .venv/.demo  ## Train A2C on CartPole-v1 until it is solved
	.venv/bin/python examples/a2c.py

test: .venv/.dev
	.venv/bin/python -m pytest $(ARGS)

lint: .venv/.dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy

bench: .venv-bench/.ready  ## The peers get an environment of their own. ARGS picks benchmarks.
	.venv-bench/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv .venv-bench

%/bin/python:
	$(PYTHON) -m venv $*

.venv/.demo: pyproject.toml constraints.txt | .venv/bin/python
	.venv/bin/python -m pip install -q -c constraints.txt -e ".[torch]"
	touch $@

.venv/.dev: pyproject.toml constraints.txt | .venv/bin/python
	.venv/bin/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@ .venv/.demo

.venv-bench/.ready: pyproject.toml constraints.txt benchmarks/peers.txt | .venv-bench/bin/python
	.venv-bench/bin/python -m pip install -q -c constraints.txt -e ".[atari,ray,sb3]" -r benchmarks/peers.txt
	touch $@

.PRECIOUS: %/bin/python
