"""The five estimators: known answers, the reference, and the inputs that people pass."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from envtools import Chunk, Steps, returns
from envtools.testing import reference
from tests.strategies import chunk_arrays, generators, quick, step_arrays

ARRAYS = {
    "nstep": ["next_value"],
    "td_lambda": ["next_value"],
    "gae": ["value", "next_value"],
    "vtrace": ["value", "next_value", "log_rho"],
    "retrace": ["q", "next_value", "log_rho"],
}
every_estimator = pytest.mark.parametrize("name", ARRAYS)
both_modules = pytest.mark.parametrize("module", [returns, reference], ids=["kernel", "reference"])


def run(name, steps, module=returns, **kwargs):
    """Return the estimator's outputs, stacked."""
    defaults = {"gamma": 0.5, **({"n": 3} if name == "nstep" else {"lam": 0.75})}
    result = getattr(module, name)(steps, **{**defaults, **kwargs})
    return np.stack(result if isinstance(result, tuple) else [result])


def values(name, shape, rng, dtype=np.float64):
    return {key: rng.normal(size=shape).astype(dtype) for key in ARRAYS[name]}


def assert_same_bits(name, found, expected):
    if "log_rho" in ARRAYS[name] and np.__version__.startswith("1."):
        # With AVX-512, the last bit of NumPy 1's `exp` depends on where its output lies in memory.
        assert_allclose(found, expected, rtol=0, atol=1e-12)
    else:
        assert_array_equal(found, expected)


def lane(reward, ends):
    """`ends` marks each row: x is terminated, t truncated, b both, and a dot neither."""
    return Steps(reward, terminated=[c in "xb" for c in ends], truncated=[c in "tb" for c in ends])


@both_modules
@pytest.mark.parametrize(
    ("reward", "ends", "n", "target"),
    [
        pytest.param([1, 2, 4], "..x", 5, [3, 4, 4], id="shorter than n"),
        pytest.param([1], "x", 5, [1], id="one step"),
        pytest.param([1, 4, 100], ".t.", 3, [3 + 2, 4 + 4, 100 + 4], id="time limit"),
        pytest.param([8, 8, 8, 8], "...x", 4, [15, 14, 12, 8], id="ends at step n"),
        pytest.param([1, 4], ".b", 3, [3, 4], id="terminated wins"),
        pytest.param([1, 2, 4], "...", 2, [4, 6, 8], id="unfinished"),
        pytest.param([1, 2, 4], "..x", 10**30, [3, 4, 4], id="huge n"),
    ],
)
def test_nstep_cases(module, reward, ends, n, target):
    result = module.nstep(lane(reward, ends), next_value=[8] * len(ends), gamma=0.5, n=n)
    assert_array_equal(result, target)


@both_modules
@pytest.mark.parametrize(("ends", "target"), [(".t", [4, 6]), (".x", [1.5, 1]), (".b", [1.5, 1])])
@every_estimator
def test_a_time_limit_is_no_real_ending(module, name, ends, target):
    known = {"value": [2, 2], "q": [2, 2], "next_value": [2, 10], "log_rho": [0, 0]}
    kwargs = {key: known[key] for key in ARRAYS[name]} | ({} if name == "nstep" else {"lam": 1})
    *advantages, result = run(name, lane([1, 1], ends), module, **kwargs)
    assert_array_equal(result, target)
    for advantage in advantages:
        assert_array_equal(advantage, np.subtract(target, 2))


@every_estimator
def test_a_reset_without_a_flag_ends_the_window(name):
    steps = Steps([1, 100], terminated=[0, 0], truncated=[0, 0], reset=[0, 1])
    kwargs = {key: [0, 0] for key in ARRAYS[name]} | {"next_value": [2, 2]}
    assert run(name, steps, **kwargs)[-1].tolist() == [2, 101]


def test_nstep_discounts_each_row_by_its_own_gamma():
    gamma = [0.5, 1, 0.25, 0.5, 1]
    result = returns.nstep(lane([8] * 5, "....."), next_value=[16] * 5, gamma=gamma, n=3)
    assert_array_equal(result, [18, 20, 13, 20, 24])


