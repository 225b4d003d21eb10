"""Packed rows hold every document exactly, and a model sees each alone."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline import ConfigError
from feedline.datamodules.text.rows import _best_fit
from feedline.examples.language_model import LanguageModel
from feedline.testing import plain
from support.texts import BEGIN, END, TURN, byte_tokenizer, pieces, prose, texts_of, whole, write_lines

PACKINGS = ("concatenate", "best_fit", None)


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("length", [2, 3, 17, 64, 512])
def test_rows_give_back_every_document(make, tokenizer, packing, length):
    texts = prose(40, seed=length)
    data = make(train=write_lines(Path("a.jsonl"), texts), packing=packing, length=length)
    batch = whole(data)
    assert {key: (each.dtype, each.shape[1:]) for key, each in batch.items()} == {
        "index": (torch.int64, ()),
        **dict.fromkeys(["input_ids", "labels", "position_ids"], (torch.int64, (length,))),
    }
    expected = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts]
    found = pieces(batch, tokenizer.pad_token_id)
    if packing == "best_fit":
        unpacked = whole(make(train="a.jsonl", packing=None, length=length))
        assert sorted(found) == sorted(pieces(unpacked, tokenizer.pad_token_id))
        assert not Counter(tuple(each) for each in expected if len(each) <= length) - Counter(map(tuple, found))
    else:
        assert texts_of(data) == texts
        assert np.concatenate(found).tolist() == np.concatenate(expected).tolist()
        assert all(tokenizer.eos_token_id not in each[:-1] for each in found)
    assert torch.equal(batch["labels"], batch["input_ids"].where(batch["position_ids"] > 0, -100))
    if packing == "concatenate":
        assert len(batch["index"]) == -(-sum(map(len, expected)) // length)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=60))
@settings(max_examples=40)
def test_best_fit_leaves_the_room_that_the_plain_algorithm_does(counts):
    counts = sorted(counts, reverse=True)
    rows = []
    for count in counts:
        fullest = max((used for used in rows if used + count <= 300), default=0)
        if fullest:
            rows.remove(fullest)
        rows.append(fullest + count)
    assert sorted(np.bincount(_best_fit(np.array(counts), 300), counts)) == sorted(rows)


def loss_one_by_one(model, documents):
    total = sum(model.network(ids, labels=ids).loss * (ids.numel() - 1) for ids in map(torch.tensor, zip(documents)))
    return float(total) / sum(len(each) - 1 for each in documents)


@pytest.mark.parametrize("packing", PACKINGS)
@torch.no_grad()
def test_a_packed_batchs_loss_is_that_of_its_documents_one_by_one(make, tokenizer, packing):
    torch.manual_seed(0)
    model = LanguageModel(vocabulary=len(tokenizer))
    for weights in model.parameters():  # so that what a token sees matters
        weights.mul_(4 if weights.ndim == 2 else 1)
    texts = prose(9, most_words=6)
    batch = whole(make(train=write_lines(Path("a.jsonl"), texts), packing=packing, length=64))
    documents = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts]
    if packing == "concatenate":
        documents = [each for each in pieces(batch) if len(each) > 1]
    expected = loss_one_by_one(model, documents)
    assert float(model(batch)) == pytest.approx(expected, rel=1e-5)
    assert float(model.network(**batch, use_cache=False).loss) == pytest.approx(expected, rel=1e-5)
    if packing:
        leaking = model.network(**batch, attention_mask=torch.ones_like(batch["labels"])).loss
        assert float(leaking) != pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@torch.no_grad()
def test_so_is_a_pretrained_models_on_real_text(make, real_data):
    name = "distilbert/distilgpt2"
    texts = (real_data / "text/input.txt").read_text().split("\n\n")[:12]
    data = make(train=write_lines(Path("a.jsonl"), texts), tokenizer=name, packing="best_fit", length=192)
    model = LanguageModel(name).eval()
    documents = [[*data.tokenizer.encode(text), 50256] for text in texts]
    assert float(model(whole(data))) == pytest.approx(loss_one_by_one(model, documents), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-t5/t5-small", "google-bert/bert-base-cased"])
def test_a_long_real_text_is_tokenised_in_parts_as_it_is_whole(make, real_data, name):
    file = real_data / "text/input.txt"
    data = make(train=file, tokenizer=name, length=1024, num_workers=1)
    expected = data.tokenizer.encode(file.read_text())
    if name.endswith("gpt2"):
        expected.append(50256)
    assert whole(data)["input_ids"].flatten().tolist()[: len(expected)] == expected
    assert len(data.dataset("train")) == -(-len(expected) // 1024)


def test_documents_begin_as_the_tokenizer_begins_them_and_the_end_token_pads_without_another(make):
    tokenizer = byte_tokenizer(begins=True)
    batch = whole(make(train=write_lines(Path("a.jsonl"), ["a"]), tokenizer=tokenizer, length=5))
    letter = tokenizer.convert_tokens_to_ids("a")
    assert batch["input_ids"].tolist() == [[0, letter, 1, 1, 1]]
    assert batch["labels"].tolist() == [[-100, letter, 1, -100, -100]]


def test_a_special_tokens_spelling_in_a_document_stays_text(make, tokenizer):
    ids = whole(make(train=write_lines(Path("a.jsonl"), [f"a{END}b"])))["input_ids"][0].tolist()
    assert ids.index(tokenizer.eos_token_id) == len(f"a{END}b")


@pytest.mark.parametrize(
    "row", [{"text": f"{BEGIN}a{TURN}b{END}"}, {"prompt": f"{BEGIN}a{TURN}", "completion": f"b{END}"}]
)
def test_text_that_a_template_has_written_needs_a_choice(make, row):
    tokenizer = byte_tokenizer(begins=True, pads=True)
    options = {"train": write_lines(Path("a.jsonl"), [row]), "tokenizer": tokenizer}
    with pytest.raises(ConfigError, match="such as <s>. Set special_tokens='tokens'"):
        make(**options).setup()
    data = make(**options, special_tokens="tokens")
    expected = [tokenizer.convert_tokens_to_ids([BEGIN, "a", TURN, "b", END])]
    assert pieces(whole(data), tokenizer.pad_token_id) == expected
    assert pieces(data.processor()(row), tokenizer.pad_token_id) == expected
    [as_text] = pieces(whole(make(**options, special_tokens="text")), tokenizer.pad_token_id)
    assert len(as_text) == len(f"{BEGIN}a{TURN}b{END}") + 2


@torch.no_grad()
def test_the_example_refuses_packed_rows_for_a_model_that_mixes_their_documents(make, tokenizer):
    from transformers import BloomConfig, BloomForCausalLM

    torch.manual_seed(0)
    config = BloomConfig(vocab_size=len(tokenizer), hidden_size=16, n_layer=1, n_head=2, initializer_range=0.3)
    BloomForCausalLM(config).save_pretrained("bloom")
    model = LanguageModel("bloom")
    source = write_lines(Path("a.jsonl"), ["one", "three"])
    with pytest.raises(ConfigError, match="packing=None"):
        model(whole(make(train=source)))
    expected = loss_one_by_one(model, [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in ("one", "three")])
    assert float(model(whole(make(train=source, packing=None)))) == pytest.approx(expected, rel=1e-5)


def test_buckets_pad_only_to_the_longest_and_need_one_document_a_row(make):
    source = write_lines(Path("a.jsonl"), ["x" * count for count in range(1, 21)])
    for batch in make(train=source, packing=None, max_batch_steps=40).train_dataloader():
        assert batch["input_ids"].numel() <= 40 and batch["position_ids"][:, -1].any()
    with pytest.raises(ConfigError, match="bucket needs one document a row"):
        make(train=source, bucket=True)


def test_predict_gives_each_document_its_own_row(make):
    data = make(predict=write_lines(Path("a.jsonl"), ["a", "b", "c"]))
    assert data.processor().restore("input_ids", whole(data, "predict")["input_ids"]) == ["a", "b", "c"]


def test_neither_the_pack_nor_the_workers_that_tokenise_change_a_batch(make):
    texts = prose(300, most_words=1500)
    source = write_lines(Path("a.jsonl"), texts)
    assert source.stat().st_size > 2**20
    in_memory, kept = make(train=source, pack=False, length=4096), make(train=source, num_workers=1, length=4096)
    assert torch.equal(whole(in_memory)["input_ids"], whole(kept)["input_ids"])


def test_a_preview_shows_each_document_of_a_row(make):
    data = make(train=write_lines(Path("a.jsonl"), ["one", "two"]))
    table = data.preview(whole(data))["rows"]
    assert plain(table.rows) == plain([[0, 4, f"one{END}", f"ne{END}"], [0, 4, f"two{END}", f"wo{END}"]])
