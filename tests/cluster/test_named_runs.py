"""`feedline fit --resume NAME`."""

import csv
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from fractions import Fraction
from pathlib import Path

import pytest
import torch
import yaml

from feedline.cli import main
from feedline.cli.named_runs import latest_checkpoint
from feedline.cli.run_lock import lock_run
from feedline.testing.probe import quiet_trainer
from feedline.testing.ranks import free_port
from support import children
from support.wandb_runs import history

WANDB = {"class_path": "WandbLogger", "init_args": {"project": "p", "save_dir": "runs", "offline": True}}
CSV = {"class_path": "CSVLogger", "init_args": {"save_dir": "runs", "name": "p"}}


@pytest.fixture
def config(databases):
    def write(*callbacks, **trainer):
        own = [{"class_path": "ValidateEvery", "init_args": {"steps": 3}}, {"class_path": "support.signals.StopAt"}]
        own += [{"class_path": "ModelCheckpoint", "init_args": each} for each in callbacks]
        quiet = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
        content = {
            "seed_everything": 0,
            "model": {"class_path": "Classifier", "init_args": {"width": 4, "classes": 20}},
            "data": {
                "class_path": "LMDBDataModule",
                "init_args": {"train": str(databases[20]), "val": str(databases[5])},
            },
            "trainer": quiet | {"max_steps": 14, "log_every_n_steps": 1, "logger": WANDB, "callbacks": own} | trainer,
        }
        content["data"]["init_args"] |= {"batch_size": 2, "std": 255, "pad": 1}
        Path("job.yaml").write_text(yaml.safe_dump(content))
        return ["fit", "--config=job.yaml"]

    return write


def stop(command, step):
    os.environ["STOP_AT"] = str(step)
    with pytest.raises(SystemExit, match="143"):
        main(command)
    del os.environ["STOP_AT"]


def finish(command, capsys):
    """What it printed, by the words before the colon."""
    assert main(command) == 0
    return dict(re.findall(r"^([\w /]+): (.+)$", capsys.readouterr().out, re.MULTILINE))


def last_of(printed):
    return Path(printed.get("Last checkpoint", printed["Checkpoint"]))


def weights(path):
    return torch.load(path)["state_dict"]


def logged_steps(rows):
    return [row["trainer/global_step"] for row in rows if "train/loss" in row]


def test_one_command_makes_one_run_and_remembers_its_best_score(config, capsys):
    fit = config({"monitor": "val/loss", "mode": "max"})
    unbroken = finish([*fit, "--trainer.logger=false"], capsys)
    command = [*fit, "--resume=007"]
    for step in (4, 7, 11):
        stop(command, step)
        assert "To go on, run the same command again." in capsys.readouterr().out
    printed = finish(command, capsys)

    assert [path.name for path in Path("runs/p").iterdir()] == ["007"]
    assert logged_steps(history("runs")) == list(range(14))
    torch.testing.assert_close(
        weights(printed["Last checkpoint"]), weights(unbroken["Last checkpoint"]), rtol=0, atol=0
    )
    assert printed["Best val/loss"] == unbroken["Best val/loss"]
    assert (
        Path(printed["Checkpoint"]).name == Path(unbroken["Checkpoint"]).name != Path(printed["Last checkpoint"]).name
    )
    assert finish(command, capsys) == printed and logged_steps(history("runs")) == list(range(14))

    (saved,) = Path("runs/p/007").glob("*.yaml")
    assert "007" not in saved.read_text(encoding="utf-8")
    assert main(["validate", f"--config={saved}", f"--ckpt_path={printed['Checkpoint']}"]) == 0


@pytest.mark.parametrize(
    ("logger", "folder"), [(CSV, "runs/p/a"), ([CSV, WANDB], "runs/p/a"), (True, "lightning_logs/a"), (False, "a")]
)
@pytest.mark.sampled(3)
def test_any_logger_or_none(config, logger, folder, capsys):
    stop(command := [*config(logger=logger), "--resume=a"], 5)
    last = last_of(finish(command, capsys))
    assert last.resolve().parent == Path(folder, "checkpoints").resolve() and torch.load(last)["global_step"] == 14
    if logger == CSV:
        rows = [row for file in Path(folder).glob("metrics*.csv") for row in csv.DictReader(file.read_text().split())]
        assert sorted(int(row["step"]) for row in rows if row["train/loss"]) == list(range(14))