@both_modules
def test_off_policy_cases(module):
    steps = lane([1, 1], ".t")
    shared = {"next_value": [2, 10], "log_rho": np.log([4, 0.5]), "gamma": 0.5}
    assert_allclose(module.vtrace(steps, value=[2, 2], **shared), [[1, 2], [3, 4]])
    unclipped = {"clip_c": math.inf, "clip_pg_rho": 2}
    assert_allclose(module.vtrace(steps, value=[2, 2], **shared, **unclipped), [[2, 2], [6, 4]])
    assert_allclose(module.retrace(steps, q=[2, 2], **shared), [3, 6])


@every_estimator
@quick
@given(step_arrays(), generators, st.sampled_from([np.float32, np.float64]), st.data())
def test_kernels_equal_the_reference(name, arrays, rng, dtype, data):
    steps = Steps(**arrays)
    fractions = st.sampled_from([0.9, 0.0, 0.5, 1.0])
    kwargs = values(name, steps.shape, rng, dtype)
    kwargs["gamma"] = data.draw(fractions | st.just(rng.choice([0, 0.5, 0.9, 1], steps.shape)))
    if name == "nstep":
        kwargs["n"] = data.draw(st.integers(1, 5) | st.just(14))
    else:
        kwargs["lam"] = data.draw(fractions)
    if name == "vtrace":
        limits = st.sampled_from([1.0, 0.5, 2.0, math.inf])
        kwargs |= {key: data.draw(limits) for key in ("clip_rho", "clip_c", "clip_pg_rho")}
    result = run(name, steps, **kwargs)
    tolerance = 1e-5 if dtype is np.float32 else 1e-10
    assert result.dtype == dtype
    assert_allclose(result, run(name, steps, reference, **kwargs), tolerance, tolerance)


@every_estimator
@quick
@given(step_arrays(), generators, st.sampled_from([np.nan, np.inf]))
def test_unused_cells_stay_out_of_the_result(name, arrays, rng, junk):
    valid, terminated = arrays["valid"], arrays["terminated"]
    kwargs = {**values(name, valid.shape, rng), "gamma": rng.random(valid.shape)}
    expected = run(name, Steps(**arrays), **kwargs)
    for array in (arrays["reward"], *kwargs.values()):
        array[~valid] = junk
    kwargs["next_value"][terminated] = kwargs["gamma"][terminated] = junk
    result = run(name, Steps(**arrays), **kwargs)
    assert_array_equal(result, expected)
    assert not result[:, ~valid].any()


@every_estimator
@quick
@given(chunk_arrays(), generators)
def test_joined_episodes_equal_separate_ones(name, arrays, rng):
    chunk = Chunk.from_arrays(**arrays)
    kwargs = values(name, chunk.shape, rng)
    joined = run(name, chunk, **kwargs)
    for j in range(chunk.shape[1]):
        starts = [0, *(np.flatnonzero(chunk.reset[1:, j]) + 1)]
        for start, stop in zip(starts, [*starts[1:], None], strict=True):
            key = np.s_[start:stop, j : j + 1]
            alone = run(name, chunk[key], **{k: v[key] for k, v in kwargs.items()})
            assert_same_bits(name, alone, joined[(..., *key)])


@every_estimator
@quick
@given(step_arrays(), generators, st.sampled_from([np.float32, np.float64]), st.booleans())
def test_a_lane_gives_the_same_bits_alone_and_among_many(name, arrays, rng, dtype, one_gamma):
    """Narrow inputs are walked lane by lane, and wide ones row by row in vector code."""
    picked = rng.integers(arrays["valid"].shape[1], size=77)
    arrays = {key: array[:, picked] for key, array in arrays.items()}
    shape = arrays["valid"].shape
    kwargs = values(name, shape, rng, dtype)
    kwargs["next_value"][rng.random(shape) < 0.05] = np.nan
    if not one_gamma:
        kwargs["gamma"] = rng.choice([0, 0.3, 0.99], shape)
    wide = run(name, Steps(**arrays), **kwargs)
    for lanes in (np.s_[:, :1], np.s_[:, 30:33], np.s_[:, -7:]):
        steps = Steps(**{key: array[lanes] for key, array in arrays.items()})
        narrow = run(name, steps, **{key: array[lanes] for key, array in kwargs.items()})
        assert_same_bits(name, narrow, wide[(..., *lanes)])


