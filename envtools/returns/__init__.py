"""Return and advantage estimators that are right at every episode boundary.

Each takes a `Chunk` or `Steps`, and then keywords shaped like its `reward`: `[T, N]`, or `[T]` for
one lane of `Steps`. In the equations, `r` is the reward, `V[t]` is `value[t]`, and `V'[t]` is
`next_value[t]`, the value of `next_obs[t]`.

- `g[t]` is `gamma`, or 0 where the row is terminated. `gamma` is a number or an array.
- A window ends at either flag, before an invalid or `reset` row, and at the last row. There the
  recursion stops and `V'[t]` is used in full.
- Invalid rows give 0, and a NaN in a cell that is not used stays out of the result.
- `reward=` takes the place of the recorded rewards.
- Values may have trailing axes, `[T, N, ...]`, and results have the same. `reward` and `gamma` may
  have the first of those axes or all of them, and are repeated along the rest.
- Results are float32, or float64 if the values are. Torch values give detached torch results on
  the same device, and JAX values give NumPy results.

`transitions` needs no values: it folds a chunk's rewards by the same rules, and takes no `Steps`.
"""

from envtools.returns._estimators import gae, nstep, retrace, td_lambda, transitions, vtrace

__all__ = ["gae", "nstep", "retrace", "td_lambda", "transitions", "vtrace"]
