"""`ActorPool`. Every backend must pass `Behaviour`."""

import functools
import gc
import threading
import time

import gymnasium
import numpy as np
import pytest

from envtools import NStepBuffer, ReplayBuffer, batching, make_vec
from envtools._data.assembly import origin_of
from envtools._processes.protocol import StallTimer
from envtools.parallel import ActorPool, WorkerError
from tests.parallel import cast
from tests.vector import helpers as h

RANK, PID, STEP = range(3)


def first(chunk, column):
    return int(chunk.obs[0, 0, column])


def read_until(pool, enough):
    chunks, deadline = [], time.monotonic() + 90
    while not enough(chunks):
        assert time.monotonic() < deadline, "read in vain"
        chunks.append(next(pool))
        time.sleep(0.01)  # or the actors that run would take the cores from those that start
    return chunks


def pids(chunks, rank=None):
    return {first(chunk, PID) for chunk in chunks if rank in (None, first(chunk, RANK))}


def of_rank(chunks, rank):
    return [chunk for chunk in chunks if first(chunk, RANK) == rank]


def assert_never_joined(chunks):
    """Check that no consumer's window or episode runs from one process's steps into another's."""
    nstep, replay = NStepBuffer(3, 0.9), ReplayBuffer(8 * len(chunks) + 64, gamma=0.9, n=3, seed=0)
    for chunk in chunks:
        replay.add(chunk)
    streamed = [*map(nstep.add, chunks), nstep.flush()]
    assert sum(map(len, streamed)) == 4 * len(chunks)
    for batch in filter(len, [*streamed, replay.sample(200 * len(chunks))]):
        assert (batch.next_obs - batch.obs == np.outer(batch.num_steps, [0, 0, 1])).all()
    episodes = list(batching.episodes(chunks))
    assert episodes
    for episode in episodes:
        assert (np.diff(episode.obs[:, 0], axis=0) == [0, 0, 1]).all()