def test_calls_with_other_dtypes_in_turn_each_get_their_own_code():
    """With no clipping, the ratios alone are float64. Numba 0.60 missed so small a difference."""
    rng = np.random.default_rng(0)
    steps = lane([1, 2, 4], "..t")
    calls = [
        values("vtrace", (3,), rng, dtype) | {"gamma": gamma, "clip_rho": clip}
        for dtype in (np.float32, np.float64)
        for clip in (1.0, np.inf)
        for gamma in (0.5, np.full(3, 0.25))
    ]
    expected = [run("vtrace", steps, reference, **kwargs) for kwargs in calls]
    for i in rng.integers(len(calls), size=500):
        assert_allclose(run("vtrace", steps, **calls[i]), expected[i], atol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["vtrace", "retrace"])
def test_a_ratio_beyond_float32_is_clipped_like_any_other(name):
    steps = lane([1, 2, 4], "..t")
    kwargs = values(name, (3,), np.random.default_rng(0), np.float32)
    with np.errstate(all="raise"):
        huge = run(name, steps, **kwargs | {"log_rho": [500, 500, -500]})
    assert_allclose(huge, run(name, steps, **kwargs | {"log_rho": [1, 1, -50]}), atol=1e-6)


@every_estimator
def test_a_gamma_of_zero_shuts_out_all_that_follows(name):
    kwargs = {key: [0, np.nan] for key in ARRAYS[name]} | {"next_value": [np.nan, np.nan]}
    assert (run(name, lane([3, np.nan], ".."), **kwargs, gamma=0)[:, 0] == 3).all()


@pytest.mark.parametrize("name", [name for name in ARRAYS if name != "nstep"])
def test_a_lam_of_zero_shuts_out_later_rows(name):
    kwargs = {key: [0, np.nan] for key in ARRAYS[name]} | {"next_value": [2, np.nan]}
    assert (run(name, lane([3, np.nan], ".."), **kwargs, lam=0)[:, 0] == 4).all()


@pytest.mark.parametrize("name", ["vtrace", "retrace"])
def test_log_rho_has_no_say_in_the_dtype(name):
    kwargs = {key: np.zeros(2, np.float32) for key in ARRAYS[name]} | {"log_rho": np.zeros(2)}
    assert run(name, lane([1, 1], ".."), **kwargs).dtype == np.float32


@pytest.mark.parametrize("tensor", ["value", "next_value"])
def test_one_tensor_among_lists_gives_tensors(tensor):
    torch = pytest.importorskip("torch")
    kwargs = {"value": [2, 2], "next_value": [2, 10]}
    kwargs[tensor] = torch.tensor(kwargs[tensor])
    results = returns.gae(lane([1, 1], ".t"), **kwargs, gamma=0.5, lam=1)
    assert all(isinstance(result, torch.Tensor) for result in results)
    assert [result.tolist() for result in results] == [[2, 4], [4, 6]]


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


FORMS = {
    "array": np.copy,
    "list": lambda x: x.tolist(),
    "int": lambda x: x.astype(np.int64),
    "float16": lambda x: x.astype(np.float16),
    "big-endian": lambda x: x.astype(">f4"),
    "read-only": read_only,
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x[::-1], 2, axis=1)[::-1, ::2],
}


@every_estimator
@pytest.mark.parametrize("form", FORMS)
def test_inputs_work_in_any_form_and_stay_unchanged(name, form):
    rng = np.random.default_rng(0)
    flags = {key: rng.random((6, 3)) < 0.2 for key in ("terminated", "truncated", "reset")}
    arrays = {key: rng.integers(-3, 4, (6, 3)).astype("f4") for key in ["reward", *ARRAYS[name]]}
    arrays |= {**flags, "valid": rng.random((6, 3)) < 0.9}
    passed = {key: FORMS[form](array) for key, array in arrays.items()}

    def estimate(inputs, module):
        steps = Steps(**{key: inputs[key] for key in ("reward", "valid", *flags)})
        return run(name, steps, module, **{key: inputs[key] for key in ARRAYS[name]})

    assert_allclose(estimate(passed, returns), estimate(arrays, reference), atol=1e-5)
    for key, array in arrays.items():
        assert_array_equal(passed[key], array)


