"""A tokenizer that needs no download, and small corpora."""

import json
import struct

import numpy as np

BEGIN, END, PAD, TURN, TURN_END = "<s>", "</s>", "<pad>", "<|turn|>", "<|end|>"

TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def byte_tokenizer(*, begins=False, pads=False, template=TEMPLATE, merges=()):
    """One token for each byte, after five special ones."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    special = [BEGIN, END, PAD, TURN, TURN_END]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, list(merges)))
    backend.add_special_tokens(special)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    if begins:
        backend.post_processor = processors.TemplateProcessing(single=f"{BEGIN} $A", special_tokens=[(BEGIN, 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=BEGIN,
        eos_token=END,
        pad_token=PAD if pads else None,
        chat_template=template,
    )


def write_lines(path, rows):
    """JSON Lines. A plain text becomes the row's "text"."""
    path.parent.mkdir(parents=True, exist_ok=True)
    objects = ({"text": row} if isinstance(row, str) else row for row in rows)
    path.write_text("".join(json.dumps(each, ensure_ascii=False) + "\n" for each in objects), encoding="utf-8")
    return path


def prose(count, seed=0, most_words=30):
    """Different documents of many lengths, with letters of several bytes."""
    random = np.random.default_rng(seed)
    words = ["the", "naïve", "猫", "packs", "rows,", "twice.\n", "a\u2028b", "🙂"]
    return [" ".join([f"{seed}.{n}", *random.choice(words, random.integers(most_words))]) for n in range(count)]


def write_tokens(form, path, documents, dtype="<u2"):
    """Lists of ids as the file of "nanoGPT", "llm.c" or "Megatron"."""
    path.parent.mkdir(parents=True, exist_ok=True)
    tokens = np.concatenate(documents).astype(dtype)
    header = b""
    if form == "llm.c":
        marks = (20240520, 1) if tokens.itemsize == 2 else (20240801, 7)
        header = struct.pack("<3i", *marks, len(tokens)).ljust(1024, b"\0")
    path.write_bytes(header + tokens.tobytes())
    if form == "Megatron":
        lengths = np.array([len(each) for each in documents], "<i4")
        offsets = (lengths.cumsum() - lengths).astype("<i8") * tokens.itemsize
        counts = struct.pack("<QBQQ", 1, {"<u2": 8, "<i4": 4}[dtype], len(lengths), len(lengths) + 1)
        arrays = (lengths, offsets, np.arange(len(lengths) + 1, dtype="<i8"))
        path.with_suffix(".idx").write_bytes(b"MMIDIDX\0\0" + counts + b"".join(each.tobytes() for each in arrays))
    return path


def whole(data, split="train"):
    return data.batch(split, range(len(data.dataset(split))))


def pieces(batch, pad=None):
    """The ids of each stretch whose positions start at 0, without padding."""
    found = []
    for ids, positions in zip(batch["input_ids"].tolist(), batch["position_ids"].tolist(), strict=True):
        for token, position in zip(ids, positions, strict=True):
            if position == 0:
                found.append([])
            assert position == len(found[-1])
            found[-1].append(token)
    return [each for each in found if each != [pad]]


def texts_of(data, split="train"):
    """The documents of a split whose rows keep their order. Its tokenizer has a token that only pads."""
    tokenizer = data.tokenizer
    ids = [token for token in whole(data, split)["input_ids"].flatten().tolist() if token != tokenizer.pad_token_id]
    *texts, rest = tokenizer.decode(ids).split(END)
    assert not rest
    return texts
