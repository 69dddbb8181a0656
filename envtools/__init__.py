"""The data path between any Gymnasium environment and any learner."""

from envtools import batching, returns
from envtools._data.chunk import Chunk
from envtools._data.transitions import Transitions
from envtools._normalize import Normalizer
from envtools._recording.any_order import Recorder
from envtools._recording.collector import Collector
from envtools._recording.evaluate import evaluate
from envtools._recording.observe import ObserveInfo, VectorObserveInfo
from envtools._recording.policy import PolicyOutput
from envtools._recording.scores import EpisodeScore
from envtools.buffers import NStepBuffer, ReplayBuffer
from envtools.returns._steps import Steps
from envtools.vector import make_atari, make_vec
from envtools.vector._adapters import as_vector_env
from envtools.wrappers import RecordChunks, VectorRecordChunks

__version__ = "0.3.0"

__all__ = [
    "Chunk",
    "Collector",
    "EpisodeScore",
    "NStepBuffer",
    "Normalizer",
    "ObserveInfo",
    "PolicyOutput",
    "RecordChunks",
    "Recorder",
    "ReplayBuffer",
    "Steps",
    "Transitions",
    "VectorObserveInfo",
    "VectorRecordChunks",
    "as_vector_env",
    "batching",
    "evaluate",
    "make_atari",
    "make_vec",
    "returns",
]
