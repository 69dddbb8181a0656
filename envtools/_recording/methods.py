"""The methods that all recording wrappers have."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

from envtools._data.chunk import Chunk
from envtools._recording import copies
from envtools._recording.chunk_queue import hands_over_chunks
from envtools._recording.policy import Arrays
from envtools._recording.recorder import Recorder

_Self = TypeVar("_Self", bound="RecordingMethods")


class RecordingMethods:
    """For a wrapper that keeps all of its state in `_recorder`.

    A shallow copy of such a wrapper steps the same env, and so shares the recording too.
    """

    _recorder: Recorder

    def __copy__(self: _Self) -> _Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fingerprint": copies.fingerprint(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not copies.kept_its_state(self, vars(self).pop("_fingerprint", {})):
            self._lose_env()

    def _lose_env(self) -> None:
        self._recorder.lose_env()

    def _warn_of_unrecorded_step(self) -> None:
        warnings.warn(
            "this env was copied or unpickled without its state, so this step does not follow "
            "from the last observation and is not recorded; call reset() on such a copy first",
            RuntimeWarning,
            stacklevel=3,
        )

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
