"""The files of nanoGPT, llm.c and Megatron."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from feedline import ConfigError, DataError
from support.texts import pieces, prose, texts_of, whole, write_tokens

TEXTS = prose(12)
FORMS = [("nanoGPT", "<u2"), ("nanoGPT", "<u4"), ("llm.c", "<u2"), ("llm.c", "<u4")]
FORMS += [("Megatron", "<u2"), ("Megatron", "<i4")]


@pytest.fixture(scope="module")
def documents(tokenizer):
    return [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in TEXTS]


@pytest.mark.parametrize(("form", "dtype"), FORMS)
@pytest.mark.parametrize("packing", ["concatenate", None])
def test_a_file_gives_its_documents(make, tokenizer, documents, form, dtype, packing):
    file = write_tokens(form, Path("a.bin"), documents, dtype)
    data = make(train=file, packing=packing, token_dtype=np.dtype(dtype).name if form == "nanoGPT" else None)
    assert texts_of(data) == TEXTS
    batch = whole(data)
    assert all(tokenizer.eos_token_id not in each[:-1] for each in pieces(batch))
    assert batch["labels"].equal(batch["input_ids"].where(batch["position_ids"] > 0, -100))


def test_opening_keeps_no_copy_and_an_index_needs_no_tokenizer(make, documents):
    write_tokens("Megatron", Path("set/a.bin"), documents)
    for source in ("set", "set/a.bin", "set/a.idx", "set/a"):
        data = make(train=source, tokenizer=None, length=4096, cache_dir="cache")
        assert pieces(whole(data), 0) == documents
    assert not list(Path("cache").rglob("*.*"))


def test_nanogpts_folder_gives_its_splits_and_its_pickle_is_not_loaded(make, documents):
    class Trap:
        def __reduce__(self):
            return open, ("ran", "w")

    write_tokens("nanoGPT", Path("set/train.bin"), documents[:9])
    write_tokens("nanoGPT", Path("set/val.bin"), documents[9:])
    Path("set/meta.pkl").write_bytes(pickle.dumps(Trap()))
    data = make(train="set", val="set", token_dtype="uint16")
    assert (texts_of(data), texts_of(data, "val")) == (TEXTS[:9], TEXTS[9:])
    assert not Path("ran").exists()


@pytest.mark.parametrize("seed", range(3))
def test_documents_that_cross_shards_are_held_out_whole(make, documents, seed):
    for number, part in enumerate(np.array_split(np.concatenate(documents), 4)):
        write_tokens("llm.c", Path(f"set/fineweb_train_{number:06}.bin"), [part])
    assert texts_of(make(train="set")) == TEXTS
    data = make(train="set", val_fraction=0.4, split_seed=seed)
    assert sorted(texts_of(data) + texts_of(data, "val")) == sorted(TEXTS)


def test_a_headerless_file_needs_its_type(make, documents):
    file = write_tokens("nanoGPT", Path("a.bin"), documents, "<u4")
    with pytest.raises(DataError, match=r"a.bin has no header.*Set token_dtype"):
        make(train=file).setup()
    with pytest.raises(ConfigError, match="Set a wider token_dtype"):
        make(train=file, token_dtype="uint16").setup()


def test_a_token_beyond_the_vocabulary_is_named_or_its_document_is_counted(make, documents):
    file = write_tokens("llm.c", Path("a.bin"), [documents[0], [9, 5000, 1], documents[1]])
    with pytest.raises(DataError, match=f"token 5,000 at position {len(documents[0]) + 1} of .*a.bin is outside"):
        whole(make(train=file))
    with pytest.warns(UserWarning, match="5,000"):
        assert texts_of(make(train=file, on_error="skip")) == TEXTS[:2]


@pytest.mark.parametrize(
    ("form", "cut", "message"),
    [
        ("llm.c", "a.bin", "are stated"),
        ("Megatron", "a.bin", "are stated"),
        ("Megatron", "a.idx", "its header counts"),
        ("nanoGPT", "a.bin", "ends within a token"),
    ],
)
def test_a_cut_file_is_named(make, documents, form, cut, message):
    write_tokens(form, Path("a.bin"), documents)
    Path(cut).write_bytes(Path(cut).read_bytes()[:-5])
    with pytest.raises(DataError, match=f"{cut}.*{message}"):
        make(train="a.bin", token_dtype="uint16").setup()
