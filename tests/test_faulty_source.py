"""The contract suite fails a source that breaks it."""

import subprocess
import sys

import pytest

FAULTY = """
import numpy as np, torch
from feedline import BatchDataset, DataModule
from feedline.testing import DataModuleContract

class Rows(BatchDataset):
    def __len__(self):
        return 15

    def build(self, indices, draws):
        return {"index": torch.from_numpy(indices), "noise": torch.rand(len(indices)) * bool(draws)}

class Module(DataModule):
    def open_dataset(self, source):
        return Rows()

class TestIt(DataModuleContract):
    module = Module

    def arguments(self, folder):
        return {"train": "", "val": "", "predict": ""}
"""


@pytest.mark.slow
def test_a_source_that_uses_the_global_generator_fails_the_contract(tmp_path):
    (tmp_path / "test_faulty.py").write_text(FAULTY)
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-k", "not ranks"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "FAILED test_faulty.py::TestIt::test_the_worker_count" in run.stdout and " passed" in run.stdout
