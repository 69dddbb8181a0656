"""`ChunkWriter`: the public face of writing, which finds a part and keeps it flushed."""

from __future__ import annotations

import os
import time
import weakref
from pathlib import Path
from typing import Any

from envtools._data import nest
from envtools._data.assembly import countable_chunk
from envtools._data.chunk import Chunk
from envtools._data.closing import Closing
from envtools._table.schema import Schema
from envtools.buffers._frame_codec import ImageOptions
from envtools.buffers._threads import Locked
from envtools.datasets import _folder
from envtools.datasets._layout import FileLayout
from envtools.datasets._part_writer import PartWriter

_FLUSH_SECONDS = 10.0


class ChunkWriter(Locked, Closing):
    """Appends chunks to a dataset on disk, which it makes if need be. Use it in a `with` block.

    The first chunk fixes the structure, shapes and dtypes. A dataset holds numbers and strings, in
    any nesting and with recurrent states, but no other Python objects.

    Threads may share a writer. Several writers may add to one dataset at once, and a copy in
    another process is a writer of its own. Episodes are joined only within one writer, so give all
    of a stream's chunks to the same one.

    A writer holds the latest observation of each lane until its stream's last chunk comes. After
    thousands of streams that were dropped midway, close it and open another.

    Args:
        path: The dataset's folder.
        frame_stack: The number of frames along an image's first axis. Each is then stored once.
        compress: Store images losslessly compressed. It needs the `atari` extra. A dataset that
            has steps already keeps its own `frame_stack` and `compress`.

    Examples:
        >>> import tempfile
        >>> from envtools import Collector
        >>> from envtools.datasets import Dataset
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with ChunkWriter(folder) as writer:
        ...         for chunk in Collector("CartPole-v1", length=32, total_steps=100):
        ...             writer.add(chunk)
        ...     len(Dataset(folder))
        100
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        frame_stack: int | None = None,
        compress: bool = False,
    ) -> None:
        super().__init__()
        self._path = _folder.absolute(path)
        self._options = ImageOptions.checked(frame_stack, compress)
        _folder.create(self._path)
        self._read_folder()
        self._part: PartWriter | None = None  # taken when the first chunk comes
        self._closed = False
        self._flushed_at = time.monotonic()

    @property
    def path(self) -> Path:
        """The dataset's folder."""
        return self._path

    def __repr__(self) -> str:
        return f"ChunkWriter({str(self._path)!r})"

    def add(self, chunk: Chunk[Any]) -> None:
        """Append a chunk's valid rows. If this raises, as on a full disk, none of them is added.

        Once it returns, readers can see the steps, and they survive a kill or a full disk. Each
        call has a fixed cost, so prefer long chunks.

        Args:
            chunk: `[T, N]`, of any stream, with the structure, shapes and dtypes of the first.
        """
        chunk = countable_chunk("chunk", chunk)
        with self._lock:
            if self._closed:
                raise ValueError(
                    "this ChunkWriter is closed. A wrapper hands over its last chunk when it is "
                    "closed, so close the env before the writer"
                )
            if time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
                self.flush()
            if self._part is not None and self._part.is_full:
                self._part.close()
            if self._part is None or self._part.closed:
                self._part = self._take_part(chunk)
            else:
                self._part.layout.check(chunk)
            self._part.add(chunk)

    def flush(self) -> None:
        """Return once all added steps are on the disk, safe from a power cut.

        `add` begins with this if the last flush is 10 seconds old. Episodes that are running go on
        afterwards.
        """
        with self._lock:
            if self._part is not None and not self._part.closed:
                self._part.flush()
            self._flushed_at = time.monotonic()

    def close(self) -> None:
        """Flush, and stop. Episodes that are still running stay unfinished."""
        with self._lock:
            if self._part is not None:
                self._part.close()
            self._closed = True

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self._path, **self._options._asdict()}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        ChunkWriter.__init__(self, **saved)

    def _after_fork(self, child: tuple[int, ...]) -> None:
        if self._part is not None:
            self._part.abandon()  # the parent goes on in it

    def _read_folder(self) -> tuple[FileLayout | None, int]:
        """Return the dataset's layout, which must go with the options, and its number of parts."""
        records = _folder.read(self._path)
        layout = _folder.layout_of(self._path, records)
        if layout is None:
            return None, 0
        for name, own in layout.options._asdict().items():
            asked = getattr(self._options, name)
            if asked and asked != own:  # an option that was left at its default goes with any
                raise ValueError(
                    f"{name}={asked} differs from the dataset's {name}={own}; leave it out, "
                    "or write to a new folder"
                )
        return layout, len(records)

    def _take_part(self, chunk: Chunk) -> PartWriter:
        """Check a chunk against the dataset as it is now, and get a part to write it to."""
        if not nest.leaves(chunk.obs):
            raise ValueError(f"the chunk's obs must hold at least one array, got {chunk.obs}")
        folder = None
        while folder is None:  # another writer may come first
            known, parts = self._read_folder()
            layout = known or FileLayout(Schema.of_chunk(chunk), self._options)
            layout.check(chunk)
            folder = _folder.take_free_part(self._path, parts)
            folder = folder or _folder.add_part(self._path, parts, layout)
        part = PartWriter(folder, layout)
        # A pool's task may be sent a copy and drop it. Each would otherwise use up a part.
        weakref.finalize(self, _free_part, part, os.getpid()).atexit = False
        self._flushed_at = time.monotonic()
        return part


def _free_part(part: PartWriter, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's part alone
        part.close()
