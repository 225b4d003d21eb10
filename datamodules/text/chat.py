"""Conversations: their tokens under the tokenizer's template, and which of those the assistant writes."""

import os
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

import numpy as np

from feedline.datamodules.text.encoding import Encoder, whole_characters
from feedline.datamodules.text.messages import Chat, Completion, Message, for_template
from feedline.errors import ConfigError, DecodeError

Stretch = tuple[int, int]

# Unicode keeps these for a program's own use, so no text has them.
_OPEN, _CLOSE, _BREAK = "\ufdd0", "\ufdd1", "\ufdd2"
_OWN_CHARACTERS = re.compile(f"[{_OPEN}{_CLOSE}{_BREAK}]")
_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_SPACES = re.compile(r"\s*")
_USUAL_ROLES = ("system", "user", "assistant", "tool")
_TODAY = datetime(2024, 7, 26)
"""The day for templates that write the date, as a row must be the same on every day. Llama 3's falls back on this
one."""
_MOST_DEPTH = 32


def encode_completion(encoder: Encoder, pair: Completion) -> tuple[list[int], np.ndarray]:
    """The ids, and whether each is learned. The two are tokenised together, as a token may span both."""
    prompt = whole_characters(pair.prompt)
    text = prompt + whole_characters(pair.completion or "")
    ids, offsets = _tokens(encoder, text) if encoder.spelled == "tokens" else _plain_tokens(encoder, text, 0)
    begin = encoder.begin_for(ids)
    if pair.completion is None:
        return begin + ids, np.zeros(len(begin) + len(ids), bool)
    end = encoder.end_for(ids)
    is_learned = [False] * len(begin) + [stop > len(prompt) for _, stop in offsets] + [True] * len(end)
    return begin + ids + end, np.array(is_learned)


def encode_chat(encoder: Encoder, chat: Chat) -> tuple[list[int], np.ndarray]:
    """The ids, and whether each is learned. A conversation that waits for an answer ends with the prompt for it."""
    renderer = _ChatWriter(encoder, chat)
    if _GENERATION_TAG.search(renderer.template) and not chat.given_turns:
        text, answers = renderer.by_marks()
    else:
        text, answers = renderer.by_differences(chat.given_turns)
    renderer.refuse_dropped_turns(text)
    renderer.refuse_dropped_tools(text)
    ids, offsets = _tokens(encoder, text)
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    is_learned = np.zeros(len(ids), bool)
    for start, end in answers:
        is_learned |= (ends > start) & (starts < end)
    if renderer.is_waiting or not is_learned.any():
        return ids, is_learned
    last = np.flatnonzero(is_learned)[-1]
    if encoder.end in ids[last:]:
        return ids, is_learned
    # Where no token closes the answer, the end token is what stops the model.
    return [*ids, encoder.end], np.append(is_learned, ids[last] not in encoder.special.values())


