"""The direct path: acting and updating SB3's small MLPs on NumPy views of their weights.

On tiny tensors, most of torch's time is its overhead for each call. This package does the same
arithmetic without it. It changes no result beyond rounding, so a reader can skip it: SB3's own
`train` is its reference, and runs whenever there is any doubt.
"""
