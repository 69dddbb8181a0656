"""From resets and steps to chunks and scores.

`recorder.py` decides what each row holds, and writes it to an `open_chunk.py`. The recording
wrappers feed it from the user's loop, and `collector.py` and `evaluate.py` from a loop of their
own, which calls a policy (`policy.py`) and keeps the episodes' `scores.py`.

`any_order.py` has the public `Recorder`, for lanes that do not move together. Both kinds of
recorder are a `source.py` of chunks.
"""
