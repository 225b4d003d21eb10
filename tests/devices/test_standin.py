"""The stand-in notices each kind of misuse that the other tests rely on it to notice."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import standin
from support.gpus import synchronisations


def marked(test):
    return pytest.mark.cuda(pytest.mark.standin(test))


@marked
@pytest.mark.parametrize("waits", [True, False])
def test_reading_what_another_stream_writes(waits):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        values = torch.ones(4, device="cuda")
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    assert (values + 1).tolist() == [2] * 4 and bool(standin.take_faults()) != waits


@marked
@pytest.mark.parametrize("recorded", [True, False])
def test_reusing_memory_that_another_stream_still_reads(recorded):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        values = torch.ones(4, device="cuda")
    torch.cuda.current_stream().wait_stream(side)
    values.clone()
    if recorded:
        values.record_stream(torch.cuda.current_stream())
    del values
    with torch.cuda.stream(side):
        torch.zeros(4, device="cuda")
    assert bool(standin.take_faults()) != recorded


@marked
def test_changing_pinned_memory_before_its_upload():
    (pinned := torch.ones(4).pin_memory()).cuda(non_blocking=True)
    pinned.zero_()
    assert standin.take_faults() == ["pinned memory changed while its upload was queued"]


@marked
def test_waits_and_misplaced_operands():
    values = torch.arange(4.0, device="cuda")
    for waiting in (values.tolist, values.nonzero, torch.ones(1).cuda, lambda: values[torch.tensor([1])]):
        with synchronisations() as waits:
            waiting()
        assert waits
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(4)
    with pytest.raises(NotImplementedError, match="CUDA"):
        torch.histogram(values, 3)


@pytest.mark.parametrize(("required", "code", "verb"), [("", 0, "are skipped"), ("1", 1, "cannot run")])
@pytest.mark.slow
def test_without_a_compiler_the_reason_is_given(required, code, verb):
    environment = os.environ | {"PATH": "", "CUDA_VISIBLE_DEVICES": "", "FEEDLINE_REQUIRE_CUDA": required}
    run = subprocess.run([sys.executable, Path(standin.__file__).parent, "-V"], env=environment, capture_output=True)
    assert run.returncode == code and f"The cuda tests {verb}: there is no GPU, and the" in run.stdout.decode()
