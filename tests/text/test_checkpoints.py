"""A checkpoint knows the tokenizer, and gives a processor."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from feedline import ConfigError, DataError
from feedline.datamodules import CombinedDataModule, TextDataModule
from feedline.testing.probe import Probe, quiet_trainer
from support.serving import check_processor, checkpoint_of
from support.texts import byte_tokenizer, pieces, prose, texts_of, write_lines

TEXTS = prose(6, most_words=3)
MESSAGES = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
KEYS = ["input_ids", "labels", "position_ids"]


def test_a_checkpoint_needs_no_tokenizer_and_refuses_another(make, tokenizer):
    source = write_lines(Path("a.jsonl"), TEXTS)
    tokenizer.save_pretrained("tokenizer")
    checkpoint = checkpoint_of(make(train=source, tokenizer="tokenizer"))
    shutil.rmtree("tokenizer")
    assert texts_of(TextDataModule.load_from_checkpoint(checkpoint)) == TEXTS
    quiet_trainer().validate(Probe(), data := TextDataModule(val=source), ckpt_path=checkpoint, verbose=False)
    assert data.length == 32 and texts_of(data, "val") == TEXTS
    with pytest.raises(ConfigError, match="gives other ids than tokenizer"):
        quiet_trainer().validate(Probe(), make(val=source, tokenizer=byte_tokenizer()), ckpt_path=checkpoint)


def test_a_resume_needs_no_tokenizer_object(make):
    source = write_lines(Path("a.jsonl"), TEXTS)
    checkpoint = checkpoint_of(make(train=source))
    quiet_trainer(max_steps=2).fit(Probe(), data := TextDataModule(train=source), ckpt_path=checkpoint)
    assert texts_of(data) == TEXTS


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"packing": None}, {"packing": None, "bucket": True}, {}], ids=str)
def test_the_processor_gives_evaluations_rows(make, options):
    rows = [{"text": TEXTS[0]}, {"messages": MESSAGES}, {"prompt": "a", "completion": "b"}, {"text": "a\nb"}]
    source = write_lines(Path("set/a.jsonl"), rows)
    Path("b.txt").write_bytes(b"a\r\nb")
    data = make(train=source, predict=source, **options)
    samples = {0: TEXTS[0], 1: MESSAGES, 2: rows[2], 3: Path("b.txt")}
    check_processor(data, samples, keys=KEYS, gone=["set"], split="train" if options else "predict")


def test_the_processor_reads_trainings_columns_restores_texts_and_states_its_steps(make, tokenizer):
    rows = [{"body": text, "year": 1999} for text in TEXTS]
    data = make(train=write_lines(Path("a.jsonl"), rows), columns={"text": "body", "year": "year"}, packing=None)
    processor = data.processor()
    batch, expected = processor(rows[1]), data.batch("train", [1])
    assert list(batch) == [*KEYS, "year"] and all(torch.equal(batch[key], expected[key]) for key in batch)
    assert processor.restore("input_ids", batch["input_ids"]) == [TEXTS[1]]
    scores = torch.nn.functional.one_hot(batch["input_ids"]).float()
    assert processor.restore("input_ids", scores) == [TEXTS[1]]
    assert processor.restore("labels", batch["labels"]) == [TEXTS[1][1:]]
    assert [len(each) for each in pieces(processor("x" * 40), tokenizer.pad_token_id)] == [32, 9]
    steps = {step["step"]: step for step in json.loads(json.dumps(processor.to_dict()))["steps"]}
    assert (steps["frame"]["end"], steps["pad"]["to"]) == (tokenizer.eos_token_id, 32)


def numbered_rows(batch):
    return batch | {"row": batch["index"]}


def test_each_row_of_a_long_document_has_its_own_index_and_source(make):
    source = write_lines(Path("a.jsonl"), ["x" * 40])
    data = make(train=source, packing=None, eval_transform=numbered_rows)
    assert data.processor()("x" * 40)["row"].tolist() == [0, 1]
    mixture = CombinedDataModule(modules=[make(train=source, packing=None) for _ in "ab"], num_workers=0)
    assert mixture.processor(1)("x" * 40)["source"].tolist() == [1, 1]


def test_asking_for_records_names_what_there_is(make):
    with pytest.raises(ConfigError, match=r"TextDataModule has no records.*dataset\(\)"):
        make(train=write_lines(Path("a.jsonl"), TEXTS)).records("train")


@pytest.mark.parametrize(
    ("sample", "message"),
    [(7, "not a int"), (" ", "blank"), ({"title": "a"}, "no text in the given sample"), (["a"], "no list of objects")],
)
def test_the_processor_names_what_is_no_document(make, sample, message):
    with pytest.raises(DataError, match=message):
        make(train=write_lines(Path("a.jsonl"), TEXTS)).processor()(sample)
