"""Checking a processor against evaluation, bit for bit, in a process where the data is gone."""

import os
import pickle
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import contextmanager
from pathlib import Path

import torch

import feedline
from feedline.testing.probe import Probe, quiet_trainer
from support import children


def checkpoint_of(data, path="run.ckpt"):
    """After one step with the real Trainer."""
    trainer = quiet_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(Probe(), data)
    trainer.save_checkpoint(path)
    return Path(path).absolute()


def check_processor(data, samples, *, keys, gone, split="train", ignored=(), checkpoint=None, source=None, **given):
    """Asserts that `data.processor()`, and in a child its pickle and the checkpoint's, give evaluation's batches.

    Every key of the processor's batch that evaluation has too is compared, but for `name`.

    Args:
        samples: {place in `data.dataset(split)`: the raw sample}. Files that a `Path` names are copied out first.
        keys: Those that the processor's batch must have.
        gone: The folders and files of the data, which the child does not find. Nor does it find a cache.
        ignored: Keys that only the stored annotations could fill.
        checkpoint: By default, `data` is trained for one step.
        given: For `load_processor`. They must pickle.

    Returns:
        The processor from the checkpoint.
    """
    checkpoint = checkpoint or checkpoint_of(data)
    expected = [data.batch(split, [place]) for place in samples]
    indices = [int(batch["index"][0]) for batch in expected]
    own = data.processor() if source is None else data.processor(source)
    with tempfile.TemporaryDirectory() as folder:
        raws = [_copied_out(sample, Path(folder)) for sample in samples.values()]
        found = [[own(raw, index=index) for raw, index in zip(raws, indices, strict=True)]]
        job = pickle.dumps((own, checkpoint, source, given, raws, indices))
        with hidden(gone):
            found += map(pickle.loads, children.results(_process, job, folder))
    assert len(found) == 3
    for batches in found:
        for batch, evaluated in zip(batches, expected, strict=True):
            assert "index" not in batch and set(keys) <= batch.keys() & evaluated.keys(), list(batch)
            for key in (batch.keys() & evaluated.keys()) - {"name", *ignored}:
                assert_same_bits(batch[key], evaluated[key], key)
    return feedline.load_processor(checkpoint, source, **given)


def assert_same_bits(found, expected, key=""):
    assert type(found) is type(expected), key
    if isinstance(expected, feedline.Ragged):
        assert_same_bits([found.values, found.counts], [expected.values, expected.counts], key)
    elif isinstance(expected, list | tuple):
        for one, other in zip(found, expected, strict=True):
            assert_same_bits(one, other, key)
    elif isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), key
        assert torch.equal(_bits(found), _bits(expected)), f"{key} differs"
    else:
        assert found == expected, key


@contextmanager
def hidden(paths):
    moved = {Path(path).absolute(): Path(f"{Path(path).absolute()}.hidden") for path in paths}
    for path, elsewhere in moved.items():
        path.rename(elsewhere)
    try:
        yield
    finally:
        for path, elsewhere in moved.items():
            elsewhere.rename(path)


def _bits(tensor):
    return tensor.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _copied_out(sample, folder):
    if isinstance(sample, Mapping):
        return {key: _copied_out(each, folder) for key, each in sample.items()}
    if isinstance(sample, Path):
        return Path(shutil.copy(sample, tempfile.mkdtemp(dir=folder)))
    return sample


def _process(job, folder):
    os.chdir(folder)
    os.environ["XDG_CACHE_HOME"] = cache = os.path.join(folder, "cache")
    own, checkpoint, source, given, raws, indices = pickle.loads(job)
    for processor in (own, feedline.load_processor(checkpoint, source, **given)):
        yield pickle.dumps([processor(raw, index=index) for raw, index in zip(raws, indices, strict=True)])
    assert not [path for path in Path(cache).glob("feedline/*") if path.name != "kernels"], "it has made a cache"
