"""The names in a web server's listing of a folder, and telling that from any other page."""

import json
import re
from dataclasses import dataclass
from html.parser import HTMLParser
from urllib.parse import unquote, urljoin, urlsplit

from feedline.storage.base import FILE, FOLDER, Kind
from feedline.storage.network.messages import LastingError

_HEADING = re.compile(r"<(title|h1)>\s*(Index of|Directory listing (for|of))\s+/", re.IGNORECASE)
"""The heading of nginx, Apache, Python and rclone."""
_SORTING_LINK = re.compile(r"\?(C=[NMS][&;]|sort=name)")
"""A link that sorts the page. Apache, fancyindex, Caddy and rclone have them, also under a heading of the owner's."""
_BARE_START = re.compile(r"(<!doctype html>\s*<meta [^>]*>\s*)?<pre>\n(<a href=|</pre>)")
"""The start of a page of Go's file server."""
_XML_START = re.compile(r"<\?xml[^>]*>\s*<list>")


def names_in(page: bytes, address: str, *, may_be_stored: bool) -> dict[str, Kind]:
    """Raises `not_a_listing()` for any other page, which may name only some of the files.

    Args:
        may_be_stored: Whether it came with a date or an ETag, as a file does. Only a known server's form counts then.
    """
    text = page.decode(errors="surrogateescape")
    if text.lstrip().startswith("["):
        return _names_in_json(text)
    parser = _Elements()
    parser.feed(text)
    parser.close()
    if _XML_START.match(text):
        entries = (each for each in parser.found if each.tag != "a" and _is_name(each.text))
        return {each.text: FOLDER if each.tag == "directory" else FILE for each in entries}
    links = [each for each in parser.found if each.tag == "a"]
    names: dict[str, Kind] = {}
    spelled_out = set()
    for link in links:
        name, kind = _target_inside(link.href, address)
        if name:
            names[name] = kind
            if name in link.text:
                spelled_out.add(name)
    is_known = _HEADING.search(text) or _BARE_START.match(text) or any(_SORTING_LINK.match(a.href) for a in links)
    only_names_files = bool(links) and len(spelled_out) == len(names) and (names or "Parent Directory" in text)
    if is_known or (only_names_files and not may_be_stored):
        return names
    raise not_a_listing()


def not_a_listing() -> LastingError:
    return LastingError(
        "its server sends a page, such as the folder's own index.html, in place of a listing, so files could be "
        "missed. Remove or rename that page and turn on the server's index pages, or name the files by a table, a "
        "list or a brace pattern"
    )


def _names_in_json(text: str) -> dict[str, Kind]:
    """The names in a listing in JSON, as nginx writes it."""
    try:
        entries = json.loads(text, strict=False)
        return {
            each["name"]: FOLDER if each["type"] == "directory" else FILE for each in entries if _is_name(each["name"])
        }
    except (ValueError, TypeError, KeyError, RecursionError):
        raise not_a_listing() from None


def _target_inside(link: str, address: str) -> tuple[str, Kind]:
    """The name is empty unless it leads directly into the folder. Others lead upwards or elsewhere, or sort."""
    try:
        here, target = urlsplit(address), urlsplit(urljoin(address, link))
    except ValueError:
        return "", FILE
    above, _, name = target.path.rstrip("/").rpartition("/")
    is_inside = target.netloc == here.netloc and _decoded(above) == _decoded(here.path).rstrip("/")
    if not is_inside or target.query or not _is_name(_decoded(name)):
        return "", FILE
    return _decoded(name), FOLDER if target.path.endswith("/") else FILE


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name not in ("", ".", "..") and "/" not in name


@dataclass
class _HtmlElement:
    """An HTML element that may be a link."""

    tag: str
    href: str
    text: str = ""


class _Elements(HTMLParser):
    """The links of HTML, and the entries of nginx's XML."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[_HtmlElement] = []
        self._open: _HtmlElement | None = None

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in ("a", "directory", "file", "other"):
            self._open = _HtmlElement(tag, dict(attrs).get("href") or "")
            self.found.append(self._open)

    def handle_data(self, data: str) -> None:
        if self._open:
            self._open.text += data

    def handle_endtag(self, tag: str) -> None:
        if self._open and tag == self._open.tag:
            self._open = None


def _decoded(path: str) -> str:
    return unquote(path, errors="surrogateescape")
