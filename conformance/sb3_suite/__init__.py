"""Runs the tests of Stable-Baselines3 and sb3-contrib with the classes of envtools."""
