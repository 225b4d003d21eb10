import argparse
import os
import platform
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.harness import RECORDS

SUITES = (
    *("photographs", "augmenting", "cold", "remote", "parquet", "raw_images", "startup", "selection", "any_dataset"),
    *("predicting", "idle_callbacks", "replay", "speech", "scenes", "episodes", "trajectories", "voxels", "video"),
    *("speech_recipe", "workers", "many_workers", "large_manifests", "many_episodes", "mixing", "serving"),
    *("rlds", "point_clouds", "detection", "many_objects", "text", "training", "gpu"),
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time Feedline beside its peers.")
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--data", type=Path, help="keep the generated data here, to reuse it")
    parser.add_argument("--records", type=Path, help="add every round's rates to this file, for benchmarks.chart")
    arguments = parser.parse_args()
    if arguments.records:
        os.environ[RECORDS] = str(arguments.records.absolute())
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(unknown)}")

    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "numba", "lightning"))
    print(
        f"{psutil.cpu_count()} cores, {platform.machine()}; Python {platform.python_version()}, {versions}", flush=True
    )
    failed = []
    with tempfile.TemporaryDirectory(prefix="feedline-benchmark-") as scratch:
        folder = arguments.data or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for suite in arguments.suites or SUITES:
            # In a process of its own, as peers change thread counts and the way that workers start.
            script = f"import pathlib, sys, benchmarks.{suite} as suite; suite.run(pathlib.Path(sys.argv[1]))"
            if subprocess.run([sys.executable, "-W", "ignore", "-c", script, folder]).returncode:
                failed.append(suite)
    if failed:
        sys.exit(f"These suites failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
