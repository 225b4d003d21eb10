"""Feedline installed outside the checkout, and used in a project that has folders named like its own."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from functools import partial
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXTRAS = ["blosc", "msgpack", "pyarrow", "simplejpeg", "timm", "sklearn", "trimesh", "pytest"]
CORE = """
import sys
sys.modules.update(dict.fromkeys({hidden}))
import callbacks, datamodules, feedline, feedline.callbacks
from feedline.cli import main
assert callbacks.MINE and datamodules.MINE and feedline.__file__.startswith(sys.prefix)
assert main(["generate", "scenes", "identification", "runs/identification.txt", "--examples=40"]) == 0
assert main(["fit", "--config=scenes", "--trainer.max_steps=2", "--trainer.accelerator=cpu"]) == 0
assert main(["generate", "episodes", "npy", "--episodes=1"]) == main(["inspect", "npy"]) == 0
assert main(["generate", "episodes", "dat", "--episodes=1", "--format=dat"]) == 1
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


def copy_of_the_checkout(folder):
    """The files that git knows or would add, so that no build leftovers help."""
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    return folder


def wheel_from_sdist(checkout):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=checkout)
    (wheel,) = checkout.glob("dist/*.whl")
    sources = (path for path in (checkout / "feedline").glob("*") for path in (path, *path.rglob("*")))
    expected = {str(path.relative_to(checkout)) for path in sources if path.suffix in (".py", ".yaml", ".typed")}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected
    with tarfile.open(next(checkout.glob("dist/*.tar.gz"))) as sdist:
        shipped = {name.partition("/")[2] for name in sdist.getnames()}
    assert {str(path.relative_to(checkout)) for path in (checkout / "tests").rglob("*")} <= shipped
    return wheel


def without_links(checkout):
    """As git leaves them where links are off, which is the default on Windows."""
    for link in filter(Path.is_symlink, list((checkout / "feedline").iterdir())):
        target = os.readlink(link)
        link.unlink()
        link.write_text(target)
    return checkout


def borrowing_environment(home):
    """It borrows the dependencies from here. A folder named in a .pth file brings no editable install along."""
    venv.create(home, symlinks=True)
    next(home.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    return partial(run, home / "bin/python", "-m", "pip", "install", *offline)


def git_url(checkout):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        run("git", *command, cwd=checkout)
    return f"git+{checkout.as_uri()}"


def test_the_wheel_and_the_sdist_hold_every_file(tmp_path):
    assert wheel_from_sdist(copy_of_the_checkout(tmp_path)).is_file()


@pytest.mark.parametrize(("package", "demos"), [(wheel_from_sdist, 1), (git_url, 2)])
@pytest.mark.slow
def test_an_installed_copy_runs_the_demo_and_a_config_without_extras(package, demos, tmp_path):
    borrowing_environment(home := tmp_path / "environment")(package(copy_of_the_checkout(tmp_path / "checkout")))
    shutil.rmtree(tmp_path / "checkout")
    for name in ("datamodules", "callbacks"):
        Path(name).mkdir()
        Path(name, "__init__.py").write_text("MINE = True")

    for _ in range(demos):
        printed = run(home / "bin/feedline", "demo")
        assert float(re.search(r"held-out digits: ([\d.]+)%", printed)[1]) >= 95
        assert Path(re.search(r"Results: (.+)", printed)[1], "config.yaml").is_file()
    assert len(list(Path("runs/digits").glob("*/config.yaml"))) == demos
    assert "'episodes' extra" in run(home / "bin/python", "-c", CORE.format(hidden=EXTRAS))


@pytest.mark.slow
@pytest.mark.parametrize("editable", [[], ["-e"]])
def test_a_checkout_without_links_installs_whole(editable, tmp_path):
    checkout = without_links(copy_of_the_checkout(tmp_path / "checkout"))
    borrowing_environment(home := tmp_path / "environment")(*editable, checkout)
    script = "import feedline.callbacks.replay.pool, feedline.cli.trainer, feedline.configs as c; print(c.__file__)"
    assert run(home / "bin/python", "-c", script).startswith(str(checkout if editable else home))
