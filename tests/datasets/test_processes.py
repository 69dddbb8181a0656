"""Writers and readers in other processes, and the other libraries that a dataset feeds."""

import json
import sys

import numpy as np
import pytest

from envtools import Collector, make_vec, sb3
from envtools.datasets import ChunkWriter, Dataset, _writer
from envtools.parallel import ActorPool
from tests.datasets.helpers import assert_holds, numbered, written
from tests.datasets.test_failures import python
from tests.vector import helpers as h

WORKERS = """
import multiprocessing, sys
from envtools.datasets import ChunkWriter, Dataset
from tests.datasets.helpers import add_in_pieces, assert_holds, numbered

whole = numbered(9, 40)
with ChunkWriter(sys.argv[1]) as writer:
    if sys.argv[2] == "fork":
        writer.add(whole[:3])  # the children must leave this part alone
    context = multiprocessing.get_context(sys.argv[2])
    children = [context.Process(target=add_in_pieces, args=(writer, run)) for run in range(3)]
    for child in children:
        child.start()
    data = Dataset(sys.argv[1])
    while any(child.is_alive() for child in children):
        data.refresh()
        data.verify()
    writer.add(whole[3:] if sys.argv[2] == "fork" else whole)
data.refresh()
assert_holds(data, [whole] + [numbered(run, 40) for run in range(3)])
"""


@pytest.mark.parametrize("method", [h.FORK, "spawn"])
def test_processes_write_at_once_while_one_reads(tmp_path, method):
    python(WORKERS, tmp_path, method)
    assert len(Dataset(tmp_path)) == 4 * 80


def test_writers_in_turn_share_one_part(tmp_path):
    for run in range(3):
        data = written(tmp_path, [numbered(run, 5)])
    assert_holds(data, [numbered(run, 5) for run in range(3)])
    assert [part.name for part in tmp_path.glob("part-*")] == ["part-00000"]


def test_add_flushes_now_and_then(tmp_path, monkeypatch):
    with ChunkWriter(tmp_path) as writer:
        writer.add(numbered(0, 5))
        record = tmp_path / "part-00000" / "part.json"
        assert json.loads(record.read_text())["columns"]["steps"]["rows"] == 0
        monkeypatch.setattr(_writer, "_FLUSH_SECONDS", 0)
        writer.add(numbered(1, 5))
        assert json.loads(record.read_text())["columns"]["steps"]["rows"] == 10


def test_a_dropped_writer_frees_its_part(tmp_path):
    for run in range(3):
        ChunkWriter(tmp_path).add(numbered(run, 5))
    assert [part.name for part in tmp_path.glob("part-*")] == ["part-00000"]


LOADER = """
import sys, torch
from envtools.datasets import Dataset
from tests.datasets.helpers import Draws

for attempt in range(1 + (sys.argv[2] == "fork")):
    draws = Draws(Dataset(sys.argv[1], seed=0))
    loader = torch.utils.data.DataLoader(
        draws, batch_size=None, num_workers=2, multiprocessing_context=sys.argv[2]
    )
    print([draws[0]] + [drawn for epoch in range(2) for drawn in loader])
"""


@pytest.mark.parametrize("method", [h.FORK, "spawn"])
def test_data_loader_workers_draw_different_samples_that_repeat(tmp_path, method):
    written(tmp_path, [numbered(0, 500)])
    runs = python(LOADER, tmp_path, method).splitlines()
    assert len(set(runs[0].split(", "))) == 5
    assert runs[0] == runs[-1]


def test_chunks_from_an_actor_pool(tmp_path):
    def make_policy():
        return lambda obs: (obs[:, 2] > 0).astype(np.int64)

    def make_env():
        return make_vec("CartPole-v1", 2)

    with ActorPool(make_env, make_policy, actors=2, length=16, total_steps=600) as pool:
        chunks = list(pool)
    assert_holds(written(tmp_path, chunks), chunks)


@pytest.fixture
def cartpole(tmp_path):
    with Collector(make_vec("CartPole-v1", 3), length=16, seed=0, total_steps=300) as collector:
        return written(tmp_path / "data", collector)


def test_it_fills_an_sb3_buffer(cartpole):
    model = sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=1000)
    model.prefill(cartpole.episodes())
    assert model.replay_buffer.sample(9).rewards.tolist() == [[1]] * 9
    assert model.replay_buffer.size() == 300


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Minari needs 3.11")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_it_exports_to_minari(cartpole, tmp_path, monkeypatch):
    from envtools.minari import from_dataset, to_dataset

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    exported = to_dataset(cartpole.episodes(), "cartpole/test-v0", env="CartPole-v1")
    assert_holds(cartpole, list(from_dataset(exported)))
