"""Chunks on disk: record for days, and sample from more steps than fit in memory."""

from envtools.datasets._dataset import Dataset
from envtools.datasets._writer import ChunkWriter

__all__ = ["ChunkWriter", "Dataset"]