@every_estimator
@pytest.mark.parametrize("shape", [(0,), (0, 2), (2, 0)])
def test_no_steps_give_no_results(name, shape):
    zeros = np.zeros(shape)
    steps = Steps(zeros, terminated=zeros, truncated=zeros)
    assert run(name, steps, **dict.fromkeys(ARRAYS[name], zeros)).shape[1:] == shape


def test_numpy_scalars_work_as_settings():
    steps = lane([1, 2, 4], "...")
    result = returns.nstep(steps, next_value=[8] * 3, gamma=np.float32(0.5), n=np.int8(2))
    assert_array_equal(result, [4, 6, 8])


@pytest.mark.parametrize(
    ("name", "wrong", "message"),
    [
        *[("nstep", {"n": n}, f"n must be an integer.*got {n}") for n in (0, -1, 2.5, None, True)],
        *[("gae", {"gamma": g}, f"gamma must.*got {g}") for g in (1.5, -0.1, np.nan, None)],
        *[(name, {"lam": 2}, "lam must.*got 2") for name in ARRAYS if name != "nstep"],
        ("nstep", {"gamma": [0.5, 1.5]}, "gamma must.*got 1.5"),
        ("nstep", {"gamma": [-0.5, 1]}, "gamma must.*got -0.5"),
        ("nstep", {"gamma": [0.5]}, r"gamma must have shape \(2,\), got \(1,\)"),
        ("gae", {"value": np.zeros((2, 1))}, r"value must have shape \(2,\).*squeeze"),
        ("gae", {"next_value": np.zeros(3)}, r"next_value must have shape \(2,\), got \(3,\)"),
        ("gae", {"next_value": 0.0}, r"next_value must have shape \(2,\), got \(\)"),
        ("retrace", {"q": None}, "q must hold real numbers, got None"),
        ("vtrace", {"clip_c": -1}, "clip_c must.*got -1"),
    ],
)
def test_bad_arguments(name, wrong, message):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        run(name, lane([1, 1], ".."), **{key: [0, 0] for key in ARRAYS[name]} | wrong)


def test_bad_steps():
    with pytest.raises(TypeError, match=r"steps must be a Chunk or Steps.*\[1, 1\]"):
        run("nstep", [1, 1], next_value=[0, 0])
    with pytest.raises(ValueError, match=r"reward must have shape.*\(1, 1, 1\)"):
        Steps([[[1]]], terminated=[[[0]]], truncated=[[[0]]])
    with pytest.raises(ValueError, match=r"truncated must hold True.*0\.5"):
        Steps([1], terminated=[0], truncated=[0.5])


@pytest.mark.parametrize("field", ["reward", "terminated", "truncated", "reset", "valid"])
@pytest.mark.parametrize("shape", [(), (4,), (3, 2), (400, 400), (4, 2, 1), (4, 1, 1)])
def test_a_field_swapped_for_another_shape_never_reaches_a_kernel(field, shape):
    zeros = np.zeros((4, 2), np.float32)
    steps = Steps(zeros, terminated=zeros, truncated=zeros)
    setattr(steps, field, np.zeros(shape, getattr(steps, field).dtype))
    values = np.zeros(steps.shape, np.float32)
    with pytest.raises(ValueError, match="must have shape"):
        returns.gae(steps, value=values, next_value=values, gamma=0.5, lam=1)
    with pytest.raises(ValueError, match="must have shape"):
        returns.nstep(steps, next_value=values, gamma=0.5, n=2)


@pytest.mark.parametrize("clip_c", [math.inf, 1e60])
def test_unclipped_ratios_beyond_float32_cancel(clip_c):
    steps = lane([0, 0, 1], "..x")
    zeros = np.zeros(3, np.float32)
    log_rho = np.float32([110, -110, 0])
    _, target = returns.vtrace(
        steps, value=zeros, next_value=zeros, log_rho=log_rho, gamma=1, clip_c=clip_c
    )
    assert_allclose(target, [1, 0, 1], rtol=1e-6)
