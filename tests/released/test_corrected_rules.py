"""A run of release 0.2 whose samples a corrected rule changes is refused by that rule's name, or goes on as it did."""

import json
import tarfile
from pathlib import Path

import pytest

from feedline import ConfigError
from support.corrected_runs import RUNS, module, next_batches
from support.docs import ROOT

RELEASE = Path(__file__).parent / "v2"
RECORDED = json.loads((RELEASE / "corrected.json").read_text())

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.parametrize("run", RUNS)]


@pytest.fixture(autouse=True)
def beside_the_data(isolated):
    with tarfile.open(RELEASE / "corrected.tar.gz") as archive:
        archive.extractall(filter="data")


def test_the_checkpoint_loads_and_the_refusal_names_the_rule(run):
    data, rule = module(run), RUNS[run][0]
    data.load_state_dict(RECORDED[run]["state"])
    with pytest.raises(ConfigError, match=f"older than the rule for .*'{rule}'"):
        next(iter(data.train_dataloader()))
    assert f"| {rule} |" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")


def test_the_changelogs_arguments_choose_the_old_samples(run):
    data = module(run, **RUNS[run][3])
    data.load_state_dict(RECORDED[run]["state"])
    assert next_batches(data.train_dataloader()) == RECORDED[run]["batches"]
