"""The step table by itself."""

import numpy as np

from envtools._table import gather, plans
from envtools._table.table import STEP, Column, StepTable
from tests.buffers.replay_helpers import counting, filled
from tests.strategies import assert_same


def test_plans_and_the_gather_work_on_read_only_mapped_files(tmp_path):
    def mapped(name, array):
        np.save(tmp_path / f"{name}.npy", array)
        return np.asarray(np.load(tmp_path / f"{name}.npy", mmap_mode="r"))

    table = filled(9, counting(0, 12, ends=[5], width=3))._storage.ring.table
    on_disk = StepTable(
        mapped("steps", table.steps.view(np.uint8)).view(STEP),
        Column(mapped("obs", table.obs.data)),
        mapped("action", table.action),
        {},
    )
    first = np.arange(table.oldest, table.end)
    windows = gather.transitions(on_disk, plans.windows(on_disk, first, 2, 1.0))
    assert windows.reward.tolist() == [7, 9, 5, 13, 15, 17, 19, 21, 11]
    found, expected = (
        gather.chunk(source, plans.side_by_side(source, first, 4, (4, 9))).as_dict()
        for source in (on_disk, table)
    )
    assert_same(found, expected)
