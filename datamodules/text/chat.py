"""Conversations: their tokens under the tokenizer's template, and which of those the assistant writes."""

import os
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from feedline.datamodules.text.encoding import Encoder, whole_characters
from feedline.errors import ConfigError, DecodeError

Message = dict[str, Any]
Stretch = tuple[int, int]

# Unicode keeps these for a program's own use, so no text has them.
_OPEN, _CLOSE, _BREAK = "\ufdd0", "\ufdd1", "\ufdd2"
_OWN_CHARACTERS = re.compile(f"[{_OPEN}{_CLOSE}{_BREAK}]")
_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_SPACES = re.compile(r"\s*")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_USUAL_ROLES = ("system", "user", "assistant", "tool")
_TODAY = datetime(2024, 7, 26)
"""For templates that write the date, as a row must be the same on every day. Llama 3's falls back on this one."""
_MOST_TURNS, _MOST_DEPTH = 2000, 32


class Chat(NamedTuple):
    """A conversation, and the turns of the assistant that are not trained on."""

    messages: list[Message]
    tools: Any = None
    given_turns: frozenset[int] = frozenset()
    """The messages that are not learned even if they are the assistant's: a prompt's, and those of weight 0."""


class Completion(NamedTuple):
    """Two plain texts, of which the second is learned."""

    prompt: str
    completion: str | None
    """None for a prompt that waits for it."""


def chat_of(stored: Any, tools: Any = None, *, system: Any = None, prompt_turns: int = 0) -> Chat:
    """A conversation from messages with `role` and `content`, or with ShareGPT's `from` and `value`.

    Args:
        system: A system prompt that is stored beside the messages.
        prompt_turns: How many of the first messages are stored as a prompt.
    """
    if not isinstance(stored, list | tuple) or not stored or not all(isinstance(each, Mapping) for each in stored):
        raise DecodeError("its messages are no list of objects with a role and a content")
    if len(stored) > _MOST_TURNS:
        raise DecodeError(f"it has more messages than the limit of {_MOST_TURNS:,}")
    messages = list(map(_message_of, stored))
    if system and messages[0]["role"] != "system":
        messages.insert(0, _message_of({"role": "system", "content": system}))
    weightless = [
        number
        for number, message in enumerate(messages)
        if message["role"] == "assistant" and message.get("weight") == 0
    ]
    return Chat(messages, tools or None, frozenset([*range(prompt_turns), *weightless]))


def _message_of(stored: Mapping[str, Any]) -> Message:
    message = {key: value for key, value in stored.items() if value is not None}  # a table fills every key in
    role = message.pop("role", None) or message.pop("from", None)
    content = message.pop("content" if "content" in message else "value", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(isinstance(part, dict) and type(part.get("text")) is str for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise DecodeError(f"its message {str(dict(stored))[:80]} lacks a role, or a content that is text")
    role = role.strip().lower()
    return {"role": _ROLES.get(role, role), "content": content, **message}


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
    renderer = _Renderer(encoder, chat)
    if _GENERATION_TAG.search(renderer.template) and not chat.given_turns:
        text, answers = renderer.by_marks()
    else:
        text, answers = renderer.by_differences(chat.given_turns)
    renderer.refuse_dropped_turns()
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


class _Renderer:
    """Writes one conversation out, and finds the stretches of characters that are the assistant's."""

    def __init__(self, encoder: Encoder, chat: Chat) -> None:
        if not encoder.settings["chat_template"]:
            raise ConfigError(
                f"The rows are conversations, and the tokenizer {encoder.settings['name']} has no chat template. Give "
                "that of an instruction-tuned model, or load it, set its chat_template, and pass it."
            )
        self._encoder = encoder
        self._messages = self._escaped(chat.messages)
        self._tools = self._escaped(chat.tools)
        template = encoder.tokenizer.get_chat_template(tools=self._tools)
        self.template = _DATE_CALL.sub(lambda call: repr(_TODAY.strftime(call[2])), template)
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

    def refuse_dropped_turns(self) -> None:
        """Many templates write nothing for a role that they do not know."""
        for number, message in enumerate(self._messages):
            if message["role"] not in _USUAL_ROLES and _OPEN not in self._with_swapped(number):
                raise DecodeError(
                    f"the chat template leaves out its message of the role {message['role']!r}, where the usual roles "
                    f"are {', '.join(_USUAL_ROLES)}"
                )

    def _with_swapped(self, number: int) -> str:
        """The conversation, with a character of ours in the place of one message's content."""
        messages = list(self._messages)
        messages[number] = {"role": messages[number]["role"], "content": _OPEN}
        return self._rendered(messages)

    def _rendered(self, messages: list[Message], template: str | None = None) -> str:
        try:
            return self._encoder.tokenizer.apply_chat_template(
                messages,
                tools=self._tools,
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
