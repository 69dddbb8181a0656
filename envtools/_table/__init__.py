"""The step table, behind the buffers and batching.

    Chunk -> link -> StepTable -> plan -> gather -> Transitions, Chunk

`link` says which step follows which. A plan turns a request into row numbers, and `gather` copies
those rows. Plans and `gather` only read a table, so its arrays may be mapped files.
"""
