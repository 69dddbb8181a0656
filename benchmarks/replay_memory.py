"""The replay buffer's memory on real Atari frames, 4x84x84, from random play."""

from benchmarks.harness import in_new_process, resident_bytes, verdict
from benchmarks.replay_atari import buffer, play

STEPS, WARM_UP = 50_000, 10_000


def bytes_a_step(game, compress):
    """How much the process grows for each step added to a buffer of a million."""
    replay, marks = buffer(1_000_000, compress), []
    for chunk in play(game, WARM_UP + STEPS):
        replay.add(chunk)
        if len(replay) >= WARM_UP:
            marks.append((len(replay), resident_bytes()))
    return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])


def run():
    for game, compress, target in (
        ("breakout", False, 7400),
        ("pong", True, 700),
        ("breakout", True, 700),
        ("ms_pacman", True, 700),
    ):
        size, stock = in_new_process(bytes_a_step, game, compress), 2 * 4 * 84 * 84
        work = f"Replay memory a step, {game}, `{'compress' if compress else 'frame_stack'}`"
        sizes = f"{size:,.0f} B", f"{stock:,} B", f"1/{stock / size:.0f}"
        yield work, "two stacks, as SB3 stores", *sizes, verdict(f"{target:,} B", size <= target)
