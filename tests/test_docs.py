import ast
import inspect
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import feedline
from feedline import callbacks, datamodules
from feedline.cli.demo import write_digits
from feedline.testing import plain
from support.docs import ROOT, runnable
from support.wandb_runs import history

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)], ids=name_of)
def test_the_code_runs(page):
    write_digits()
    names = {"__name__": "__main__"}
    for block in runnable(page):
        exec(compile(block, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def arguments_of(kind):
    constructors = (vars(each)["__init__"] for each in kind.__mro__[:-1] if "__init__" in vars(each))
    return {name for constructor in constructors for name in inspect.signature(constructor).parameters}


def test_fragments_name_only_arguments_that_exist():
    kinds = {name: getattr(package, name) for package in (datamodules, callbacks) for name in package.__all__}
    blocks = [block for page in PAGES for block in re.findall(r"(?s)```py\n(.*?)```", page.read_text(encoding="utf-8"))]
    calls = [node for block in blocks for node in ast.walk(ast.parse(block)) if isinstance(node, ast.Call)]
    used = {(name, each.arg) for call in calls if (name := ast.unparse(call.func)) in kinds for each in call.keywords}
    assert ("SequenceDataModule", "speeds") in used
    assert [(name, argument) for name, argument in used if argument not in arguments_of(kinds[name])] == []


def test_the_reference_has_every_public_name():
    reference = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/reference/*.md"))
    names = [f"{package.__name__}.{name}" for package in (feedline, datamodules, callbacks) for name in package.__all__]
    assert [name for name in names if f"::: {name}\n" not in reference] == []


@pytest.mark.slow
def test_the_tutorials_commands_end_on_the_weights_of_an_unbroken_run():
    def command(line):
        return f"exec {shlex.quote(sys.executable)} -m {line}"

    def weights(name):
        checkpoints = (torch.load(path) for path in Path("runs/feedline", name).rglob("*.ckpt"))
        return plain(dict(next(each for each in checkpoints if each["global_step"] == 1000)["state_dict"]))

    exec(runnable(page := ROOT / "docs/tutorial.md")[0], {})
    look, start, resume, predict = re.findall(r"```sh\n(.*)\n```", page.read_text(encoding="utf-8"))
    subprocess.run(command(look), shell=True, check=True)
    with subprocess.Popen(
        command(start), shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as run:
        next(line for line in run.stdout if "Step 250" in line)
        run.send_signal(signal.SIGINT)
        assert "stopped.ckpt" in run.stdout.read()
    assert run.returncode == 128 + signal.SIGINT
    subprocess.run(command(resume), shell=True, check=True, capture_output=True)
    logged = {key: value for row in history("runs") for key, value in row.items()}
    subprocess.run(command(resume.replace("first", "unbroken")), shell=True, check=True, capture_output=True)
    assert weights("first") == weights("unbroken") and logged["val/accuracy"] > 0.95
    assert {"batch/augmented/image", "summary/data_wait_share"} <= set(logged)
    subprocess.run(command(predict), shell=True, check=True, capture_output=True)
    shown = re.search(r"(?s)```text\n(.*?)```", page.read_text(encoding="utf-8"))[1]
    assert Path("sevens.csv").read_text(encoding="utf-8-sig").startswith(shown)


@pytest.mark.slow
def test_the_manuals_own_source_passes_the_contract(tmp_path):
    (tmp_path / "test_arrays.py").write_text("\n".join(runnable(ROOT / "docs/extending.md")))
    run = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert "22 passed, 1 skipped" in run.stdout, run.stdout
