"""Runs a function of a test file in two processes that join over loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

_LAUNCH = """
import os, runpy, sys, torch
from pathlib import Path
file, name, folder = sys.argv[1:]
result = runpy.run_path(file)[name](Path(folder))
torch.save(result, Path(folder, f"rank{os.environ['LOCAL_RANK']}.pt"))
"""


def on_two_ranks(function, folder):
    """Each rank's result of `function(folder)`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    command = [sys.executable, "-c", _LAUNCH, function.__code__.co_filename, function.__name__, str(folder)]
    logs = [folder / f"rank{rank}.log" for rank in range(2)]
    processes = []
    for rank, log in enumerate(logs):
        with log.open("w") as output:
            ranked = environment | {"LOCAL_RANK": str(rank)}
            processes.append(subprocess.Popen(command, cwd=folder, env=ranked, stdout=output, stderr=output))
    try:
        codes = [process.wait(240) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert codes == [0, 0], "\n".join(log.read_text()[-3000:] for log in logs)
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]
