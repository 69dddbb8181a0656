PYTHON ?= python3
NUMPY_1_TESTS = $(addprefix tests/,data returns buffers batching datasets torch test_saved.py test_normalizer.py)
# Wine 8 crashes in ray.init, and lacks a DLL that mypy needs. On Windows itself these tests run too.
NOT_UNDER_WINE = --ignore tests/parallel/test_ray.py --ignore tests/test_types.py

.PHONY: demo test lint docs installs conformance windows bench clean

demo: .venv/.demo  ## Train an agent in NumPy on CartPole-v1, and check its return math
	.venv/bin/python examples/demo.py

test: .venv/.dev
	.venv/bin/python -m compileall -q envtools tests  # once, for the many processes that tests start
	.venv/bin/python -m pytest -n auto --maxprocesses 4 $(ARGS)

lint: .venv/.dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy

docs: .venv-tools/.ready  ## Build the manual into site/. Any warning is an error.
	.venv-tools/bin/mkdocs build --strict

installs: .venv-tools/.ready  ## Install in clean environments, and run there. ARGS picks groups.
	.venv-tools/bin/python .ci/installs.py $(ARGS)

conformance: .venv-conformance/.ready  ## Test against other people's envs, and run SB3's own tests. ARGS goes to pytest.
	.venv-conformance/bin/python -m pytest -o testpaths=conformance $(ARGS)

windows: .venv-tools/.ready  ## Run the tests on Python for Windows, under Wine. ARGS goes to pytest.
	.ci/wine.sh -m pytest -n 2 $(NOT_UNDER_WINE) $(ARGS)
	NUMPY=1 .ci/wine.sh -m pytest -n 2 --ignore tests/returns/test_jax.py $(or $(ARGS),$(NUMPY_1_TESTS))  # JAX needs NumPy 2

bench: .venv-bench/.ready  ## Rewrite the tables of docs/benchmarks.md. ARGS picks benchmarks.
	.venv-bench/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv .venv-bench .venv-conformance .venv-tools .venv-wine site

%/bin/python:
	$(PYTHON) -m venv $*

.venv/.demo: pyproject.toml constraints.txt | .venv/bin/python
	.venv/bin/python -m pip install -q -c constraints.txt -e .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | .venv/bin/python
	.venv/bin/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@ .venv/.demo

.venv-bench/.ready: pyproject.toml constraints.txt benchmarks/peers.txt | .venv-bench/bin/python
	.venv-bench/bin/python -m pip install -q -c constraints.txt -e ".[atari,ray,sb3]" -r benchmarks/peers.txt
	touch $@

.venv-conformance/.ready: pyproject.toml constraints.txt conformance/requirements.txt | .venv-conformance/bin/python
	.venv-conformance/bin/python -m pip install -q -c constraints.txt -e ".[sb3]" -r conformance/requirements.txt
	touch $@

.venv-tools/.ready: constraints.txt | .venv-tools/bin/python
	.venv-tools/bin/python -m pip install -q -c constraints.txt mkdocs mkdocstrings-python ruff uv
	touch $@

.PRECIOUS: %/bin/python