class _ChatWriter:
    """Writes one conversation out, and finds the stretches of characters that are the assistant's."""

    def __init__(self, encoder: Encoder, chat: Chat) -> None:
        if not encoder.settings["chat_template"]:
            raise ConfigError(
                f"The rows are conversations, and the tokenizer {encoder.settings['name']} has no chat template. Give "
                "that of an instruction-tuned model, or load it, set its chat_template, and pass it."
            )
        self._encoder = encoder
        self._tools = self._escaped(chat.tools)
        template = encoder.tokenizer.get_chat_template(tools=self._tools)
        self.template = _DATE_CALL.sub(lambda call: repr(_TODAY.strftime(call[2])), template)
        self._messages = self._escaped(for_template(chat.messages, template))
        self.is_waiting = chat.messages[-1]["role"] != "assistant"

    def by_marks(self) -> tuple[str, list[Stretch]]:
        """Each `{% generation %}` becomes a block that trims spaces as it did, and that writes a character of ours."""

        def visible(tag: re.Match[str]) -> str:
            return f"{{%{tag[1]} if true %}}{_CLOSE if tag[2] else _OPEN}{{% endif {tag[3]}%}}"

        text = ""
        answers = []
        marked = self._rendered(self._messages, _GENERATION_TAG.sub(visible, self.template))
        for number, part in enumerate(re.split(f"[{_OPEN}{_CLOSE}]", marked)):
            if number % 2:
                answers.append((len(text), len(text) + len(part)))
            text += part
        return text, answers

    def by_differences(self, given_turns: frozenset[int]) -> tuple[str, list[Stretch]]:
        """An answer is what changes when it is swapped for another, and the special token that closes it.

        The conversation's beginnings would not tell, as many templates write the last turn in a way of its own.
        """
        text = self._rendered(self._messages, self.template)
        answers = []
        for number, message in enumerate(self._messages):
            if message["role"] != "assistant" or number in given_turns:
                continue
            other = self._with_swapped(number)
            start = len(os.path.commonprefix([text, other]))  # noqa: RUF071 (these are no paths)
            end = len(text) - len(os.path.commonprefix([text[start:][::-1], other[start:][::-1]]))  # noqa: RUF071
            spaces: Any = _SPACES.match(text, end)
            closing = self._encoder.special_pattern.match(text, spaces.end())
            answers.append((start, closing.end() if closing else end))
        return text, answers

    def refuse_dropped_turns(self, text: str) -> None:
        """Many templates write nothing for a role that they do not know."""
        for number, message in enumerate(self._messages):
            role, content = message["role"], message.get("content")
            if role in ("user", "assistant") or not content:
                continue
            if role in _USUAL_ROLES and str(content).strip() in text:  # which spares writing it all again
                continue
            messages = list(self._messages)
            messages[number] = message | {"content": _OPEN}
            if self._rendered(messages) != text:
                continue
            if role in _USUAL_ROLES:
                raise DecodeError(
                    f"the chat template leaves out its message of the role {role!r}, so it needs a tokenizer whose "
                    "template writes that, or the message's text in a turn of the user"
                )
            raise DecodeError(
                f"the chat template leaves out its message of the role {role!r}, where the usual roles are "
                f"{', '.join(_USUAL_ROLES)}"
            )

    def refuse_dropped_tools(self, text: str) -> None:
        """A template that writes the tools gives another text for twice as many."""
        if self._tools and self._rendered(self._messages, tools=[*self._tools, *self._tools]) == text:
            raise DecodeError(
                "the chat template leaves out its tools, so it needs a tokenizer whose template writes them, or "
                "columns={'tools': None, 'functions': None} where the messages describe them already"
            )

    def _with_swapped(self, number: int) -> str:
        """The conversation, with a character of ours in the place of one message's content."""
        messages = list(self._messages)
        messages[number] = {"role": messages[number]["role"], "content": _OPEN}
        return self._rendered(messages)

    def _rendered(self, messages: list[Message], template: str | None = None, tools: Any = None) -> str:
        try:
            return self._encoder.tokenizer.apply_chat_template(
                messages,
                tools=tools or self._tools,
                chat_template=template or self.template,
                add_generation_prompt=self.is_waiting,
                tokenize=False,
            )
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # a template raises what it likes, as for roles that do not alternate
            raise DecodeError(f"the chat template refuses it ({str(error)[:200]})") from error

    def _escaped(self, value: Any, depth: int = 0) -> Any:
        """The value with a break inside each special token, so that only the template's own become tokens."""
        if depth > _MOST_DEPTH:
            raise DecodeError(f"its messages are nested deeper than the limit of {_MOST_DEPTH}")
        if isinstance(value, str):
            text = _OWN_CHARACTERS.sub("\ufffd", whole_characters(value))
            return self._encoder.special_pattern.sub(lambda found: _BREAK.join(found[0]), text)
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped(item, depth + 1) for item in value]
        return value


def _tokens(encoder: Encoder, text: str) -> tuple[list[int], list[Stretch]]:
    """The ids of what a template has written, and the characters of each."""
    if _BREAK not in text:
        encoding = encoder.marked.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets
    parts = list(_parts(encoder, text))
    return [each for ids, _ in parts for each in ids], [each for _, offsets in parts for each in offsets]


def _parts(encoder: Encoder, text: str) -> Iterator[tuple[list[int], list[Stretch]]]:
    start = 0
    for found in encoder.special_pattern.finditer(text):
        yield _plain_tokens(encoder, text[start : found.start()], start)
        yield [encoder.special[found[0]]], [found.span()]
        start = found.end()
    yield _plain_tokens(encoder, text[start:], start)


def _plain_tokens(encoder: Encoder, text: str, offset: int) -> tuple[list[int], list[Stretch]]:
    places = [offset + place for place, letter in enumerate(f"{text} ") if letter != _BREAK]
    encoding = encoder.plain.encode(text.replace(_BREAK, ""), add_special_tokens=False)
    ids, offsets = [], []
    for number, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
        for each in encoder.spellings.get(number, [number]):
            ids.append(each)
            offsets.append((places[start], places[end]))
    return ids, offsets
