"""Child processes that cannot hang their parent or outlive it.

`make_vec`, `run_workers` and `ActorPool` all speak to theirs in the same way:

    parent                                          child
    worker.send(request, timer)   --- request -->   calls that method of its handler
    for worker, reply in replies  <--- reply ----   and sends back its result or its `Failure`

Every request gets exactly one reply. If the child dies, or the timer expires at any point from the
first byte sent to the last byte received, the parent writes that reply itself, as a `Failure`.

    channel.py        moves whole messages
    protocol.py       gives the messages their meaning, and times them
    child.py          starts a process, waits for its replies, and ends it
    serialization.py  pickles the user's functions for a new interpreter
    failure.py        carries an error back
"""
