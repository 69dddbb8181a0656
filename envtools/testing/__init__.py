"""Checks that find faults at episode boundaries in your own code, and name them."""

from envtools.testing import reference
from envtools.testing._agent import check_agent
from envtools.testing._buffers import check_nstep_buffer, check_replay
from envtools.testing._checks import check_gae, check_nstep, check_returns
from envtools.testing._chunk_rules import assert_chunk
from envtools.testing._scripted import ProbeEnv, ScriptedEnv
from envtools.testing._vector_env import VectorEnvReport, check_vector_env

__all__ = [
    "ProbeEnv",
    "ScriptedEnv",
    "VectorEnvReport",
    "assert_chunk",
    "check_agent",
    "check_gae",
    "check_nstep",
    "check_nstep_buffer",
    "check_replay",
    "check_returns",
    "check_vector_env",
    "reference",
]
