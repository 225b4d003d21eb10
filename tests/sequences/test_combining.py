from collections import Counter

import pytest
import torch

from feedline import ConfigError
from feedline.datamodules import CombinedDataModule, LogMel, SequenceDataModule
from feedline.testing import plain
from support.corpora import write_corpus
from support.speech import clips


def test_combined_corpora(tmp_path):
    modules = [
        SequenceDataModule(train=clips(tmp_path / name, count, name), val=tmp_path / name)
        for name, count in (("a", 9), ("b", 4))
    ]
    data = CombinedDataModule(modules=modules, batch_size=13)
    (batch,) = data.train_dataloader()
    assert len(set(batch["name"])) == 13 and batch["source"].tolist() != sorted(batch["source"].tolist())
    for row, (source, index) in enumerate(zip(batch["source"], batch["index"], strict=True)):
        sample = modules[source].dataset("train")[index]
        assert sample["name"] == batch["name"][row] and torch.equal(
            batch["input"][row][batch["input_mask"][row]], sample["input"]
        )
    first, second = data.collate_fn([data.dataset("val")[n] for n in (10, 2, 9)]), data.batch("val", [10, 2, 9])
    assert plain(first) == plain(second)
    assert {"input_spectrogram 0", "input_audio_0 1"} <= set(data.preview(batch))

    loader = CombinedDataModule(modules=modules, mode="merge", batch_size=3).train_dataloader()
    batches = [batch for _ in range(9) for batch in loader]
    assert len(loader) == 2 and [batch["source"].tolist() for batch in batches[:2]] == [[0, 0, 0, 1, 1, 1], [0, 1]]
    counts = Counter(name for batch in batches for name in batch["name"])
    assert counts == {f"a{n}": 4 for n in range(9)} | {f"b{n}": 9 for n in range(4)}


@pytest.mark.parametrize(
    ("other", "fix"),
    [
        ({"sample_rate": 16_000}, "sample_rate"),
        ({"frontend": LogMel()}, "frontend"),
        ({"tokenizer": "characters"}, "one tokenizer for all"),
        ({"token_pad": -100}, "pad_value and token_pad"),
    ],
)
def test_a_disagreement_names_the_argument_that_settles_it(tmp_path, other, fix):
    usual = {"train": write_corpus("NeMo", tmp_path), "tokenizer": lambda text: list(text.encode())}
    with pytest.raises(ConfigError, match=f"Make them agree, with {fix}"):
        CombinedDataModule(modules=[SequenceDataModule(**usual), SequenceDataModule(**usual | other)]).setup()
