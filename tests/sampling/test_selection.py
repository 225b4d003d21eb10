"""The arguments that select samples, taken together: in mixtures, on a resume, and where they are refused."""

from collections import Counter
from itertools import chain

import numpy as np
import pytest
import torch

from feedline import ConfigError
from feedline.callbacks import ReplayBuffer
from feedline.datamodules import CombinedDataModule, LMDBDataModule, SequenceDataModule
from feedline.testing.probe import Probe, every_step, quiet_trainer
from support.lmdbs import random_images, write_datums
from support.selections import numbers


def test_a_combined_module_notices_another_fold(speech):
    def combined(fold):
        return CombinedDataModule(modules=[SequenceDataModule(**speech)], fold=(fold, 4))

    trained, loaded = combined(0), combined(1)
    next(iter(trained.train_dataloader()))
    loaded.load_state_dict(trained.state_dict())
    with pytest.raises(ConfigError, match=r"fold was \[0, 4\] and is now \[1, 4\]"):
        loaded.dataset("val")


@pytest.mark.parametrize("mode", ["concatenate", "merge"])
def test_combined_modules_share_their_fields(tmp_path, mode):
    paths = [write_datums(tmp_path / str(n), random_images(n), [int(each < 5) for each in range(n)]) for n in (20, 80)]
    options = {"modules": [LMDBDataModule(train=path) for path in paths], "mode": mode, "batch_size": 8}
    data = CombinedDataModule(
        **options, fold=(1, 5), stratify="source", balance="source" if mode == "concatenate" else "label"
    )
    assert Counter(data.field("val", "source").tolist()) == {0: 4, 1: 16}
    batches = list(chain(*[data.train_dataloader()] * 20))
    assert torch.cat([each["source"] for each in batches]).float().mean() == pytest.approx(0.5, abs=0.02)
    if mode == "merge":
        assert torch.cat([each["label"] for each in batches]).float().mean() == pytest.approx(0.5, abs=0.03)
    held = {
        pair
        for each in data.val_dataloader()
        for pair in zip(each["source"].tolist(), each["index"].tolist(), strict=True)
    }
    assert not held & {
        pair for each in batches for pair in zip(each["source"].tolist(), each["index"].tolist(), strict=True)
    }


class Replays(Probe):
    def training_step(self, batch, batch_idx):
        return {"loss": super().training_step(batch, batch_idx), "replay": {}}


ALL = {"fold": (1, 3), "stratify": "label", "group_by": "folder", "subset": 0.8, "balance": "label"}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("more", [{"bucket": True}, {"max_batch_steps": 700}, {"steps_per_epoch": 5}])
@pytest.mark.parametrize("replay", [False, True])
def test_all_at_once_resume_exactly(speech, more, replay):
    def trained(*callbacks, checkpoint=None):
        trainer = quiet_trainer(max_steps=18, callbacks=[*callbacks, *[ReplayBuffer(9, "input", max_phase=0)] * replay])
        trainer.fit(model := Replays(), SequenceDataModule(**speech, **ALL, **more), ckpt_path=checkpoint)
        return model.trained

    unbroken = trained(every_step("run"))
    assert all(trained(checkpoint=f"run/{step}.ckpt") == unbroken[step:] for step in (3, 10))


@pytest.mark.filterwarnings("ignore:The checkpoint was trained on other batches")
@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        ({}, {"balance": "label"}, "balance was None"),
        ({"balance": "label"}, {"balance": "speaker"}, "balance was 'label'"),
        ({"balance": "label"}, {"balance": "label", "label": [0] * 9 + [1] * 11}, "digest of the weights"),
        ({"weights": [1] * 20}, {"weights": [1] * 19 + [2]}, "digest of the weights"),
        ({"subset": 10}, {"subset": 10, "split_seed": 1}, "digest of the chosen samples"),
        ({"subset": [1, 2, 3]}, {"subset": [1, 2, 4]}, "digest of the chosen samples"),
        ({"fold": (0, 2)}, {"fold": (1, 2)}, "fold was .0, 2. and is now .1, 2."),
        ({"val_fraction": 0.5}, {"val_fraction": 0.5, "stratify": "label"}, "stratify was None"),
        ({"val_fraction": 0.5, "group_by": "speaker"}, {"val_fraction": 0.5}, "group_by was 'speaker'"),
    ],
)
def test_each_is_part_of_the_resume_check(before, after, named):
    fields = {"label": [0, 1] * 10, "speaker": list("abcd") * 5, "batch_size": 2}
    next(iter((first := numbers(**fields | before)).train_dataloader()))
    (second := numbers(**fields | after)).load_state_dict(first.state_dict())
    with pytest.raises(ConfigError, match=named):
        next(iter(second.train_dataloader()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, -2, float("nan")]}, r"2 of the 3 are not: weights\[1\] is -2"),
        ({"weights": [0, 0]}, "All 2 weights are 0"),
        ({"weights": "label"}, "one number for each sample"),
        ({"subset": []}, "0 indices"),
        ({"subset": 0}, "at least 1, but is 0"),
        ({"subset": 1.5}, "up to 1, but is 1.5"),
        ({"subset": [True, False]}, "list of indices, but is bool"),
        ({"fold": (5, 5)}, "5 folds count from 0 to 4"),
        ({"fold": (0, 1)}, "2 to 1,000"),
        ({"fold": 2}, r"takes \(k, n\)"),
        ({"fold": (0, 2), "val_fraction": 0.1}, "both choose"),
        ({"fold": (0, 2), "val": range(3)}, "val and fold are both set"),
        ({"balance": "label", "weights": [1]}, "both say"),
        ({"balance": True}, "name of a field"),
        ({"balance": "label", "shuffle": False}, "shuffle=False"),
        ({"stratify": "label"}, "needs something to split"),
        ({"group_by": "label"}, "set val_fraction or fold"),
        ({"stratify": "label", "group_by": "label", "fold": (0, 2)}, "cannot be both"),
    ],
)
def test_contradictions_are_refused_at_construction(options, message):
    with pytest.raises(ConfigError, match=message):
        numbers(10, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"balance": "lable"}, "no field 'lable'. They have 'label', 'speaker'"),
        ({"weights": [1] * 9}, "weights has 9 numbers, and the train source has 10"),
        ({"weights": [1] + [0] * 9, "subset": [1, 2]}, "all 2 samples that are left"),
        ({"subset": 0.01}, "asks for 0 of the 10"),
        ({"subset": 9, "val_fraction": 0.2}, "asks for 9 of the 8"),
        ({"subset": [10]}, "Index 10 is outside a split of 10"),
        ({"subset": [3, 3]}, "index 3 2 times"),
        ({"fold": (0, 11)}, "needs at least 11 samples, but there are 10"),
        ({"fold": (0, 3), "stratify": "label"}, "at least 3 samples of each value, but 'b' has 2"),
        ({"fold": (0, 3), "group_by": "label"}, "at least 3 groups of samples, but there are 2"),
        ({"balance": "speaker"}, "measurements such as 0.5"),
        ({"balance": "label", "label": ["a"] * 9 + [None]}, "missing values"),
        ({"speaker": [1]}, "'speaker' has 1 values, and train 10 samples"),
    ],
)
def test_what_does_not_fit_the_data_is_named_in_setup(options, message):
    data = numbers(10, **{"label": ["a"] * 8 + ["b"] * 2, "speaker": np.arange(10) / 2} | options)
    with pytest.raises(ConfigError, match=message):
        data.setup("fit")
