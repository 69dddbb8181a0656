"""What `examples/ppo.py` learns on MuJoCo beside stock SB3, and after being killed and resumed."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import verdict
from benchmarks.ppo import ENVS, PEER, ROLLOUT, train, train_sb3
from envtools import evaluate, make_vec
from examples import ppo

SEEDS = range(3)
STEPS = 147 * ROLLOUT  # SB3 takes whole rollouts, and these are the fewest that reach 300k
SPAWN = multiprocessing.get_context("spawn")


def unbroken(env_id, seed):
    return train(env_id, STEPS, seed).best_action


def stock(env_id, seed):
    model = train_sb3(env_id, STEPS, seed)
    normalize = model.get_vec_normalize_env().normalize_obs
    return lambda obs: model.predict(normalize(obs), deterministic=True)[0]


def train_and_save(env_id, seed, path, resume):
    torch.set_num_threads(1)
    return ppo.train(env_id, STEPS, seed, progress=False, save=path, resume=resume)


def saved_steps(path):
    return torch.load(path)["collector"]["steps"] if path.exists() else 0


def resumed(env_id, seed):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "ppo.pt"
        first = SPAWN.Process(target=train_and_save, args=(env_id, seed, path, False))
        first.start()
        while first.is_alive() and saved_steps(path) < STEPS // 2:
            time.sleep(0.5)
        first.kill()
        first.join()
        assert STEPS // 2 <= saved_steps(path) < STEPS, "the run was not killed on its way"
        return train_and_save(env_id, seed, path, True).best_action


def score(learner, env_id, seed):
    torch.set_num_threads(1)
    policy = learner(env_id, seed)
    with make_vec(env_id, 10) as envs:
        return np.mean([episode.score for episode in evaluate(envs, policy, seed=1000)])


def row(work, peer_name, our_jobs, peer_jobs):
    ours = [job.result() for job in our_jobs]
    peer = [job.result() for job in peer_jobs]
    shown = [", ".join(f"{x:.0f}" for x in side) for side in (ours, peer)]
    means = f"mean {np.mean(ours):.0f} and {np.mean(peer):.0f}"
    level = np.mean(ours) >= min(0.9 * np.mean(peer), *peer)
    work = f"`examples/ppo.py`, {work}, score after {STEPS // 1000}k steps, seeds 0 to 2"
    return work, peer_name, *shown, means, verdict("level", level)


def run():
    with ProcessPoolExecutor(2, SPAWN) as pool:

        def start(learner, env_id):
            return [pool.submit(score, learner, env_id, seed) for seed in SEEDS]

        jobs = {env_id: (start(unbroken, env_id), start(stock, env_id)) for env_id in ENVS}
        broken = start(resumed, ENVS[0])
        for env_id, sides in jobs.items():
            yield row(env_id, PEER, *sides)
        work = f"{ENVS[0]}, killed halfway and resumed"
        yield row(work, "itself, unbroken", broken, jobs[ENVS[0]][0])
