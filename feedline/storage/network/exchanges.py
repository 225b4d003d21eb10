"""Exchanges: questions that may take several requests, written so that many of them can share each round trip."""

import time
from collections.abc import Generator, Iterable
from typing import Any, TypeVar

from feedline.storage.network.messages import HttpReply, HttpRequest
from feedline.storage.network.transfers import send

Result = TypeVar("Result")

Exchange = Generator[HttpRequest | None, HttpReply, Result]
"""A generator that yields a request and is sent the reply, or yields None to sit out a round."""

_IDLE_SECONDS = 0.005


def together(exchanges: Iterable[Exchange[Result]]) -> list[Result | Exception]:
    """The result of each, or its error."""
    running = list(exchanges)
    results: list[Any] = [None] * len(running)
    heard: dict[int, Any] = dict.fromkeys(range(len(running)))
    while heard:
        asked: dict[int, HttpRequest | None] = {}
        for number, outcome in heard.items():
            resume = running[number].throw if isinstance(outcome, Exception) else running[number].send
            try:
                asked[number] = resume(outcome)
            except StopIteration as end:
                results[number] = end.value
            except Exception as error:
                results[number] = error
        requests = {number: request for number, request in asked.items() if request}
        heard = dict.fromkeys(asked)
        if requests:
            heard.update(zip(requests, send(list(requests.values())), strict=True))
        elif asked:
            time.sleep(_IDLE_SECONDS)
    return results


def alone(exchange: Exchange[Result]) -> Result:
    return result_of(together([exchange])[0])


def result_of(outcome: Result | Exception) -> Result:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