class Behaviour:
    backend = None

    @pytest.fixture
    def make(self, tmp_path):
        probe = functools.partial(cast.Probe, tmp_path)
        return functools.partial(ActorPool, probe, length=4, backend=self.backend)

    def test_a_held_actor_holds_nobody_up_and_loses_nothing(self, make, tmp_path):
        (tmp_path / "hold1").touch()
        keys = ["draw", "global_draw", "threads"]
        with make(None, actors=3, seed=0, info_keys=iter(keys)) as pool:
            chunks = read_until(pool, lambda c: len(of_rank(c, 0)) > 5 and len(of_rank(c, 2)) > 5)
            assert not of_rank(chunks, 1)
            (tmp_path / "hold1").unlink()
            chunks += read_until(pool, lambda c: len(of_rank(c, 1)) > 5)
            assert pool.steps == 4 * len(chunks)
        for rank in range(3):
            steps = np.concatenate([chunk.obs[:, 0, STEP] for chunk in of_rank(chunks, rank)])
            assert steps.tolist() == list(range(len(steps)))
            assert (tmp_path / f"closed{rank}").exists()
        h.wait_until(lambda: not any(map(h.running, pids(chunks))))
        starts = [of_rank(chunks, rank)[0] for rank in range(3)]
        assert all(len({chunk.extras[key].item(0) for chunk in starts}) == 3 for key in keys[:2])
        assert len({chunk.action.tobytes() for chunk in starts}) == 3
        assert all(chunk.extras["threads"].item(0) == 1 for chunk in starts)
        with make(None, actors=1, seed=0, info_keys=dict.fromkeys(keys, 0.0)) as pool:
            again = next(pool)
        assert (again.action == starts[0].action).all()
        assert all((again.extras[key] == starts[0].extras[key]).all() for key in keys)

    @pytest.mark.parametrize("size", [0, 2])
    def test_the_queue_is_bounded_and_publish_takes_a_snapshot(self, make, tmp_path, size):
        params = {"action": np.array([10])}
        with make(cast.Constant, actors=1, queue_size=size) as pool:
            assert pool.publish(params) == 1
            params["action"][0] = 20
            chunks = [next(pool)]
            limit = 4 * (size + 2)  # one is read, and one waits for a place
            h.wait_until(lambda: (tmp_path / "steps0").stat().st_size >= limit)
            time.sleep(0.3)
            assert (tmp_path / "steps0").stat().st_size == limit
            assert pool.publish(params) == 2
            params["action"][0] = 30
            assert pool.publish(params) == 3
            params["action"][0] = 99
            chunks += [next(pool) for _ in range(size + 3)]
        for chunk, version in zip(chunks, [1] * (size + 2) + [3, 3], strict=True):
            assert chunk.extras["policy_version"].tolist() == [[version]] * 4
            assert (chunk.action == 10 * version).all()

    @pytest.mark.parametrize(
        ("how", "message"),
        [
            ("raise", "(?s)raised IndexError.*in misbehave"),
            ("SIGKILL", f"{h.KILLED}|lost by Ray"),
            pytest.param("SIGSTOP", "stalled: it made no chunk for 2 s", marks=h.needs_signals),
        ],
    )
    def test_a_failure_is_reported_and_closes_the_pool(
        self, make, tmp_path, monkeypatch, how, message
    ):
        def expired_if_stopped(timer):
            """Time only the thread of the stopped actor, as a busy machine may delay any other."""
            pid = watched.get(threading.current_thread())
            return pid is not None and h.stat(pid)[0] == "T" and expired(timer)

        watched = {}
        expired = StallTimer.expired
        monkeypatch.setattr(StallTimer, "expired", expired_if_stopped)
        pool = make(None, actors=2, timeout=2 if how == "SIGSTOP" else None)
        chunks = read_until(pool, lambda c: len(pids(c)) == 2)
        if how == "SIGSTOP":
            (watched[pool._supervisor._threads[1]],) = pids(chunks, rank=1)
        (tmp_path / "fault1").write_text(how)
        with pytest.raises(WorkerError, match=message) as caught:
            read_until(pool, lambda c: False)
        assert caught.value.rank == 1 and str(caught.value).startswith("actor 1 ")
        h.wait_until(lambda: not any(map(h.running, pids(chunks))))
        for use in (lambda: next(pool), lambda: pool.publish({})):
            with pytest.raises(RuntimeError, match="closed"):
                use()

    def test_a_replacement_has_a_new_stream_and_seed_and_the_newest_params(self, make, tmp_path):
        options = {"on_failure": "replace", "seed": 0, "info_keys": ["draw"], "queue_size": 0}
        with make(cast.Constant, actors=1, **options) as pool:
            pool.publish({"action": [7]})
            chunks = [next(pool), next(pool)]
            for how in ("SIGKILL", "raise", "os._exit"):  # more than would do as false starts
                (tmp_path / "fault0").write_text(how)
                with pytest.warns(RuntimeWarning, match="replacing an actor: actor 0"):
                    chunks += read_until(pool, lambda c, old=chunks: pids(c) - pids(old))
                chunks.append(next(pool))
        starts = [chunk for chunk in chunks if first(chunk, STEP) == 0]
        assert len({chunk.extras["draw"].item(0) for chunk in starts}) == 4
        assert len({origin_of(chunk).stream for chunk in chunks}) == 4
        assert all((chunk.action == 7).all() for chunk in chunks)
        assert_never_joined(chunks)

    def test_compressed_frames_are_right_across_a_replacement(self, tmp_path):
        film = functools.partial(cast.Film, tmp_path)
        options = {"backend": self.backend, "on_failure": "replace", "compress": True}
        with ActorPool(film, None, actors=2, length=4, **options) as pool:
            chunks = read_until(pool, lambda c: len({x.obs[0].item(PID) for x in c}) == 2)
            old = {chunk.obs[0].item(PID) for chunk in chunks}
            (tmp_path / "fault0").write_text("SIGKILL")
            with pytest.warns(RuntimeWarning, match="replacing an actor: actor 0"):
                chunks += read_until(
                    pool, lambda c: sum(x.obs[0].item(PID) not in old for x in c) > 2
                )
            assert {episode.length for episode in pool.pop_episodes()} == {6}
        for chunk in chunks[:50] + chunks[-50:]:
            for probes, stacks in (chunk.obs, chunk.next_obs):
                for probe, stack in zip(probes[:, 0], stacks[:, 0], strict=True):
                    assert (stack == cast.film(probe[PID], probe[STEP])).all()


class TestProcesses(Behaviour):
    backend = "process"


