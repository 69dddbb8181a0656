"""From resets and steps to chunks and scores.

`recorder.py` decides what each row holds, and writes it to an `open_chunk.py`. The recording
wrappers feed it from the user's loop, and `collector.py` and `evaluate.py` from a loop of their
own, which calls a policy (`policy.py`) and keeps the episodes' `scores.py`.
"""
