name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    runs-on: ubuntu-24.04 # a newer image may lack Python 3.10
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        targets:
          - lint test
          - docs
          - conformance
          - installs ARGS="wheel git read-only"
          - installs ARGS=lowest
          - installs ARGS=newest
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # installing from a git URL clones this checkout
      - uses: actions/setup-python@v6
        with:
          python-version: | # the last one is the default
            3.10
            3.13
            3.11
      - run: make ${{ matrix.targets }}

  other-systems:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        system: [windows-2025, macos-15]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install -c constraints.txt -e ".[dev]"
      - run: python -m pytest -n 2
