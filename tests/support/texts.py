"""A tokenizer that needs no download, and small corpora."""

import json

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
