"""The methods that all recording wrappers have."""

from __future__ import annotations

from collections.abc import Mapping

from envtools._data.chunk import Chunk
from envtools._recording.chunk_queue import hands_over_chunks
from envtools._recording.policy import Arrays
from envtools._recording.recorder import Recorder


class RecordingMethods:
    """For a wrapper that keeps all of its state in `_recorder`.

    A shallow copy of such a wrapper steps the same env, and so shares the recording too.
    """

    _recorder: Recorder

    def annotate(
        self,
        extras: Mapping[str, object] | None = None,
        state: Arrays | None = None,
        next_state: Arrays | None = None,
    ) -> None:
        """Attach the policy's outputs to the coming step. Do it for every step, or for none.

        Args:
            extras: `[N, ...]` values such as log-probabilities. The keys, shapes and dtypes stay
                those of the first step.
            state: `[N, ...]`, the recurrent state that the policy was given.
            next_state: `[N, ...]`, the state that it returned, which `Chunk.next_value` needs.
        """
        self._recorder.annotate(extras, state, next_state)

    @hands_over_chunks
    def pop_chunks(self) -> list[Chunk]:
        """Take the finished chunks that no `on_chunk` has taken.

        Returns:
            The `[length, N]` chunks, oldest first. The wrapper forgets them.
        """
        self._recorder.finish_if_full()
        return self._recorder.chunks.pop_all()

    def flush(self) -> None:
        """Finish the open chunk now, padded to `length`. Episodes carry on in the next one."""
        self._recorder.flush()
        if self._recorder.chunks.has_news:
            self._recorder.chunks.deliver()