def test_three_false_starts_end_the_replacing():
    pool = ActorPool("CartPole-v1", lambda: 3, actors=1, length=4, on_failure="replace")
    with (
        pytest.warns(RuntimeWarning, match="replacing") as warned,
        pytest.raises(WorkerError, match="result of make_policy must be a policy, got 3"),
    ):
        next(pool)
    assert sum(w.category is RuntimeWarning for w in warned) == 2


def test_state_totals_episodes_and_the_bar(tmp_path, capfd):
    def make_env(rank):
        return make_vec(lambda: cast.Probe(tmp_path, rank), 2)

    options = {"initial_state": np.float32(10), "total_steps": 41, "progress": True}
    (tmp_path / "hold0").touch()
    with ActorPool(make_env, lambda: cast.count, actors=2, length=4, **options) as pool:
        chunks = list(pool)
        assert len(chunks) == 6 and pool.steps == 48 and not list(pool)
        assert pool.pop_episodes() == [(2, 12.0, 6), (3, 12.0, 6)] * 4
        assert pool.pop_episodes() == []
    for chunk in chunks:
        assert (chunk.action == 10 + chunk.obs[..., STEP] % 6).all()
        assert (chunk.state == chunk.action[0]).all() and not chunk.extras["policy_version"].any()
    bar = capfd.readouterr().err
    assert bar.count("\n") == 1 and "100%" in bar and "score=12.0" in bar


@pytest.mark.parametrize("compress", [False, True])
def test_hidden_scores_are_refused_only_where_they_are_read(compress):
    def make_env():
        return gymnasium.wrappers.NormalizeReward(gymnasium.make("CartPole-v1"))

    if compress:
        pytest.importorskip("lz4")
    with ActorPool(make_env, None, actors=1, length=100, seed=0, compress=compress) as pool:
        assert next(pool).terminated.any()
        with pytest.raises(ValueError, match=r"In make_env, put .*RecordEpisodeStatistics"):
            pool.pop_episodes()
        assert next(pool).shape == (100, 1)


def test_publishing_needs_a_policy_that_can_load():
    with ActorPool("CartPole-v1", lambda: cast.count, actors=1, length=4) as pool:
        pool.publish({})
        with pytest.raises(WorkerError, match="needs a policy with a load_state_dict"):
            next(pool)
    pool = ActorPool("CartPole-v1", None, actors=1, length=4)
    with pool, pytest.raises(ValueError, match="make_policy is None"):
        pool.publish({})


def test_a_forgotten_pool_ends_its_actors():
    before = h.children(), set(threading.enumerate())
    pool = ActorPool("CartPole-v1", None, actors=1, length=4)
    assert next(pool).shape == (4, 1)
    del pool
    gc.collect()
    assert h.children() <= before[0] and set(threading.enumerate()) <= before[1]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"make_env": 3}, "make_env must be"),
        ({"make_env": "CartPool-v1"}, "CartPool"),
        ({"make_policy": 3}, "make_policy must be"),
        ({"make_policy": functools.partial(print, threading.Lock())}, "must be picklable"),
        ({"actors": 0}, "actors must be"),
        ({"actors": 10**6}, "actors must be an integer from 1 to (4096|512)"),
        ({"actors": 10**6, "backend": "ray"}, "actors must be an integer from 1 to 32768"),
        ({"length": None}, "length must be"),
        ({"backend": "thread"}, "backend must be 'process' or 'ray'"),
        ({"seed": -1}, "seed must be"),
        ({"info_keys": "lives"}, "info_keys must be a list"),
        ({"info_keys": ["policy_version"]}, "info_keys must not"),
        ({"initial_state": 0.0}, "initial_state was given without"),
        ({"initial_state": [np.zeros(2)], "make_policy": cast.Constant}, "initial_state must be"),
        ({"total_steps": 0}, "total_steps must be"),
        ({"queue_size": -1}, "queue_size must be"),
        ({"timeout": -1}, "timeout must be"),
        ({"on_failure": "continue"}, "on_failure must be 'raise' or 'replace'"),
        ({"compress": "lz4"}, "compress must be"),
        ({"ray_options": {}}, "needs backend='ray'"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(wrong, message):
    right = {"make_env": "CartPole-v1", "make_policy": None, "actors": 1, "length": 4}
    with pytest.raises((TypeError, ValueError, gymnasium.error.Error), match=message):
        ActorPool(**right | wrong)
