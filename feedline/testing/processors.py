"""Checking a processor against evaluation, bit for bit, in a process where the data is gone."""

import multiprocessing
import os
import pickle
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from feedline.datamodule import DataModule
from feedline.ragged import Ragged
from feedline.serving.loading import load_processor
from feedline.serving.processor import Processor
from feedline.testing.probe import Probe, quiet_trainer

_ANNOTATIONS = ("label", "point_label", "text", "speaker", "tokens", "tokens_length", "task", "task_index")
_ACTIONS = ("action", "action_mask", "actions", "actions_mask")
_PLACES = ("index", "name", "episode", "frame", "timestamp", "episode_index", "frame_index", "is_last")


def checkpoint_of(data: DataModule, path: str | Path = "run.ckpt") -> Path:
    """A checkpoint after one step with the real Trainer."""
    trainer = quiet_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(Probe(), data)
    trainer.save_checkpoint(path)
    return Path(path).absolute()


def check_processor(
    data: Any,
    samples: Mapping[int, Any],
    *,
    gone: Iterable[str | Path],
    keys: Collection[str] = (),
    split: str = "train",
    ignored: Collection[str] = (),
    checkpoint: Path | None = None,
    source: str | int | None = None,
    start_method: str = "spawn",
    **given: Any,
) -> Processor:
    """Asserts that `data.processor()`, and in a child its pickle and the checkpoint's, give evaluation's batches.

    Both must have the same keys, but for those of a stored sample's place and its usual annotations, such as `episode`
    and `label`, which the processor's may lack. All of the processor's are compared, but for `name`.

    Args:
        samples: {place in `data.dataset(split)`: the raw sample}. Files that a `Path` names are copied out first.
        gone: The folders and files of the data, which the child does not find. Nor does it find a cache.
        keys: Those that the processor's batch must have in any case.
        ignored: Further keys that only the stored annotations could fill, which either may lack.
        checkpoint: By default, `data` is trained for one step.
        source: The module of a mixture.
        given: For `load_processor`. They must pickle.

    Returns:
        The processor from the checkpoint.
    """
    checkpoint = checkpoint or checkpoint_of(data)
    expected = [data.batch(split, [place]) for place in samples]
    indices = [int(batch["index"][0]) for batch in expected]
    own = data.processor() if source is None else data.processor(source)
    with tempfile.TemporaryDirectory() as folder:
        raws = [_copied_out(sample, folder) for sample in samples.values()]
        found = [_batches_of(own, raws, indices)]
        job = pickle.dumps((own, checkpoint, source, given, raws, indices))
        with hidden(gone), ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as child:
            found += pickle.loads(child.submit(_without_data, job, folder).result())
    for batches in found:
        for batch, evaluated in zip(batches, expected, strict=True):
            assert_same_batch(batch, evaluated, keys, ignored)
    return load_processor(checkpoint, source, **given)


def assert_same_batch(
    batch: Mapping[str, Any], evaluated: Mapping[str, Any], keys: Collection[str] = (), ignored: Collection[str] = ()
) -> None:
    needed = (evaluated.keys() - {*_ANNOTATIONS, *_ACTIONS, *_PLACES, *ignored}) | set(keys)
    lacking = needed - batch.keys()
    assert not lacking, f"the processor's batch lacks {sorted(lacking)}"
    spare = batch.keys() - (evaluated.keys() - {"index"}) - {"name", *ignored}
    assert not spare, f"the processor's batch should not have {sorted(spare)}"
    for key in batch.keys() - {"name", *ignored}:
        assert_same_bits(batch[key], evaluated[key], key)


def assert_same_bits(found: Any, expected: Any, key: str = "") -> None:
    assert type(found) is type(expected), key
    if isinstance(expected, Ragged):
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
def hidden(paths: Iterable[str | Path]) -> Iterator[None]:
    """Files and folders go by other names during the block."""
    with ExitStack() as undo:
        for path in {Path(each).absolute() for each in paths}:
            elsewhere = path.rename(f"{path}.hidden")
            undo.callback(elsewhere.rename, path)
        yield


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _copied_out(sample: Any, folder: str) -> Any:
    if isinstance(sample, Mapping):
        return {key: _copied_out(each, folder) for key, each in sample.items()}
    if isinstance(sample, Path):
        return Path(shutil.copy(sample, tempfile.mkdtemp(dir=folder)))
    return sample


def _batches_of(processor: Processor, raws: list[Any], indices: list[int]) -> list[Any]:
    return [processor(raw, index=index) for raw, index in zip(raws, indices, strict=True)]


def _without_data(job: bytes, folder: str) -> bytes:
    """Runs a processor where there is no data.

    Both ways are bytes, as torch would share a tensor through the process that ends.
    """
    os.chdir(folder)
    os.environ["XDG_CACHE_HOME"] = cache = os.path.join(folder, "cache")
    own, checkpoint, source, given, raws, indices = pickle.loads(job)
    found = [_batches_of(each, raws, indices) for each in (own, load_processor(checkpoint, source, **given))]
    made = [path.name for path in Path(cache).glob("feedline/*") if path.name != "kernels"]
    assert not made, "the processor has made a cache"
    return pickle.dumps(found)
