"""The methods that all recording wrappers have."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from envtools._data.chunk import Chunk
from envtools._recording.notes import Note
from envtools._recording.outbox import Outbox
from envtools._recording.recorder import Recorder


class RecordingMethods:
    """For a wrapper that sets `_recorder` and `_outbox`."""

    _recorder: Recorder
    _outbox: Outbox

    def annotate(
        self, extras: Mapping[str, Any] | None = None, state: Any = None, next_state: Any = None
    ) -> None:
        """Attach the policy's outputs to the coming step. Do it for every step, or for none.

        Args:
            extras: Values such as log-probabilities, batched as the action is. The keys, shapes
                and dtypes stay those of the first step.
            state: The recurrent state that the policy was given, with lanes first.
            next_state: The state that it returned, which `Chunk.next_value` needs.
        """
        self._recorder.annotate(Note(extras, state, next_state))

    def pop_chunks(self) -> list[Chunk]:
        """Return the finished chunks, oldest first, and forget them."""
        return self._outbox.pop()

    def flush(self) -> None:
        """Finish the open chunk now, padded to `length`. Episodes carry on in the next one."""
        self._recorder.flush()
        self._outbox.deliver(self._recorder.finished)
