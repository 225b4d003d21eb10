"""The names of a zip's members. Older tools store them in a code page that the archive does not name."""

import re
import struct
import zlib
from contextlib import suppress
from zipfile import ZipInfo

from feedline.errors import UnsupportedError

_UTF8, _UNICODE_PATH = 0x800, 0x7075
_CODE_PAGES = ("cp850", "cp852", "cp866", "cp932", "gbk", "cp949", "cp950")
# In Japanese and Chinese code pages, the second byte of a character may be that of a backslash.
_SURE_SEPARATOR = re.compile(rb"/|(?<![\x81-\xfe])\\")


def names_of(members: list[ZipInfo]) -> list[str]:
    """The members' names, with slashes where old Windows tools wrote backslashes.

    One folder has one name in all its members.
    """
    names = list(map(_unicode_name, members))
    legacy = [_stored_name(member) for member, name in zip(members, names, strict=True) if name is None]
    if not any("/" in member.orig_filename for member in members):
        _refuse_unclear_backslashes(legacy)
    spellings = _legacy_spellings(names) if legacy else {}
    decoded = ("/".join(_decoded(part, spellings) for part in _SURE_SEPARATOR.split(name)) for name in legacy)
    return [next(decoded) if name is None else name for name in names]


def _unicode_name(member: ZipInfo) -> str | None:
    """A member's name, or None if it is stored only in a code page.

    Info-ZIP and macOS write UTF-8 without saying so.
    """
    if member.flag_bits & _UTF8:
        return member.filename.replace("\\", "/")
    stored = _stored_name(member)
    with suppress(UnicodeError):
        return (_unicode_path(member.extra, stored) or stored).decode().replace("\\", "/")
    return None


def _stored_name(member: ZipInfo) -> bytes:
    return member.orig_filename.encode("cp437").partition(b"\0")[0]


def _unicode_path(extra: bytes, stored_name: bytes) -> bytes | None:
    """Info-ZIP's field, which holds a checksum of the name so that it lapses when a member is renamed."""
    while len(extra) >= 4:
        kind, size = struct.unpack_from("<HH", extra)
        if kind == _UNICODE_PATH and extra[4:9] == struct.pack("<BI", 1, zlib.crc32(stored_name)):
            return extra[9 : 4 + size]
        extra = extra[4 + size :]
    return None


def _refuse_unclear_backslashes(names: list[bytes]) -> None:
    for name in names:
        if b"\\" in _SURE_SEPARATOR.sub(b"", name):
            raise UnsupportedError(
                f"its member {name!r} is named in an unknown code page, where a backslash may end a folder's name or "
                "be half a character. Unpack it, or pack it again with UTF-8 names"
            )


def _legacy_spellings(names: list[str | None]) -> dict[bytes, str]:
    """7-Zip uses Unicode only for the members that need it, so one folder may be spelled in both ways."""
    folders = {folder for name in names if name for folder in name.split("/")[:-1]}
    spellings = {}
    for folder in sorted(folders):
        for code_page in _CODE_PAGES:
            with suppress(UnicodeError):
                spellings[folder.encode(code_page)] = folder
    return spellings


def _decoded(part: bytes, spellings: dict[bytes, str]) -> str:
    """Code page 437 is the format's own, and gives different bytes different names."""
    try:
        return part.decode()
    except UnicodeError:
        return spellings.get(part) or part.decode("cp437")
