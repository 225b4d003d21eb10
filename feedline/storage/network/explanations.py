"""The words for a request that has failed. A client's own may hold keys."""

import errno
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from feedline.errors import StorageError
from feedline.storage.network.messages import LastingError, RefusedError, ThrottledError

_LASTING_NAMES = ("Credential", "Certificate", "InvalidURL", "InvalidUrl", "ParamValidation", "NotFound", "Gated")


class Explainer:
    """Puts one server's failures into words, and leaves its keys out."""

    def __init__(self, options: Mapping[str, Any], user: str, query: str) -> None:
        secrets = {*_texts(options), query, *user.split(":"), *unquote(user).split(":")}
        self._secrets = sorted((each for each in secrets if len(each) > 3), key=len, reverse=True)

    def may_pass(self, error: Exception) -> bool:
        return self._explained(error)[1]

    def error_for(self, url: str, error: Exception, tries: int) -> StorageError:
        problem, may_pass = self._explained(error)
        if isinstance(error, RefusedError):
            problem = f"{problem}, in {tries} tries. Its server is down or overloaded, so try again later"
        elif may_pass and not isinstance(error, ThrottledError):
            problem = f"{problem}, in {tries} tries. Check the address and the network"
        return StorageError(f"Cannot read {url}: {problem}.")

    def _explained(self, error: Exception) -> tuple[str, bool]:
        name = type(error).__name__
        said = (getattr(error, "strerror", None) or str(error) or name).rstrip(".")
        for secret in self._secrets:
            said = said.replace(secret, "…")
        status = getattr(error, "status", None) or getattr(error, "code", None)  # the second is gcsfs's
        if isinstance(error, LastingError):
            return str(error), False
        if isinstance(error, ThrottledError):
            return f"its server limits requests, and asks to wait {error.seconds:,.0f} s more. Log in, or wait", True
        if isinstance(error, FileNotFoundError):
            return "it has vanished (404). Restore it, then restart", False
        if isinstance(error, PermissionError) or status in (401, 403) or said.startswith("Forbidden"):  # gcsfs's 403
            return f"access is denied ({said}). Check the keys in storage_options, and whether they have expired", False
        if isinstance(error, TimeoutError) or "Timeout" in name:
            return "its reply stalled", True
        if "Payload" in name or "IncompleteRead" in name:
            return "its reply was cut short", True
        if "CERTIFICATE_VERIFY_FAILED" in said:
            return f"a certificate is not accepted ({said}). For S3, name its authority's file in AWS_CA_BUNDLE", False
        is_invalid = getattr(error, "errno", None) == errno.EINVAL or isinstance(error, TypeError | ValueError)
        if is_invalid or status in (400, 416) or any(word in name for word in _LASTING_NAMES):
            return f"{said}. Check the URL and storage_options, and that it has not been replaced", False
        return said, True


def _texts(value: Any) -> Iterator[str]:
    """Any of them may be a key, except an address."""
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each)
    elif isinstance(value, str) and "://" not in value:
        yield from (value, *value.split()[1:])  # as in "Bearer KEY"
