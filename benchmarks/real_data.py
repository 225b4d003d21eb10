"""The real files that benchmarks read."""

import os
import sys
from pathlib import Path


def real_files(pattern: str, what: str) -> list[Path]:
    """The files that match below `FEEDLINE_TEST_DATA`. Without any, the suite ends."""
    files = sorted(Path(os.environ.get("FEEDLINE_TEST_DATA", "")).glob(pattern))
    if not files:
        print(f"\nSkipped: set FEEDLINE_TEST_DATA to a folder that holds {what} as {pattern}.")
        sys.exit()
    return files
