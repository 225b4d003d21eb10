"""Conversations as they are stored, brought into the one form that chat templates take."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from feedline.codecs.text import decode_json
from feedline.errors import DecodeError

Message = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_CALLING_ROLE, _RESULT_ROLE = "function_call", "observation"
"""ShareGPT's roles for the assistant's call of a tool and for what the tool returns."""
_OLDER_RESULT_ROLE = "function"
"""OpenAI's role for a tool's result, from before it had `tool_calls`."""
_MOST_TURNS = 2000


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
    """The completion, or None for a prompt that waits for it."""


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
        if message["role"] == "assistant" and message.get("weight", message.get("loss_weight")) == 0
    ]
    return Chat(messages, tools or None, frozenset([*range(prompt_turns), *weightless]))


def _message_of(stored: Mapping[str, Any]) -> Message:
    message = {key: value for key, value in stored.items() if value is not None}  # a table fills every key in
    if message.get("function_call") and not message.get("tool_calls"):  # OpenAI's older form, which templates pass over
        message["tool_calls"] = as_tools([parsed(message.pop("function_call"))])
    role = message.pop("role", None) or message.pop("from", None)
    content_key = "content" if "content" in message else "value"
    content = message.pop(content_key, None)
    if content is None and "tool_calls" in message:  # a call needs no words
        content = ""
    if isinstance(content, list):
        content = "".join(map(_text_of, content))
    if not isinstance(role, str) or not isinstance(content, str):
        raise DecodeError(f"its message {str(dict(stored))[:80]} lacks a role, or a content that is text")
    role = role.strip().lower()
    if role == _CALLING_ROLE:
        return {"role": "assistant", "content": content, "content_is_call": True, **message}
    return {"role": _ROLES.get(role, role), "content": content, **message}


def _text_of(part: Any) -> str:
    """That of one part of a message's content."""
    text = None
    if isinstance(part, dict):
        text = part.get("text")
        if text is None and part.get("type") == "text":
            text = part.get("value")
    if not isinstance(text, str):
        raise DecodeError(f"a message has the part {str(part)[:80]}, where only parts of the type 'text' are read")
    return text


def chat_of_instruction(values: Mapping[str, Any], tools: Any) -> Chat:
    """A conversation from Alpaca's `instruction`, `input` and `output`, after the pairs of its `history`."""
    history = parsed(values.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise DecodeError("its history is no list of pairs of an instruction and an answer")
    question = [values[key] for key in ("instruction", "input") if values.get(key) not in (None, "")]
    if not question or not all(isinstance(text, str) for text in question):
        raise DecodeError("its instruction and its input are not text")
    messages = []
    for asked, answer in [*history, ("\n".join(question), values.get("output"))]:
        messages.append({"role": "user", "content": asked})
        if answer not in (None, ""):
            messages.append({"role": "assistant", "content": answer})
    return chat_of(messages, tools, system=values.get("system"))


def for_template(messages: list[Message], template: str) -> list[Message]:
    """The messages, with the calls of tools as this template can write them."""
    if "tool_calls" in template:
        return list(map(_with_calls, messages))
    if any(message.get("tool_calls") for message in messages):
        raise DecodeError(
            "the chat template leaves out its tool_calls, so it needs a tokenizer whose template writes them, or the "
            "calls as text in the content"
        )
    return messages


def _with_calls(message: Message) -> Message:
    if message["role"] in (_RESULT_ROLE, _OLDER_RESULT_ROLE):
        return message | {"role": "tool"}
    if message.get("content_is_call"):
        calls = parsed(message["content"])
        functions = calls if isinstance(calls, list) else [calls]
        if all(isinstance(function, dict) and "name" in function for function in functions):
            message = message | {"content": "", "tool_calls": as_tools(functions)}
    if isinstance(message.get("tool_calls"), list):
        return message | {"tool_calls": list(map(_with_parsed_arguments, message["tool_calls"]))}
    return message


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI stores them as JSON in a string, which a template would quote a second time."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or "arguments" not in function:
        return call
    return call | {"function": function | {"arguments": parsed(function["arguments"])}}


def as_tools(functions: list[Any]) -> list[dict[str, Any]]:
    """Descriptions or calls of functions, wrapped as templates take them."""
    return [{"type": "function", "function": function} for function in functions]


def parsed(cell: Any) -> Any:
    """A table may hold a list or an object as JSON."""
    if isinstance(cell, str):
        with suppress(DecodeError):
            return decode_json(cell.encode(errors="replace"))
    return cell