@pytest.mark.parametrize("own_path", [None, "a/mine.ckpt"])
def test_an_ended_run_names_its_checkpoint_once_and_removes_only_its_own_stop(config, own_path, capsys):
    command = [*config(logger=False, max_steps=4), "--resume=a"]
    if own_path:
        command.append(f"--trainer.callbacks+={{class_path: GracefulStop, init_args: {{path: {own_path}}}}}")
    stop(command, 2)
    stopped = Path(own_path or "a/checkpoints/stopped.ckpt")
    assert stopped.exists()
    printed = finish(command, capsys)
    assert "Last checkpoint" not in printed and torch.load(printed["Checkpoint"])["global_step"] == 4
    assert stopped.exists() == bool(own_path)


def test_a_stop_at_the_last_step_keeps_its_checkpoint(config, capsys):
    command = [*config(logger=False, max_steps=2, enable_checkpointing=False), "--resume=a"]
    stop(command, 2)
    assert torch.load(last_of(finish(command, capsys)))["global_step"] == 2


@pytest.mark.slow
def test_runs_that_share_a_checkpoint_folder_find_their_own(config, capsys):
    fit = config({"dirpath": "all", "every_n_train_steps": 2, "save_top_k": -1}, logger=False)
    stop([*fit, "--resume=a"], 3), stop([*fit, "--resume=b"], 9)
    assert "Run b starts." in capsys.readouterr().out
    assert main([*fit, "--resume=a"]) == 0 and "Run a goes on from step 3." in capsys.readouterr().out


def test_a_damaged_checkpoint_is_passed_over_unless_it_is_the_only_one(config, capsys):
    stop(command := [*config(logger=False), "--resume=a"], 5)
    Path("a/checkpoints/stopped.ckpt").write_bytes(b"PK")
    with pytest.warns(UserWarning, match="passes over a file.*stopped.ckpt is damaged"):
        stop(command, 5)
    assert "goes on from step 3." in capsys.readouterr().out
    for file in Path("a/checkpoints").iterdir():
        file.write_bytes(b"")
    assert main(command) == 1 and "To start over, remove" in capsys.readouterr().err


@pytest.mark.slow
def test_under_slurm_each_run_has_its_own_requeue_checkpoints(config, capsys):
    os.environ.update(SLURM_JOB_ID="1", SLURM_NTASKS="1", SLURM_JOB_NAME="j")
    stop([*(fit := config(logger=CSV)), "--resume=a"], 8), stop([*fit, "--resume=b"], 2)
    assert [torch.load(f"runs/p/{name}/hpc_ckpt_1.ckpt")["global_step"] for name in "ab"] == [8, 2]
    assert main([*fit, "--resume=a"]) == 0 and "goes on from step 8." in capsys.readouterr().out


def test_a_checkpoint_starts_a_new_run_with_the_models_overrides(config, capsys):
    stop([*(fit := config(logger=CSV)), "--model.weight_decay=0.25"], 5)
    given = [*fit, "--ckpt_path=runs/p/version_0/checkpoints/stopped.ckpt"]
    with pytest.warns(UserWarning, match="learning_rate was .* and is now 0.125. The optimizer"):
        last = last_of(finish([*given, "--model.learning_rate", "0.125"], capsys))
    arguments = torch.load(last)["hyper_parameters"]
    assert "version_1" in last.parts and (arguments["learning_rate"], arguments["weight_decay"]) == (0.125, 0.25)


@pytest.mark.parametrize(
    ("arguments", "message"), [(["fit", "--resume=../a"], "takes a name"), (["test", "--resume=a"], "no run 'a'")]
)
def test_mistakes(config, arguments, message, capsys):
    assert main([*arguments, config()[1]]) == 1 and message in capsys.readouterr().err


def test_a_run_that_has_stopped_early_stays_stopped(config, capsys):
    stopper = "{class_path: EarlyStopping, init_args: {monitor: val/loss, patience: 1, min_delta: 99}}"
    command = [*config({"every_n_train_steps": 1}, logger=False), f"--trainer.callbacks+={stopper}", "--resume=a"]
    assert [torch.load(last_of(finish(command, capsys)))["global_step"] for _ in range(2)] == [6, 6]


