"""Corpora in a mixture."""

from collections import Counter
from pathlib import Path

import pytest

from feedline import ConfigError, load_processor
from feedline.datamodules import CombinedDataModule
from support.serving import checkpoint_of
from support.texts import byte_tokenizer, prose, whole, write_lines, write_tokens


def test_text_and_token_files_mix_by_their_shares(make, tokenizer):
    documents = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in prose(30, seed=1)]
    modules = {
        "web": make(train=write_tokens("llm.c", Path("web.bin"), documents), val_fraction=0.2),
        "books": make(train=write_lines(Path("books.jsonl"), prose(30)), packing="best_fit", val_fraction=0.2),
    }
    data = CombinedDataModule(modules=modules, mix={"web": 0.75, "books": 0.25}, batch_size=8, num_workers=0)
    own = [whole(module) for module in modules.values()]
    rows = [dict(zip(each["index"].tolist(), each["labels"].tolist(), strict=True)) for each in own]
    counts = Counter()
    for batch in data.train_dataloader():
        for source, index, labels in zip(*(batch[key].tolist() for key in ("source", "index", "labels")), strict=True):
            assert labels == rows[source][index]
            counts[source] += 1
    assert counts[0] / counts.total() == pytest.approx(0.75, abs=0.02)
    assert data.preview(batch)
    processor = load_processor(checkpoint_of(data), "books")
    assert processor.restore("input_ids", processor("the end")["input_ids"]) == ["the end"]


def test_a_mixtures_budget_holds(make):
    texts = {letter: [letter * count for count in range(1, 21)] for letter in "ab"}
    modules = [make(train=write_lines(Path(f"{name}.jsonl"), own), packing=None) for name, own in texts.items()]
    data = CombinedDataModule(modules=modules, max_batch_steps=40, num_workers=0)
    for batch in data.train_dataloader():
        assert batch["input_ids"].numel() <= 40 and batch["position_ids"][:, -1].any()


def test_other_tokenizers_and_leaks_are_refused(make):
    first, second = write_lines(Path("a.jsonl"), prose(9)), write_lines(Path("b.jsonl"), prose(9, seed=1))
    modules = [make(train=first), make(train=second, tokenizer=byte_tokenizer(pads=True))]
    with pytest.raises(ConfigError, match="differ in tokenizer"):
        CombinedDataModule(modules=modules).setup()
    with pytest.raises(ConfigError, match="may be evaluated on"):
        CombinedDataModule(modules=[make(train=first), make(train=second, val=first)]).setup()


def test_a_mixture_holds_no_rows_of_cut_documents_out(make):
    modules = [make(train=write_lines(Path(f"{seed}.jsonl"), prose(20, seed))) for seed in range(2)]
    with pytest.raises(ConfigError, match="let it hold them out"):
        CombinedDataModule(modules=modules, val_fraction=0.2).setup()
