"""The step table, behind the buffers, datasets and batching.

    Chunk -> link -> StepTable -> plan -> gather -> Transitions, Chunk

`link` says which step follows which. A plan turns a request into row numbers, and `gather` copies
those rows. Plans and `gather` only read a table, so its arrays may be mapped files.
`around` plans the steps before and after a given one.

These words have one meaning here:

    cell    A place in a chunk, numbered `t * N + n`.
    index   A step's number in order of arrival. It is never used again.
    row     A place in one of a table's arrays. A ring uses its rows again.
    run     As much of an episode as arrived with no step missing.
    tail    Where a lane stands: its latest run, and the position of the step that should come next.
"""