@pytest.mark.filterwarnings("ignore:.*(was called without a model|is set, but there is no last)")
def test_a_stops_own_checkpoint_wins_over_one_from_its_exit(config):
    saver = "{class_path: OnExceptionCheckpoint, init_args: {dirpath: a}}"
    stop([*config(logger=False), f"--trainer.callbacks+={saver}", "--resume=a"], 5)
    assert Path("a/on_exception.ckpt").exists()
    assert latest_checkpoint(quiet_trainer(), Path("a"), "a", trusted=False).path.name == "stopped.ckpt"


@pytest.mark.slow
def test_the_first_checkpoint_may_go_and_the_runs_own_may_be_trusted(config, capsys):
    stop([*(fit := config(logger=False)), "--resume=a"], 2)
    stop(command := [*fit, "--resume=b", "--ckpt_path=a/checkpoints/stopped.ckpt"], 4)
    shutil.rmtree("a")
    for file in Path("b/checkpoints").iterdir():
        torch.save(torch.load(file) | {"own": Fraction(1, 2)}, file)
    assert main(command) == 1 and "add --weights_only=false" in capsys.readouterr().err
    assert main([*command, "--weights_only=false"]) == 0 and "goes on from step 4" in capsys.readouterr().out


def hold_the_run(folder):
    with lock_run(folder, "a"):
        yield "held"
        time.sleep(60)


@pytest.mark.slow
def test_a_second_job_of_one_name_is_refused_until_the_first_is_killed(config, capsys):
    stop(command := [*config(logger=CSV, max_steps=3), "--resume=a"], 2)
    first, connection = children.start(hold_the_run, Path("runs/p/a").resolve())
    try:
        assert connection.poll(60) and connection.recv() == "held"
        assert main(command) == 1 and "Another job is running as 'a'" in capsys.readouterr().err
        assert [path.name for path in Path("runs/p/a").glob("metrics*")] == ["metrics.csv"]
    finally:
        first.kill()
        first.join()
    assert main(command) == 0 and "goes on from step 2" in capsys.readouterr().out


def run_job(commands, step=None, number=None, nodes=()):
    """Once the job has come to `step`, signals the launchers that `nodes` number. Returns the exit codes."""
    Path("progress").write_text("0")
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = os.environ | loopback | {"PYTHONPATH": str(Path(__file__).parents[1]), "SLOW_STEPS": "1"}
    processes, deadline = [subprocess.Popen(each, env=environment) for each in commands], time.monotonic() + 180
    try:
        while step and int(Path("progress").read_text() or 0) < step:
            assert time.monotonic() < deadline and processes[0].poll() is None
            time.sleep(0.02)
        for node in nodes:
            processes[node].send_signal(number)
        return [process.wait(180) for process in processes]
    finally:
        for process in processes:
            process.terminate()


@pytest.mark.slow
def test_two_torchrun_nodes_are_stopped_and_restarted_three_times(config):
    fit = ["-m", "feedline", *config(max_steps=30, num_nodes=2, devices=1, strategy="ddp")]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    commands = [[*torchrun, f"--node-rank={node}", *fit, "--resume=job"] for node in range(2)]
    for step, number, nodes in [(4, signal.SIGTERM, [0, 1]), (12, signal.SIGINT, [1]), (20, signal.SIGTERM, [0])]:
        assert 0 not in run_job(commands, step, number, nodes)
        assert step <= torch.load("runs/p/job/checkpoints/stopped.ckpt")["global_step"] < step + 8
    assert run_job(commands) == [0, 0]
    assert [path.name for path in Path("runs/p").iterdir()] == ["job"]
    assert [path.name for path in Path("runs").glob("wandb/offline-run-*/*.wandb")] == ["run-job.wandb"] * 4
    assert logged_steps(history("runs")) == list(range(30))


@pytest.mark.slow
def test_ranks_that_the_trainer_starts_stop_with_the_signals_status(config):
    command = [sys.executable, "-m", "feedline", *config(devices=2, strategy="ddp"), "--resume=job"]
    assert run_job([command], 4, signal.SIGTERM, [0]) == [143]
    assert run_job([command]) == [0] and logged_steps(history("runs")) == list(range(14))
