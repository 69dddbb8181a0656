"""Return and advantage estimators that are right at every episode boundary.

Each takes a `Chunk` or `Steps`, and then keywords shaped like its `reward`: `[T, N]`, or `[T]` for
one lane of `Steps`. In the equations, `r` is the reward, `V[t]` is `value[t]`, and `V'[t]` is
`next_value[t]`, the value of `next_obs[t]`.

- `g[t]` is `gamma`, or 0 where the row is terminated. `gamma` is a number or an array.
- A window ends at either flag, before an invalid or `reset` row, and at the last row. There the
  recursion stops and `V'[t]` is used in full.
- Invalid rows give 0, and a NaN in a cell that is not used stays out of the result.
- `reward=` takes the place of the recorded rewards.
- Results are float32, or float64 if the values are, as a list of Python floats is. JAX values give
  NumPy results, and bfloat16 is read as float32.
- Torch values give detached tensors on the same device, though the work is done on the CPU. A type
  checker takes the kind of the result from the first keyword.
- The time is linear in `T * N`. A lane's result is the same to the last bit, however many lanes lie
  beside it.

Values may have trailing axes, `[T, N, ...]`, and results have the same. `value` and `next_value`
have one shape, and `log_rho` is always `[T, N]`.

- Each entry is estimated by itself. For quantiles, `nstep` so gives the distributional target,
  while the others mix quantile `i` of one step with quantile `i` of the next.
- `reward` and `gamma` may have the first of those axes or all of them, and are repeated along the
  rest. So a `[T, N, K]` reward fits `[T, N, K, Q]` values, and `[T, N, 1, K]` fits `[T, N, Q, K]`.
  With `[T, N, K, K]` values it could mean either axis, so it must have the 1.
- `[T, N, 1]` values are refused, as the result would broadcast against `[T, N]` in a loss. Squeeze
  them, or pass a `[T, N, 1]` reward to show that the axis is meant.

`transitions` needs no values: it folds a chunk's rewards by the same rules, and takes no `Steps`.
"""

from envtools.returns._estimators import gae, nstep, retrace, td_lambda, transitions, vtrace

__all__ = ["gae", "nstep", "retrace", "td_lambda", "transitions", "vtrace"]
