"""The memory that DQN's buffer takes once it holds a million steps of Pong."""

from benchmarks.harness import in_new_process, resident_bytes, verdict
from envtools import make_atari
from envtools.sb3 import DQN

STEPS = 1_000_000


def full_buffer():
    """Fill it through `learn`, with random play: a million gradient steps would take days."""
    model = DQN(
        "CnnPolicy",
        make_atari("pong", 8),
        buffer_size=STEPS,
        learning_starts=2 * STEPS,
        replay_buffer_kwargs={"frame_stack": 4, "compress": True},
        seed=0,
    )
    before = resident_bytes()
    model.learn(STEPS)
    assert len(model.replay_buffer.replay) == STEPS
    return resident_bytes() - before, resident_bytes()


def run():
    grown, whole = in_new_process(full_buffer)
    stock = STEPS * 2 * 4 * 84 * 84
    sizes = f"{grown / 1e9:.2f} GB; the process {whole / 1e9:.2f} GB", f"{stock / 1e9:.0f} GB"
    work = "`DQN`, a full buffer of 1M Pong steps, `compress`"
    yield (
        work,
        "two stacks a step, as SB3 stores",
        *sizes,
        f"1/{stock / grown:.0f}",
        verdict("1 GB", grown < 1e9),
    )
