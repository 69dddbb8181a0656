"""Child processes that cannot hang their parent or outlive it.

`make_vec`, `run_workers` and `ActorPool` all speak to theirs in the same way:

    parent (worker.py)                           child (protocol.py)
    worker.send(request, timer)   --- request -->   serve(channel, handler) calls the method
    for worker, reply in replies  <--- reply ----   and sends back its result or its `Failure`

Every request gets exactly one reply. If the child dies, or the timer expires at any point from the
first byte sent to the last byte received, the parent writes that reply itself, as a `Failure`.

Messages go over a socket (channel.py). A vector env's empty ones may take a shortcut (doorbell.py).
"""
