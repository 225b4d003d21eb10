import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.harness import RECORDS

SUITES = (
    "photographs",
    "augmenting",
    "detection",
    "speech",
    "speech_recipe",
    "trajectories",
    "rlds",
    "video",
    "text",
    "point_clouds",
    "serving",
    "predicting",
    "mixing",
    "remote",
    "parquet",
    "cold",
    "workers",
    "many_workers",
    "raw_images",
    "scenes",
    "episodes",
    "replay",
    "startup",
    "large_manifests",
    "many_episodes",
    "many_objects",
    "voxels",
    "selection",
    "any_dataset",
    "idle_callbacks",
    "training",
    "gpu",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time Feedline beside its peers.")
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--data", type=Path, help="keep the generated data here, to reuse it")
    parser.add_argument("--records", type=Path, help="add every round's rates to this file, for benchmarks.chart")
    arguments = parser.parse_args()
    if arguments.records:
        os.environ[RECORDS] = str(arguments.records.absolute())
    unknown = set(arguments.suites) - set(SUITES)
    if unknown:
        parser.error(f"no suite is called {', '.join(unknown)}")

    versions = ", ".join(f"{name} {version(name)}" for name in ("feedline", "torch", "numba", "lightning"))
    print(
        f"{psutil.cpu_count()} cores, {platform.machine()}; Python {platform.python_version()}, {versions}", flush=True
    )
    failed = []
    with tempfile.TemporaryDirectory(prefix="feedline-benchmark-") as scratch:
        folder = arguments.data or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for suite in arguments.suites or SUITES:
            if not _run_suite(suite, folder):
                failed.append(suite)
    if failed:
        sys.exit(f"These suites failed: {', '.join(failed)}.")


def _run_suite(suite: str, folder: Path) -> bool:
    """Whether it passed. Each gets a process of its own, as peers change thread counts and how workers start."""
    print(f"\n## {suite}", flush=True)
    script = f"import pathlib, sys, benchmarks.{suite} as suite; suite.run(pathlib.Path(sys.argv[1]))"
    start = time.perf_counter()
    process = subprocess.run([sys.executable, "-W", "ignore", "-c", script, folder])
    print(f"\nThe suite took {time.perf_counter() - start:.0f} s.", flush=True)
    return process.returncode == 0


if __name__ == "__main__":
    main()
