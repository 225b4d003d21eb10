"""Hugging Face's tokenizers, by name, from a folder or as objects. None of their own code is run."""

import json
import os
import sys
from typing import Any

import xxhash

from feedline.errors import ConfigError
from feedline.util.extras import import_extra

BYTES = "bytes"
"""The name of the tokenizer that needs no download: one token for each byte of UTF-8."""

_END, _TURN_START, _TURN_END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_PROBED_TEXT = "Six  boxes of FROZEN quail weren't packed,\n\tby the naïve gamekeeper's 1234567 猫."


def is_tokenizer(given: Any) -> bool:
    """Whether it is an object of transformers or of tokenizers. Neither is imported for this."""
    for module, name in (("transformers", "PreTrainedTokenizerBase"), ("tokenizers", "Tokenizer")):
        if module in sys.modules and isinstance(given, getattr(sys.modules[module], name)):
            return True
    return False


def load_tokenizer(given: Any) -> Any:
    """A tokenizer of transformers.

    Args:
        given: A name on the Hub, a folder from `save_pretrained`, a `tokenizer.json`, an object of transformers or
            of tokenizers, or "bytes".
    """
    if not isinstance(given, str | os.PathLike) and not is_tokenizer(given):
        raise ConfigError(
            f"tokenizer takes a name on the Hub, a folder, or a tokenizer of Hugging Face's, but is {given!r}."
        )
    transformers = import_extra("transformers", extra="text")
    if isinstance(given, transformers.PreTrainedTokenizerBase):
        return given
    if is_tokenizer(given):
        return transformers.PreTrainedTokenizerFast(tokenizer_object=given)
    if given == BYTES:
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=_byte_tokenizer(), eos_token=_END, chat_template=_CHAT_TEMPLATE
        )
    name = os.path.expanduser(os.fsdecode(given))
    try:
        tokenizer = _load(transformers, name)
    except Exception as error:  # the libraries raise many kinds, and plain `Exception` too
        raise ConfigError(f"Cannot load the tokenizer {name!r}. {_explained(error)}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes one up from a model's config alone
        raise ConfigError(f"The tokenizer {name!r} has no vocabulary. Give a folder that holds the tokenizer's files.")
    return tokenizer


def tokenizer_digest(tokenizer: Any) -> str:
    """Tells what its ids mean, wherever it was loaded from: its vocabulary, and how it divides a sentence."""
    vocabulary = sorted(tokenizer.get_vocab().items())
    probed = tokenizer.encode(_PROBED_TEXT, add_special_tokens=False) if _is_steady(tokenizer) else None
    return xxhash.xxh3_64_hexdigest(json.dumps([vocabulary, probed]).encode())


def _is_steady(tokenizer: Any) -> bool:
    """False for one that draws its divisions at random."""
    model = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
    return not getattr(model, "dropout", None)


def _byte_tokenizer() -> Any:
    library = import_extra("tokenizers", extra="text")
    alphabet = sorted(library.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = library.Tokenizer(library.models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = library.decoders.ByteLevel()
    tokenizer.add_special_tokens([_END, _TURN_START, _TURN_END])
    return tokenizer


def _load(transformers: Any, name: str) -> Any:
    if os.path.isfile(name):
        folder = os.path.dirname(name) or "."
        has_settings = os.path.isfile(os.path.join(folder, "tokenizer_config.json"))
        if os.path.basename(name) != "tokenizer.json" or not has_settings:
            return transformers.PreTrainedTokenizerFast(tokenizer_file=name)
        name = folder  # whose settings say which tokens are special
    return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def _explained(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "It needs code of its own, which Feedline never runs. If you trust that, load it and pass the object."
    found = str(error).strip().partition("\n")[0][:300] or type(error).__name__
    return f"Give a name on the Hub, a folder from save_pretrained, or a tokenizer.json. ({found})"
