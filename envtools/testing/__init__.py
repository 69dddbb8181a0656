"""Tools for testing code that handles episode boundaries."""

from envtools.testing import reference
from envtools.testing._scripted import ScriptedEnv

__all__ = ["ScriptedEnv", "reference"]
