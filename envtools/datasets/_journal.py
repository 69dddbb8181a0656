"""A part's journal: a line for each chunk that has been added since the last flush.

Syncing takes many times as long as an add. So an add only hands its rows to the system, and then
appends a line that says how the part's record would now read. Both outlive the process, and need no
more room on the disk. A flush syncs the rows, replaces the record, and empties the journal.

    part.json  ──►  line  ──►  line  ──►  li
    synced          the latest whole line counts

Each line's checksum carries on from the one before, and the first from the record's. So a line that
is cut short does not count, and neither do those of an earlier record.

A power cut may keep a line and lose its rows, so a reader checks them before it trusts the journal.
"""

from __future__ import annotations

import json
import zlib
from pathlib import Path

from envtools.datasets._folder import Extent, Record

JOURNAL = "journal"


def line(
    checksum: int, extents: dict[str, Extent], settled: list[int], tails: list[list[int]]
) -> tuple[bytes, int]:
    """Return the line for an add and its checksum, given the `checksum` before it.

    Args:
        settled: The steps of the chunk's stream that were open before the add.
        tails: The stream's `OpenLanes.open_tails` after it.
    """
    text = json.dumps([list(extents.values()), settled, tails]).encode()
    checksum = zlib.crc32(text, checksum)
    return b"%08x %s\n" % (checksum, text), checksum


def read(part: Path) -> tuple[Record, Record]:
    """Return a part's record as it was flushed, and as its journal carries it on."""
    try:
        # This comes first: if a flush has just emptied it, the record is sure to be the new one.
        *lines, _ = (part / JOURNAL).read_bytes().split(b"\n")
    except FileNotFoundError:
        lines = []
    flushed = Record.read(part)
    checksum = flushed.checksum()
    extents = flushed.extents.values()
    tails = {last: [last, last, 0] for last in flushed.open_steps}
    tails |= {tail[1]: tail for tail in flushed.running}
    for each in lines:
        claimed, _, text = each.partition(b" ")
        checksum = zlib.crc32(text, checksum)
        if claimed != b"%08x" % checksum:
            break
        extents, settled, new_tails = json.loads(text)
        for last in settled:
            del tails[last]
        tails |= {tail[1]: tail for tail in new_tails}
    latest = dict(zip(flushed.extents, map(Extent._make, extents), strict=True))
    return flushed, Record.of_tails(flushed.layout, latest, list(tails.values()))
