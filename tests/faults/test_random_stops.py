"""100 kills and signals at random moments, with default settings and no callback added."""

import multiprocessing
import os
import random
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer, seed_everything

from feedline.cli import main
from feedline.datamodules import LMDBDataModule
from feedline.testing.ranks import free_port
from support import children
from support.plateaus import Reporting

STOPS_A_CASE, EPOCHS = 25, 8
NUMBERS = [signal.SIGKILL, signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]


def fit_in_python(data, options):
    seed_everything(0)
    latest = max(Path().glob("lightning_logs/*/checkpoints/*.ckpt"), key=os.path.getmtime, default=None)
    Trainer(**options).fit(Reporting(), LMDBDataModule(**data), ckpt_path=latest)


def fit_by_command(data, options):
    flags = [f"--data.{name}={value}" for name, value in data.items()]
    flags += [f"--trainer.{name}={value}" for name, value in options.items()]
    model = "--model=support.plateaus.Reporting"
    sys.exit(main(["fit", model, "--data=LMDBDataModule", *flags, "--seed_everything=0", "--resume=a"]))


def run_rank(fit, arguments, folder, environment, connection):
    os.environ.update(environment)
    os.chdir(folder)
    Reporting.connection = connection if environment.get("LOCAL_RANK", "0") == "0" else None
    fit(*arguments)


class Job:
    """One start of a run. Its ranks fork from this process, which has imported and compiled all that they need."""

    def __init__(self, fit, data, options, folder):
        folder.mkdir(exist_ok=True)
        context, ranks = multiprocessing.get_context("fork"), options["devices"]
        self.reports, theirs = context.Pipe(duplex=False)
        loopback = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        loopback["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        # As under torchrun, each process knows its rank from the start.
        loopback |= {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0"}
        self.ranks = []
        for rank in range(ranks):
            environment = loopback | {"LOCAL_RANK": str(rank), "RANK": str(rank)} if ranks > 1 else {}
            self.ranks.append(
                context.Process(target=run_rank, args=(fit, (data, options), folder, environment, theirs))
            )
            self.ranks[-1].start()
        theirs.close()

    def next_report(self):
        assert self.reports.poll(100), "the job hangs"
        return self.reports.recv()

    def has_finished(self):
        """After its exit: whether training had come to its end."""
        with suppress(EOFError):
            return bool(self.next_report())
        return False

    def send(self, number, ranks):
        for rank in ranks:
            if self.ranks[rank].is_alive():
                os.kill(self.ranks[rank].pid, number)

    def exit_codes(self):
        for process in self.ranks:
            process.join(100)
        return [process.exitcode for process in self.ranks]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.ranks:
            process.kill()
            process.join()


def stop_again_and_again(fit, ranks, databases, folder):
    """Yields each stop's signal and the step from which that start went on."""
    os.chdir(folder)
    torch.set_num_threads(1)
    data = {"train": str(databases[20]), "val": str(databases[5]), "batch_size": 4 // ranks, "std": 255, "pad": 1}
    options = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "accumulate_grad_batches": 2}
    with suppress(SystemExit):
        fit(data, options)
    options |= {"devices": ranks, "max_epochs": EPOCHS}

    with Job(fit, data, options, folder / "unbroken") as job:
        job.next_report()
        started = time.monotonic()
        expected = job.next_report()
        seconds = time.monotonic() - started
        assert job.exit_codes() == [0] * ranks

    chance, stops, runs = random.Random(f"{fit.__name__} {ranks}"), 0, 0
    while True:
        with Job(fit, data, options, folder / str(runs)) as job:
            first_step = job.next_report()
            number, targets = chance.choice(NUMBERS), chance.choice([[0], [ranks - 1], range(ranks)])
            if stops < STOPS_A_CASE and not job.reports.poll(chance.uniform(0, seconds / 3)):
                job.send(number, range(ranks) if number == signal.SIGKILL else targets)
                codes = job.exit_codes()
                assert None not in codes, f"a rank hangs after {number.name}"
                if number != signal.SIGKILL and not job.has_finished():
                    assert codes == [128 + number] * ranks
                stops += 1
                yield number, first_step
                continue
            assert job.next_report() == expected, f"run {runs}"
            assert job.exit_codes() == [0] * ranks
        if stops == STOPS_A_CASE:
            return
        runs += 1


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("fit", [fit_in_python, fit_by_command])
@pytest.mark.slow
def test_every_run_ends_on_the_unbroken_weights(fit, ranks, databases, tmp_path):
    stops = children.results(stop_again_and_again, fit, ranks, databases, tmp_path, seconds=240)
    assert len(stops) == STOPS_A_CASE and {number for number, _ in stops} == set(NUMBERS)
    assert sum(first_step > 0 for _, first_step in stops) >= STOPS_A_CASE // 3, "the runs must go on, not start over"
