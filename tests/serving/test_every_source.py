"""Every specimen of a source that has a processor, and every checkpoint of the releases."""

import json
import pickle
import tarfile
from pathlib import Path

import pytest
import torch

import feedline
from feedline import ConfigError, datamodules
from feedline.testing.processors import assert_same_batch
from support.raw_samples import ANNOTATED, raw_sample
from support.released_v2 import RUNS
from support.serving import assert_same_bits, check_processor
from support.specimens import SPECIMENS

RELEASED = Path(__file__).parents[1] / "released"
REFUSED = {
    "dataset": "has no preprocessing of its own",
    "concatenated": "of a mixture from before processors",
    "merged": "of a mixture from before processors",
    "voxels_grids": "does not hold the size of its grids' cells",
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:feedline")


@pytest.mark.sampled(24)
@pytest.mark.parametrize("name", SPECIMENS)
def test_a_processor_gives_evaluations_batch_where_the_data_is_gone(name):
    _, kind, arguments = SPECIMENS[name]()
    if kind.processor_class is None:
        pytest.skip(f"{kind.__name__} has no processor")
    if kind is datamodules.TextDataModule:
        pytest.skip("a packed row is no one document, and the contract checks rows that are")
    stored = list(Path().iterdir())
    data = kind(**arguments | {"num_workers": 0})
    places = {0, len(data.dataset("train")) - 1}
    samples = {place: raw_sample(data, place) for place in places}
    batch = data.batch("train", [0])
    main = next(key for key in batch if key != "index")
    keys = getattr(data.processor(), "needs", [main])  # a robot's first key is its action
    processor = check_processor(data, samples, keys=keys, gone=stored, ignored=ANNOTATED)
    json.dumps(processor.to_dict(), allow_nan=False)
    assert len(pickle.dumps(processor)) < 20_000


def test_the_check_misses_no_key_that_only_one_batch_has():
    served = {"input": torch.ones(1, 4), "input_mask": torch.ones(1, 4, dtype=torch.bool)}
    evaluated = served | {"index": torch.tensor([0]), "label": torch.tensor([1])}
    assert_same_batch(served, evaluated)
    with pytest.raises(AssertionError, match=r"lacks \['input_mask'\]"):
        assert_same_batch({"input": served["input"]}, evaluated)
    with pytest.raises(AssertionError, match=r"should not have \['start'\]"):
        assert_same_batch(served | {"start": torch.tensor([0])}, evaluated)


def test_every_source_with_preprocessing_has_a_processor():
    kinds = [getattr(datamodules, name) for name in datamodules.__all__ if name.endswith("DataModule")]
    lacking = {kind.__name__ for kind in kinds if kind.processor_class is None}
    assert lacking <= {"CombinedDataModule", "DatasetDataModule"}


@pytest.fixture(scope="module")
def released_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(RELEASED / "v2/data.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.sampled(8)
@pytest.mark.parametrize("run", [run for run in RUNS if not run.startswith(("speech", "trajectories"))])
def test_a_released_checkpoint_gives_its_batches_or_says_what_it_lacks(run, released_data, monkeypatch):
    checkpoint = RELEASED / f"v2/checkpoints/{run}.ckpt"
    if run in REFUSED:
        with pytest.raises(ConfigError, match=REFUSED[run]):
            feedline.load_processor(checkpoint)
        return
    processor = feedline.load_processor(checkpoint)  # in an empty folder
    monkeypatch.chdir(released_data)
    data = RUNS[run]()
    data.follow_checkpoint(torch.load(checkpoint))
    expected = data.batch("train", [0])
    sample = raw_sample(data, 0)
    batch = processor(sample, index=int(expected["index"]))
    main = next(key for key in expected if key != "index")
    if run == "images_statistics":  # of which that release kept six digits
        torch.testing.assert_close(batch[main], expected[main], atol=2e-5, rtol=0)
    else:
        assert_same_bits(batch[main], expected[main])


def test_the_first_releases_checkpoints_load_too():
    processor = feedline.load_processor(RELEASED / "v1/cifar10.ckpt")
    assert processor.restore("label", [3, 9]) == ["cat", "truck"]
    white = processor(torch.full((3, 6, 6), 255, dtype=torch.uint8))["image"]
    torch.testing.assert_close(white[0, :, 0, 0], torch.tensor([129.7 / 63, 132 / 62.1, 141.1 / 66.7]))
    assert white.shape == (1, 3, 4, 4)
