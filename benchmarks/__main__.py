"""Run the named benchmarks, or all of them, and rewrite their tables in docs/benchmarks.md."""

import argparse
import re
from pathlib import Path

from benchmarks.harness import in_new_process, measure

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
TABLE = re.compile(r"<!-- table: (\w+) -->\n(.*?)<!-- end -->", re.DOTALL)
# A row's last cell, its goal, is for contributors: it is printed, and kept off the page.
COLUMNS = "Work", "Beside", "envtools", "Peer", "Result"


def table(name):
    """Run one benchmark, and return its rows without the columns that it leaves empty."""
    rows = in_new_process(measure, name)
    used = [i for i in range(len(COLUMNS)) if any(row[i] for row in rows)]
    lines = [f"| {' | '.join(row[i] for i in used)} |" for row in (COLUMNS, *rows)]
    lines.insert(1, "|---" * len(used) + "|")
    return "\n" + "\n".join(lines) + "\n\n"


def main():
    known = [found[1] for found in TABLE.finditer(PAGE.read_text())]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}")
    names = parser.parse_args().names or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown benchmarks {unknown}; choose from {known}")
    for name in names:
        rows, text = table(name), PAGE.read_text()
        found = next(found for found in TABLE.finditer(text) if found[1] == name)
        PAGE.write_text(text[: found.start(2)] + rows + text[found.end(2) :])


if __name__ == "__main__":
    main()
