"""From transcripts to padded ids."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from feedline.errors import ConfigError, listed
from feedline.storage.cache.indexes import digest_of
from feedline.tokenizers import load_tokenizer
from feedline.util import generators
from feedline.util.indices import evenly_spaced
from feedline.util.texts import Texts

Tokenizer = Callable[[str], Sequence[int]]

PADDING, UNKNOWN = "<pad>", "<unk>"

_PROBED_SENTENCE = "six boxes of frozen quail were packed by the jovial gamekeeper"
_PROBED_TEXTS = 1000
_NOTED_UNKNOWN_SHARE, _MOST_UNKNOWN_SHARE = 0.02, 1 / 3


class Characters:
    """Id 0 is for padding and CTC's blank, and 1 for a character that is not among these."""

    def __init__(self, characters: Iterable[str]) -> None:
        self.characters = [PADDING, UNKNOWN, *(each for each in characters if each not in (PADDING, UNKNOWN))]
        self._ids = {character: number for number, character in enumerate(self.characters)}
        if len(self._ids) < len(self.characters) or any(len(str(each)) != 1 for each in self.characters[2:]):
            raise ConfigError("As a list, tokenizer takes single characters, each once.")

    @classmethod
    def of(cls, texts: Texts, chosen: np.ndarray) -> "Characters":
        found: set[str] = set()
        for start in range(0, len(chosen), 4096):
            found.update("".join(texts.take(chosen[start : start + 4096])))
        return cls(sorted(found))

    def __call__(self, text: str) -> list[int]:
        return [self._ids.get(character, 1) for character in text]


class PretrainedTokenizer:
    """A Hugging Face tokenizer, by its name on the Hub or its folder."""

    def __init__(self, name: str) -> None:
        self.tokenizer = load_tokenizer(name)
        self.name = name

    def __call__(self, text: str) -> list[int]:
        return self.tokenizer(text).input_ids

    def __reduce__(self) -> tuple[Any, ...]:
        return PretrainedTokenizer, (self.name,)


def checked_tokenizer(given: Any) -> Any:
    if isinstance(given, list | tuple):
        return Characters(given)
    if given is None or callable(given) or given == "characters":
        return given
    if isinstance(given, os.PathLike):
        return PretrainedTokenizer(os.path.abspath(os.path.expanduser(given)))
    if isinstance(given, str) and ("/" in given or os.sep in given):
        return PretrainedTokenizer(given)
    raise ConfigError(
        "tokenizer takes 'characters', a list of them, a Hugging Face name such as 'openai/whisper-tiny', a folder "
        f"such as './tokenizer', or a function from text to ids, not {given!r}."
    )


def check_unknown(tokenizer: Tokenizer, texts: Texts, origin: object) -> None:
    """Refuse a tokenizer that knows little of these texts, and warn where it lacks some."""
    probed = texts.take(evenly_spaced(len(texts), _PROBED_TEXTS))
    if isinstance(tokenizer, Characters):
        counts = Counter("".join(probed))
        unknown = Counter({each: count for each, count in counts.items() if each not in tokenizer.characters})
        share = unknown.total() / max(counts.total(), 1)
        problem = (
            f"{share:.0%} of the characters of {origin} become {UNKNOWN}, such as "
            f"{listed(repr(each) for each, _ in unknown.most_common(5))}. List them in tokenizer, or give it a "
            "function that normalises the text."
        )
    else:
        share = _unknown_share(tokenizer, probed)
        problem = (
            f"{share:.0%} of the tokens of {origin} are the tokenizer's unknown one. Give tokenizer one that fits the "
            "text, or a plain function that calls this one, and may normalise the text first."
        )
    if share > _MOST_UNKNOWN_SHARE:
        raise ConfigError(problem)
    if share > _NOTED_UNKNOWN_SHARE:
        warnings.warn(problem, stacklevel=1)


def _unknown_share(tokenizer: Tokenizer, texts: list[str]) -> float:
    """0 unless it names its unknown token as Hugging Face's do, or holds one that does."""
    unknown = getattr(getattr(tokenizer, "tokenizer", tokenizer), "unk_token_id", None)
    if not isinstance(unknown, int):
        return 0
    empty = _ids(tokenizer("")).tolist()  # its marks of the start and the end, which may share that id
    with generators.borrowed():
        rows = [_ids(tokenizer(text)).tolist() for text in texts if text]
    count = sum(row.count(unknown) - empty.count(unknown) for row in rows)
    return count / max(sum(len(row) - len(empty) for row in rows), 1)


def token_digest(tokenizer: Any) -> str | None:
    """Tells one tokenizer from another by the ids of a few sentences. None for one that samples its ids."""
    if not callable(tokenizer):
        return None
    with generators.borrowed():
        trials = [_probed_ids(tokenizer) for _ in range(4)]
    is_steady = all(trial == trials[0] for trial in trials)
    return digest_of(trials[0]) if is_steady and trials[0] else None


def _probed_ids(tokenizer: Tokenizer) -> list[list[int]]:
    rows = []
    for text in (_PROBED_SENTENCE, _PROBED_SENTENCE.upper()):
        with suppress(Exception):  # a user's function may know only its own corpus's letters
            rows.append(_ids(tokenizer(text)).tolist())
    return rows


def padded_tokens(tokenizer: Tokenizer, texts: list[str], padding: int) -> tuple[np.ndarray, np.ndarray]:
    """int64 [B, L], and each row's length."""
    rows = [_ids(tokenizer(text)) for text in texts]
    lengths = np.array([len(row) for row in rows], np.int64)
    tokens = np.full((len(rows), lengths.max()), padding, np.int64)
    for target, row in zip(tokens, rows, strict=True):
        target[: len(row)] = row
    return tokens, lengths


def _ids(result: Any) -> np.ndarray:
    ids = np.asarray(result["input_ids"] if hasattr(result, "keys") and "input_ids" in result else result)
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        raise ConfigError(f"The tokenizer must return a list of whole numbers, but returned {str(result)[:200]}.")
    return ids
