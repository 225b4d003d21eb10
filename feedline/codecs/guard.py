"""What all codecs share: their input, a limit on their output, and a guard for other libraries' parsers."""

from collections.abc import Iterator
from contextlib import contextmanager

from feedline.errors import DecodeError, FeedlineError, UnsupportedError

Encoded = bytes | memoryview

MOST_DECODED_BYTES = 2**31


def check_decoded_size(size: int) -> None:
    if size > MOST_DECODED_BYTES:
        raise UnsupportedError(f"it decodes to more than the limit of {MOST_DECODED_BYTES:,} bytes")


@contextmanager
def parsing(found: str) -> Iterator[None]:
    """Take whatever another library's parser raises for damage, as few say what they may raise.

    Put that call alone inside. Around our own code, it would pass a bug off as bad data.

    Args:
        found: A clause that says what the bytes are if parsing fails.
    """
    try:
        yield
    except (DecodeError, FeedlineError, MemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error)[:200].split())  # a message is one line
        raise DecodeError(f"{found} ({reason or type(error).__name__})") from error
