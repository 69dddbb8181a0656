"""Checks that find faults at episode boundaries in your own code, and name them."""

from envtools.testing import reference
from envtools.testing._checks import check_gae, check_nstep, check_nstep_buffer
from envtools.testing._chunk_rules import assert_chunk
from envtools.testing._scripted import ScriptedEnv
from envtools.testing._vector_env import VectorEnvReport, check_vector_env

__all__ = [
    "ScriptedEnv",
    "VectorEnvReport",
    "assert_chunk",
    "check_gae",
    "check_nstep",
    "check_nstep_buffer",
    "check_vector_env",
    "reference",
]
