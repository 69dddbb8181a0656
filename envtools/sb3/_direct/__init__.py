"""The direct path: acting and updating SB3's networks on NumPy views of their weights.

On small tensors, most of torch's time is its overhead for each call. This package does the same
arithmetic without it. It changes no result beyond rounding, so a reader can skip it: SB3's own
`train` is its reference, and runs whenever there is any doubt.

Start at `mixin`. It has `watch` look for a user's hooks, `build` make a learner, and `trial` hold
that against SB3. The learners, `ppo`, `q` and `sac`, are made of `nets`, `distributions` and
`optimizer`. Nothing here imports from the rest of `envtools.sb3`.
"""
