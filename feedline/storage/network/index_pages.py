"""The names in a web server's page of a folder."""

from html.parser import HTMLParser
from urllib.parse import unquote, urljoin, urlsplit

from feedline.storage.base import FILE, FOLDER, Kind


def names_in(page: bytes, address: str) -> dict[str, Kind]:
    """The links that lead directly into the folder. Others lead upwards or elsewhere, or sort the page."""
    parser = _Links()
    parser.feed(page.decode(errors="surrogateescape"))
    parser.close()
    here = urlsplit(address)
    folder = _decoded(here.path).rstrip("/")
    names: dict[str, Kind] = {}
    for link in parser.links:
        try:
            target = urlsplit(urljoin(address, link))
        except ValueError:
            continue
        above, _, name = target.path.rstrip("/").rpartition("/")
        is_inside = target.netloc == here.netloc and _decoded(above) == folder
        if is_inside and name and not target.query and "/" not in _decoded(name):
            names[_decoded(name)] = FOLDER if target.path.endswith("/") else FILE
    return names


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            self.links += [value for name, value in attrs if name == "href" and value]


def _decoded(path: str) -> str:
    return unquote(path, errors="surrogateescape")
