"""Tests of envtools against other people's envs and libraries. `make conformance` runs them."""
