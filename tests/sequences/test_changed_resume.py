"""Buckets and budgets resume with other ranks, sizes, speeds or crops, and the epoch ends with its unseen samples."""

import io
import random
from collections import Counter
from itertools import islice
from unittest.mock import patch

import numpy as np
import pytest
import soundfile
import torch

from feedline.datamodules import SequenceDataModule
from feedline.sampling.ranks import Ranks
from feedline.sampling.stream import Stream

pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint was trained on other", "ignore:.*are longer than max")
COUNT = 61
SIZES = [{"max_batch_steps": budget} for budget in (90, 300, 700, 5000)]
SIZES += [{"bucket": True, "batch_size": size, "drop_last": drops} for size in (1, 3, 7) for drops in (False, True)]
VARIATIONS = [{}, {"speeds": (0.8, 1.0)}, {"speeds": (1.0, 1.5)}, {"crop": 40}, {"crop": 70, "speeds": (0.9, 1.1)}]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for number, length in enumerate(np.random.default_rng(0).integers(10, 120, COUNT)):
        soundfile.write(folder / f"{number:02}.wav", np.linspace(-0.5, 0.5, length), 8000)
    return folder


def saved(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def job(corpus, world_size, options, state=None, steps=None):
    """Each rank's batches, to the end of the epoch or for some steps, and the state after them."""
    data, shares = SequenceDataModule(train=corpus, num_workers=0, **options), []
    for rank in range(world_size):
        if state:
            data.load_state_dict(saved(state))
        else:
            data.cursor.position = data.cursor.epoch_start = 0
        with (
            patch("feedline.delivery.loaders.current_ranks", return_value=Ranks(rank, world_size)),
            patch.object(Stream, "agree_with_first_rank"),
        ):
            shares.append(list(islice(data.train_dataloader(), steps)))
    assert len(set(map(len, shares))) == 1
    return list(zip(*shares, strict=True)), data.state_dict()


def indices(steps):
    return [[batch["index"].tolist() for batch in step] for step in steps]


@pytest.mark.sampled(18)
@pytest.mark.parametrize("seed", range(72))
def test_an_epoch_holds_each_sample_once_however_often_its_layout_changes(corpus, seed):
    generator = random.Random(seed)
    common = {"seed": seed, "shuffle": seed % 5 != 1}
    state, seen, repeats, dropped = None, Counter(), 0, 0
    for is_last in [False] * generator.randint(1, 4) + [True]:
        world_size, options = generator.randint(1, 4), common | generator.choice(SIZES) | generator.choice(VARIATIONS)
        rest, at_end = job(corpus, world_size, options, state)
        if state and at_end["position"] > COUNT:  # too few were left for a step, and drop_last leaves those out
            assert options["drop_last"]
            dropped = options["batch_size"] * world_size - 1
            break
        steps = rest
        if not is_last and len(rest) > 1:
            steps, state = job(corpus, world_size, options, state, generator.randint(1, (len(rest) + 1) // 2))
            assert indices(job(corpus, world_size, options, state)[0]) == indices(rest[len(steps) :])
        for batch in (batch for step in steps for batch in step):
            seen.update(batch["index"].tolist())
            if "max_batch_steps" in options:
                assert len(batch["index"]) == 1 or batch["input_mask"].numel() <= options["max_batch_steps"]
            else:
                assert len(batch["index"]) <= options["batch_size"]
        if not options.get("drop_last"):  # a rank with no sample repeats one, to keep step
            repeats += world_size - 1 if any(all(len(b["index"]) == 1 for b in step) for step in steps) else 0
        if steps is rest:
            dropped = options["batch_size"] * world_size - 1 if options.get("drop_last") else 0
            following, after = job(corpus, world_size, options, at_end)
            unbroken = job(corpus, world_size, options, job(corpus, world_size, options)[1])[0]
            assert indices(following) == indices(unbroken) and "earlier_layouts" not in after
            break
    assert COUNT - dropped <= len(seen) and seen.total() - len(seen) <= repeats


def counts(steps):
    return Counter(index for step in indices(steps) for batch in step for index in batch)


@pytest.mark.parametrize("world_size", [2, 3, 4])
def test_a_budget_leaves_no_rank_without_a_sample_of_its_own(corpus, world_size):
    for done in range(1, 9):
        first, state = job(corpus, 1, {"max_batch_steps": 300}, steps=done)
        rest, _ = job(corpus, world_size, {"max_batch_steps": 200}, state)
        assert counts(first) + counts(rest) == Counter(range(COUNT))


def test_a_weighted_epoch_keeps_the_picks_that_it_began_with(corpus):
    options = {"weights": [1 + number % 7 for number in range(COUNT)], "max_batch_steps": 300}
    whole, _ = job(corpus, 1, options | {"crop": 30})
    first, state = job(corpus, 1, options | {"crop": 30}, steps=2)
    rest, _ = job(corpus, 2, options, state)
    assert counts(first) + counts(rest) == counts(whole) != counts(job(corpus, 1, options)[0])


def test_speeds_that_change_no_bucket_change_no_step(corpus):
    options = {"max_batch_steps": 300, "speeds": (0.9, 1.0)}
    state = job(corpus, 1, options, steps=3)[1]
    rest, _ = job(corpus, 1, options | {"speeds": (0.9, 1.2)}, state)
    assert indices(rest) == indices(job(corpus, 1, options)[0][3:])


def test_a_state_that_has_its_speeds_only_among_its_settings(corpus):
    first, state = job(corpus, 1, {"max_batch_steps": 300, "speeds": (0.7, 1.0)}, steps=5)
    del state["stream"]["variation"]
    assert counts(first) + counts(job(corpus, 1, {"max_batch_steps": 300}, state)[0]) == Counter(range(COUNT))


def test_resuming_with_another_way_to_fill_a_crop_is_reported(corpus):
    _, state = job(corpus, 1, {"crop": 40, "batch_size": 3}, steps=1)
    with pytest.warns(UserWarning, match="short was 'pad' and is now 'repeat'"):
        job(corpus, 1, {"crop": 40, "batch_size": 3, "short": "repeat"}, state, steps=1)
