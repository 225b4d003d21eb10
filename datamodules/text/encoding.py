"""From text to token ids and back, by a tokenizer that is kept as plain values."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import xxhash

from feedline.errors import ConfigError
from feedline.tokenizers import load_tokenizer, tokenizer_digest
from feedline.util.extras import import_extra


class Encoder:
    """A tokenizer. Its `settings` go into checkpoints, and are all that it needs."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.begin: list[int] = settings["begin"]
        """What the tokenizer itself puts before a text."""
        self.end: int = settings["end"]
        self.pad: int = settings["pad"]
        self.size: int = settings["size"]
        self.spelled: str | None = settings["spelled"]
        """Whether a special token that a text spells out is "text" or one of the "tokens". None is "text", unchosen."""

    @classmethod
    def of(cls, given: Any) -> "Encoder":
        tokenizer = load_tokenizer(given)
        name = tokenizer.name_or_path or type(tokenizer).__name__
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ConfigError(f"The tokenizer {name} is written in Python. Give one that has a tokenizer.json.")
        end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        if end is None:
            raise ConfigError(f"The tokenizer {name} has no end token. Load it, set its eos_token, and pass it.")
        # Its own calls leave their truncation and padding behind.
        definition = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        if definition["model"].get("dropout"):
            definition["model"]["dropout"] = None
        marked = tokenizer("a", return_special_tokens_mask=True)
        settings = {
            "name": name,
            "digest": tokenizer_digest(tokenizer),
            "size": max(tokenizer.get_vocab().values()) + 1,
            "begin": marked["input_ids"][: [*marked["special_tokens_mask"], 0].index(0)],
            "end": end,
            "pad": end if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
            "spelled": None,
            "special_tokens": {key: each for key, each in tokenizer.special_tokens_map.items() if type(each) is str},
            "chat_template": tokenizer.chat_template,
            "definition": json.dumps(definition, ensure_ascii=False, separators=(",", ":")),
        }
        return cls(settings)

    def taking_spelled_as(self, spelled: str | None) -> "Encoder":
        return self if spelled == self.spelled else Encoder(self.settings | {"spelled": spelled})

    @property
    def meaning(self) -> list[Any]:
        """What a model's weights depend on."""
        return [self.settings["digest"], self.begin, self.end]

    @cached_property
    def version(self) -> str:
        """Changes with anything that could change an id."""
        return xxhash.xxh3_64_hexdigest(json.dumps(self.settings | {"name": None}, sort_keys=True).encode())

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer as an object of transformers."""
        return import_extra("transformers", extra="text").PreTrainedTokenizerFast(
            tokenizer_object=self._new_backend(),
            chat_template=self.settings["chat_template"],
            **self.settings["special_tokens"],
        )

    @cached_property
    def plain(self) -> Any:
        """The backend that takes a special token's spelling for text."""
        backend = self._new_backend()
        backend.post_processor = None  # which would trim the offsets
        backend.encode_special_tokens = True
        return backend

    @cached_property
    def marked(self) -> Any:
        """The backend that takes it for the token."""
        backend = self._new_backend()
        backend.post_processor = None
        return backend

    @cached_property
    def special(self) -> dict[str, int]:
        added = self.plain.get_added_tokens_decoder()
        return {token.content: number for number, token in added.items() if token.special}

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.special, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text alone, with nothing before or after it."""
        texts = list(map(whole_characters, texts))
        if self.spelled == "tokens":
            return [encoding.ids for encoding in self.marked.encode_batch_fast(texts, add_special_tokens=False)]
        rows = [encoding.ids for encoding in self.plain.encode_batch_fast(texts, add_special_tokens=False)]
        return [row if self.spellings.keys().isdisjoint(row) else self._spelled_out(row) for row in rows]

    def begin_for(self, ids: list[int]) -> list[int]:
        """What goes before a document, unless it has that already."""
        return [] if ids[: len(self.begin)] == self.begin else self.begin

    def end_for(self, ids: list[int]) -> list[int]:
        return [] if ids[-1:] == [self.end] else [self.end]

    def framing_token(self, text: str) -> str | None:
        """A special token that begins or ends a line, as in text that a template has written."""
        unknown = self.settings["special_tokens"].get("unk_token")
        for found in self.special_pattern.finditer(text):
            before, after = text[found.start() - 1 : found.start()], text[found.end() : found.end() + 1]
            is_at_border = before in ("", "\n") or after in ("", "\r", "\n")
            if is_at_border and (found[0] != unknown or self.special[found[0]] == self.end):
                return found[0]
        return None

    def decode(self, ids: Sequence[int], *, special: bool = True) -> str:
        return self.plain.decode(ids, skip_special_tokens=not special)

    @cached_property
    def spellings(self) -> dict[int, list[int]]:
        """Each special token as single letters. T5's vocabulary has "</s>" among its ordinary pieces too."""
        unknown = self.special.get(self.settings["special_tokens"].get("unk_token"))
        spellings: dict[int, list[Any]] = {}
        for token, number in self.special.items():
            letters = [self.plain.token_to_id(letter) for letter in token]
            if number != unknown and (unknown is not None or None not in letters):
                spellings[number] = [unknown if letter is None else letter for letter in letters]
        return spellings

    def _spelled_out(self, ids: list[int]) -> list[int]:
        return [each for number in ids for each in self.spellings.get(number, [number])]

    def _new_backend(self) -> Any:
        return import_extra("tokenizers", extra="text").Tokenizer.from_str(self.settings["definition"])

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, (self.settings,)


def whole_characters(text: str) -> str:
    """Scraped text may hold half an emoji, which no tokenizer takes."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
